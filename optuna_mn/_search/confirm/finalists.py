"""Which trials are trained again, and the record of their runs."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from optuna_mn._attributes import FINALISTS_ATTR, RUN_ATTR
from optuna_mn._log import logger
from optuna_mn._sampling import ranking
from optuna_mn._search.trials.first_trials import is_baseline
from optuna_mn._search.usage import placements


@dataclasses.dataclass(frozen=True)
class Finalist:
    """The format is in ``docs/reference/stored-format.md``."""

    number: int
    params: dict[str, Any]
    value: float
    ranks: int | None
    is_baseline: bool
    is_feasible: bool
    runs: list[str] = dataclasses.field(default_factory=list)
    """For each seed, the name of its run. A run's retries have the same name."""


def choose(
    trials: Sequence[FrozenTrial], directions: Sequence[StudyDirection], top: int
) -> list[Finalist]:
    """The `top` best complete trials, and then the baseline unless it is among them."""
    if len(directions) > 1:
        raise ValueError(
            f"`confirm` compares trials by one objective, but this study has {len(directions)}. "
            "To train one of `study.best_trials` again, use `rerun`."
        )
    complete = [trial for trial in trials if trial.state == TrialState.COMPLETE]
    if not complete:
        raise ValueError(
            "`confirm` takes the best complete trials, but the study has none. Call `optimize` "
            "first."
        )
    chosen = list(itertools.islice(ranking.best_first(complete, directions), top))
    if len(chosen) < top:
        logger.warning(f"Only {len(chosen)} trial(s) are complete, so {top} cannot be confirmed.")
    baseline = next(filter(is_baseline, reversed(complete)), None)
    if baseline is None and any(map(is_baseline, trials)):
        logger.warning("The baseline is not confirmed, since it has not completed in the search.")
    if baseline and all(trial is not baseline for trial in chosen):
        chosen.append(baseline)
    return [
        Finalist(
            trial.number,
            trial.params,
            trial.values[0],
            placements.first_size_of(trial),
            trial is baseline,
            ranking.is_feasible(trial),
        )
        for trial in chosen
    ]


def in_attrs(system_attrs: Mapping[str, Any]) -> list[Finalist]:
    """Those of the latest call, from the attributes of the study that holds their runs."""
    return [Finalist(**each) for each in system_attrs.get(FINALISTS_ATTR, ())]


def latest_attempts(trials: Iterable[FrozenTrial]) -> dict[str, FrozenTrial]:
    """For each run's name, the attempt that has completed, or else its last one."""
    attempts: dict[str, FrozenTrial] = {}
    for trial in sorted(trials, key=lambda trial: trial.state == TrialState.COMPLETE):
        attempts[trial.system_attrs.get(RUN_ATTR, "")] = trial
    return attempts
