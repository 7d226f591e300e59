"""Counting a study's trials, and telling which of other jobs' running ones are dead."""

from __future__ import annotations

import time
from collections.abc import Collection

import optuna
from optuna.storages import RDBStorage
from optuna.trial import FrozenTrial, TrialState

from optuna_mn._compat import optuna as internals
from optuna_mn._storage import heartbeats
from optuna_mn._storage.journal import beats
from optuna_mn._storage.journal.file import file_of
from optuna_mn._storage.table import TrialTable
from optuna_mn._storage.write_behind.buffer import Buffer


class TrialCounts:
    """One thread uses it. No answer takes longer in a study with more finished trials."""

    def __init__(self, study: optuna.Study) -> None:
        self._study = study
        self._study_id = internals.study_id(study)
        self._table = TrialTable()
        """A copy of the trials of a storage that has no buffer."""
        direct = internals.uncached(internals.storage_of(study))
        self._sql = direct if isinstance(direct, RDBStorage) else None
        self._journal = file_of(direct)
        self._watch = heartbeats.Watch[int].of(direct)

    def count(self, states: tuple[TrialState, ...]) -> int:
        if isinstance(storage := internals.storage_of(self._study), Buffer):
            return storage.get_n_trials(self._study_id, states)
        return self._caught_up().count(states)

    def unfinished(self, state: TrialState) -> list[FrozenTrial]:
        if isinstance(storage := internals.storage_of(self._study), Buffer):
            return storage.get_all_trials(self._study_id, deepcopy=False, states=(state,))
        return self._caught_up().select((state,))

    def waiting_ahead(self) -> list[int]:
        storage = internals.storage_of(self._study)
        return (storage if isinstance(storage, Buffer) else self._caught_up()).waiting_ahead()

    def elsewhere(self, of_this_job: Collection[int]) -> dict[int, int]:
        """The numbers of other jobs' running trials, by their ids."""
        running = self.unfinished(TrialState.RUNNING)
        return {internals.trial_id(t): t.number for t in running if t.number not in of_this_job}

    def count_with_heartbeats(self, trial_ids: Collection[int]) -> int:
        """How many of the trials will lapse if their worker is dead."""
        storage = internals.storage_of(self._study)
        if not (trial_ids and isinstance(storage, Buffer) and storage.backend.heartbeat_interval):
            return 0
        if self._journal:
            return sum(beats.name_in(storage.get_trial(each)) is not None for each in trial_ids)
        return len(storage.call(lambda: self._beats(storage, trial_ids)))

    def follow(self, buffer: Buffer) -> None:
        """A journal's heartbeat has no age, so it must be watched while this job is busy too."""
        if self._journal:
            buffer.at_each_beat.append(lambda: self._look(buffer))

    def lapsed(self, trial_ids: Collection[int]) -> list[int]:
        storage = internals.storage_of(self._study)
        if isinstance(storage, Buffer):
            storage.call(lambda: self._look(storage))
            return sorted(self._watch.lapsed().intersection(trial_ids))
        stale = internals.stale_trial_ids(storage, self._study_id)
        return sorted(set(stale).intersection(trial_ids))

    def seen_to_beat(self, since: float) -> list[bool]:
        """For each running trial that has a heartbeat, whether it has beaten since that time."""
        storage = internals.storage_of(self._study)
        assert isinstance(storage, Buffer)
        trial_ids = storage.call(lambda: self._look(storage))
        alive = self._watch.alive(since)
        return [each in alive for each in trial_ids]

    def _look(self, buffer: Buffer) -> Collection[int]:
        """On the buffer's thread: read the running trials' heartbeats, and return their ids."""
        running = buffer.get_all_trials(self._study_id, False, (TrialState.RUNNING,))
        began = time.monotonic()
        found = self._beats(buffer, list(map(internals.trial_id, running)))
        self._watch.note(found, began, time.monotonic())
        return found

    def _caught_up(self) -> TrialTable:
        self._table.catch_up(internals.storage_of(self._study), self._study_id)
        return self._table

    def _beats(self, buffer: Buffer, trial_ids: Collection[int]) -> dict[int, heartbeats.Beat]:
        if self._journal is None:
            return heartbeats.read(self._sql, list(trial_ids)) if self._sql and trial_ids else {}
        names = {each: beats.name_in(buffer.get_trial(each)) for each in trial_ids}
        marks = {name: beats.read(self._journal.path, name) for name in {*names.values()} if name}
        return {each: heartbeats.Beat(marks[name]) for each, name in names.items() if name}
