"""Telling from a job's heartbeat whether it is alive."""

from __future__ import annotations

import time
from collections.abc import Mapping

from optuna.storages import BaseStorage

from optuna_mn._jobs.record import JobRecord
from optuna_mn._jobs.registry import Registry
from optuna_mn._storage import heartbeats, opening
from optuna_mn._storage.journal import beats


def silence_of(job: JobRecord, storage: BaseStorage, now: float) -> float | None:
    """The seconds since its last heartbeat, if that is too long ago.

    This needs only one look, but it compares two hosts' clocks. `JobWatch` does not.
    """
    journal, seen = opening.journal_path_of(storage), job.seen
    if journal and job.heartbeat:
        seen = beats.time_of(journal, job.heartbeat) or seen
    return now - seen if now - seen > job.grace else None


def alive_in(records: Registry, storage: BaseStorage, now: float) -> list[JobRecord]:
    return [job for job in records.jobs.values() if silence_of(job, storage, now) is None]


class JobWatch:
    """Follows other jobs' heartbeats on this process's own clock. It knows them by their keys."""

    def __init__(self, storage: BaseStorage) -> None:
        self._journal = opening.journal_path_of(storage)
        self._watches: dict[str, heartbeats.Watch[str]] = {}
        """Each job has its own, since their heartbeat intervals may differ."""

    def note(self, jobs: Mapping[str, JobRecord], began: float) -> None:
        """These are all the records now. Reading them began at that time."""
        watches = {}
        for key, job in jobs.items():
            watches[key] = self._watches.get(key) or heartbeats.Watch(job.grace)
            watches[key].note({key: heartbeats.Beat(self._mark(job))}, began, time.monotonic())
        self._watches = watches

    def lapsed(self) -> set[str]:
        return {key for key, watch in self._watches.items() if watch.lapsed()}

    def alive(self, since: float) -> set[str]:
        """Those that have been seen to beat since then."""
        return {key for key, watch in self._watches.items() if watch.alive(since)}

    def _mark(self, job: JobRecord) -> object:
        if self._journal and job.heartbeat:
            return beats.read(self._journal, job.heartbeat)
        return job.seen
