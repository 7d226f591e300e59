"""Merging the attempts of a trial, each of which the storage holds as a trial of its own."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Iterable

from optuna.trial import FrozenTrial, TrialState

from optuna_mn._attributes import FIXED_PARAMS_ATTR, HISTORY_ATTR, SAVED_ATTR
from optuna_mn._cli.export.redaction import redacted, redacted_trial
from optuna_mn._plot import Span
from optuna_mn._sampling import ends
from optuna_mn._search.trials import external_stop
from optuna_mn._search.trials.lost_lines import has_all_of
from optuna_mn._search.trials.store import COUNTED
from optuna_mn._search.usage import placements
from optuna_mn._search.usage.placements import Period
from optuna_mn._storage import retries


@dataclasses.dataclass(frozen=True)
class MergedTrial:
    """It holds no secrets in its parameters and user attributes."""

    trial: FrozenTrial
    """The attempt that has the result, or else the latest one."""
    attempts: int
    spans: list[Span]
    """Where and when each attempt ran."""

    @property
    def state(self) -> str:
        if self.trial.state == TrialState.FAIL:
            return "interrupted" if retries.was_lost(self.trial) else "failed"
        return "stopped" if external_stop.stop_note(self.trial) else self.trial.state.name.lower()

    @property
    def failure(self) -> str | None:
        return ends.cause_of(self.trial) if self.trial.state == TrialState.FAIL else None


def merged(
    trials: Iterable[FrozenTrial], now: float, alive: Container[Period]
) -> list[MergedTrial]:
    """`trials` are in the order of their numbers, and so is the result."""
    groups: list[list[FrozenTrial]] = []
    group_of: dict[int, list[FrozenTrial]] = {}
    for trial in trials:
        attrs = trial.system_attrs
        before = attrs.get(SAVED_ATTR, (attrs.get(HISTORY_ATTR) or [None])[-1])
        if not (group := group_of.get(before)) or not _continues(trial, group):
            groups.append(group := [])
        group.append(trial)
        group_of[trial.number] = group
    return sorted((_merge(each, now, alive) for each in groups), key=lambda each: each.trial.number)


def _continues(trial: FrozenTrial, attempts: list[FrozenTrial]) -> bool:
    """A retry that was copied from another study names the numbers that trials had there."""
    if trial.state in COUNTED and any(each.state in COUNTED for each in attempts):
        return False
    params = trial.system_attrs.get(FIXED_PARAMS_ATTR, {}) | trial.params
    return attempts[0].state not in COUNTED and has_all_of(params, attempts[0].params)


def _merge(attempts: list[FrozenTrial], now: float, alive: Container[Period]) -> MergedTrial:
    copies = list(map(redacted_trial, attempts))
    trial = next((each for each in copies if each.state in COUNTED), copies[-1])
    if trial.state not in COUNTED:
        # It may not yet have asked for the parameters that it was given.
        trial.params = redacted(trial.system_attrs.get(FIXED_PARAMS_ATTR, {})) | trial.params
    # A saved result repeats the stretches of the attempt that could not store it.
    spans = {
        (stretch.start, stretch.slots): (attempt, stretch)
        for attempt in copies
        for stretch in placements.stretches_of(attempt, now, alive)
    }
    ran = sum(SAVED_ATTR not in attempt.system_attrs for attempt in attempts)
    return MergedTrial(trial, max(1, ran), list(spans.values()))
