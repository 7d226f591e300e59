"""Counting a study's trials, and telling which of other jobs' running ones are dead."""

from __future__ import annotations

import time
from collections.abc import Collection

import optuna
from optuna.storages import RDBStorage
from optuna.trial import FrozenTrial, TrialState

from optuna_mn._storage import heartbeats, internals
from optuna_mn._storage.journal import beats
from optuna_mn._storage.journal.file import file_of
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
        self._journal = file_of(direct)
        self.watch = heartbeats.Watch[int].of(direct)
        """What `look_at` has seen of the trials' heartbeats, by their ids."""

    def count(self, states: tuple[TrialState, ...]) -> int:
        if isinstance(storage := internals.storage_of(self._study), Buffer):
            return storage.get_n_trials(self._study_id, states)
        return self._caught_up().count(states)

    def unfinished(self, state: TrialState) -> list[FrozenTrial]:
        if isinstance(storage := internals.storage_of(self._study), Buffer):
            return storage.get_all_trials(self._study_id, deepcopy=False, states=(state,))
        return self._caught_up().select((state,))

    def waiting_retries(self) -> list[int]:
        storage = internals.storage_of(self._study)
        return (storage if isinstance(storage, Buffer) else self._caught_up()).waiting_retries()

    def elsewhere(self, of_this_job: Collection[int]) -> dict[int, int]:
        """The numbers of other jobs' running trials, by their ids."""
        running = self.unfinished(TrialState.RUNNING)
        return {internals.trial_id(t): t.number for t in running if t.number not in of_this_job}

    def with_heartbeats(self, trial_ids: Collection[int]) -> Collection[int]:
        """Those of the trials that will lapse if their worker is dead."""
        return self._heartbeat_names(trial_ids) if self._journal else self._beats(trial_ids)

    def look_at(self, trial_ids: Collection[int]) -> None:
        began = time.monotonic()
        self.watch.note(self._beats(trial_ids), began, time.monotonic())

    def lapsed(self, trial_ids: Collection[int]) -> list[int]:
        storage = internals.storage_of(self._study)
        if isinstance(storage, Buffer):
            self.look_at(trial_ids)
            return sorted(self.watch.lapsed())
        stale = internals.stale_trial_ids(storage, self._study_id)
        return sorted(set(stale).intersection(trial_ids))

    def _caught_up(self) -> TrialTable:
        self._table.catch_up(internals.storage_of(self._study), self._study_id)
        return self._table

    def _beats(self, trial_ids: Collection[int]) -> dict[int, heartbeats.Beat]:
        storage, sql, file = internals.storage_of(self._study), self._sql, self._journal
        if not (trial_ids and isinstance(storage, Buffer) and storage.backend.heartbeat_interval):
            return {}
        if sql:
            return storage.call(lambda: heartbeats.read(sql, list(trial_ids)))
        if not file:
            return {}
        names = self._heartbeat_names(trial_ids)
        marks = storage.call(lambda: {n: beats.read(file.path, n) for n in set(names.values())})
        return {trial_id: heartbeats.Beat(marks[name]) for trial_id, name in names.items()}

    def _heartbeat_names(self, trial_ids: Collection[int]) -> dict[int, str]:
        if not (self._journal and self._journal.heartbeat_interval):
            return {}
        storage = internals.storage_of(self._study)
        names = {each: beats.name_in(storage.get_trial(each)) for each in trial_ids}
        return {trial_id: name for trial_id, name in names.items() if name}
