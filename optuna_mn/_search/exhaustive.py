"""Keeping a lost trial from passing for a visited point of an exhaustive search."""

from __future__ import annotations

from collections.abc import Container
from typing import Any, cast

import optuna
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState

from optuna_mn._storage import internals, retries


def view_of(study: optuna.Study) -> optuna.Study:
    """The study as such a sampler should see it.

    The sampler stops this copy once every point is finished or running. That does not end the
    search, since a running trial may yet be lost.
    """
    storage = _WithoutLostTrials(internals.storage_of(study))
    return internals.with_storage(study, cast(BaseStorage, storage))


class _WithoutLostTrials:
    def __init__(self, storage: BaseStorage) -> None:
        self._whole = storage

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


def _is_cut(lost: FrozenTrial, trials: list[FrozenTrial]) -> bool:
    """Whether it ended between two suggestions, which `BruteForceSampler` takes for a point."""
    if "grid_id" in lost.system_attrs:
        return False
    return not lost.params or any(lost.params.items() < trial.params.items() for trial in trials)
