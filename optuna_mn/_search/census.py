"""Counting a study's trials, and telling which of other jobs' running ones are dead."""

from __future__ import annotations

import time
from collections.abc import Collection

import optuna
from optuna.storages import RDBStorage
from optuna.trial import FrozenTrial, TrialState

from optuna_mn._storage import heartbeats, internals
from optuna_mn._storage.table import TrialTable
from optuna_mn._storage.write_behind.buffer import Buffer


class Census:
    """One thread uses it. No answer takes longer in a study with more finished trials."""

    def __init__(self, study: optuna.Study) -> None:
        self._study = study
        self._study_id = internals.study_id(study)
        self._table = TrialTable()
        """A copy of the trials of a storage that has no buffer."""
        direct = internals.uncached(internals.storage_of(study))
        self._sql = direct if isinstance(direct, RDBStorage) else None
        self._lapses = heartbeats.Lapses.of(self._sql) if self._sql else None

    def count(self, states: tuple[TrialState, ...]) -> int:
        if isinstance(storage := internals.storage_of(self._study), Buffer):
            return storage.get_n_trials(self._study_id, states)
        self._table.catch_up(storage, self._study_id)
        return self._table.count(states)

    def unfinished(self, state: TrialState) -> list[FrozenTrial]:
        if isinstance(storage := internals.storage_of(self._study), Buffer):
            return storage.get_all_trials(self._study_id, deepcopy=False, states=(state,))
        self._table.catch_up(storage, self._study_id)
        return self._table.select((state,))

    def elsewhere(self, of_this_job: Collection[int]) -> dict[int, int]:
        """The numbers of other jobs' running trials, by their ids."""
        running = self.unfinished(TrialState.RUNNING)
        return {internals.trial_id(t): t.number for t in running if t.number not in of_this_job}

    def beats(self, trial_ids: Collection[int]) -> dict[int, heartbeats.Beat]:
        """The heartbeats of those of the trials that will lapse if their worker is dead."""
        storage, sql = internals.storage_of(self._study), self._sql
        if trial_ids and isinstance(storage, Buffer) and sql and sql.heartbeat_interval:
            return storage.call(lambda: heartbeats.read(sql, list(trial_ids)))
        return {}

    def lapsed(self, trial_ids: Collection[int]) -> list[int]:
        storage = internals.storage_of(self._study)
        if isinstance(storage, Buffer) and self._lapses is not None:
            return self._lapses.among(self.beats(trial_ids), time.monotonic())
        stale = internals.stale_trial_ids(storage, self._study_id)
        return sorted(set(stale).intersection(trial_ids))
