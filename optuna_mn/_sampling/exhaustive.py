"""Having an exhaustive search try each point once, though trials run at once and get lost."""

from __future__ import annotations

import math
from collections.abc import Container
from typing import Any, cast

import optuna
from optuna.samplers import BruteForceSampler, GridSampler, PartialFixedSampler
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState

from optuna_mn._attributes import GRID_POINT_ATTR
from optuna_mn._compat import optuna as internals
from optuna_mn._sampling.grid import Grid
from optuna_mn._storage import retries


def view_of(study: optuna.Study) -> optuna.Study:
    """The study as such a sampler should see it.

    The sampler stops this copy once every point is finished or running. That does not end the
    search, since a running trial may yet be lost.
    """
    return internals.with_storage(study, cast(BaseStorage, _WithoutLostTrials(study)))


def behind(study: optuna.Study) -> optuna.Study:
    """The study of which this is a view, or else this study itself."""
    storage: object = internals.storage_of(study)
    return storage.study if isinstance(storage, _WithoutLostTrials) else study


def points_left(study: optuna.Study) -> float:
    """How many trials can start before the sampler may repeat a point, as far as that is known."""
    sampler = study.sampler
    if isinstance(sampler, Grid):
        return sampler.points_left(study)
    # What another wrapper or a subclass does when the points run out is its own affair.
    parts = vars(sampler).values() if type(sampler) is PartialFixedSampler else [sampler]
    for part in parts:
        if type(part) is GridSampler:
            return internals.grid_points_left(part, view_of(study).get_trials(deepcopy=False))
        if type(part) is BruteForceSampler:
            return _branches_left(part, view_of(study).get_trials(deepcopy=False))
    return math.inf


def _branches_left(sampler: BruteForceSampler, trials: list[FrozenTrial]) -> float:
    """This sampler learns its space from what the trials suggest."""
    trials = [trial for trial in trials if trial.state != TrialState.WAITING]
    if not (most := max((len(trial.params) for trial in trials), default=0)):
        return math.inf
    running = (t for t in trials if t.state == TrialState.RUNNING and len(t.params) < most)
    choosing = sum(_is_cut(trial, trials) for trial in running)
    try:
        return max(0, internals.open_branches(sampler, trials) - choosing)
    except ValueError:
        # The sampler itself says how the space has changed.
        return math.inf


class _WithoutLostTrials:
    def __init__(self, study: optuna.Study) -> None:
        self.study = study
        self._whole = internals.storage_of(study)

    def __reduce__(self) -> tuple[Any, ...]:
        return optuna.storages.get_storage, (self._whole,)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._whole, name)

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        everything = self._whole.get_all_trials(study_id, deepcopy=False)
        hidden = retries.retried_numbers(everything)
        hidden |= {t.number for t in everything if retries.was_lost(t) and _is_cut(t, everything)}
        trials = self._whole.get_all_trials(study_id, deepcopy, states)
        return [t for t in trials if t.state != TrialState.FAIL or t.number not in hidden]


def _is_cut(trial: FrozenTrial, trials: list[FrozenTrial]) -> bool:
    """Whether it is between two suggestions, which `BruteForceSampler` takes for a point."""
    if GRID_POINT_ATTR in trial.system_attrs:
        return False
    return not trial.params or any(trial.params.items() < each.params.items() for each in trials)
