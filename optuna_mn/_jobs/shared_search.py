"""A search that submitted jobs share: when a job may leave it, and which job is the last."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence

from optuna_mn._jobs.registry import Departure, Registry
from optuna_mn._jobs.running_job import RunningJob
from optuna_mn._options import Callback
from optuna_mn._search.search import EndedTrial, Search
from optuna_mn._search.trials.store import TrialStore

_PAUSE = 0.5


class SharedSearch(Search):
    """It has no more room once the job may leave, and its ``stop`` reaches the other jobs.

    Args:
        job: It has been entered, on a storage with heartbeats.
        existing: Lists the submissions that exist now, whether or not they are of this study.
    """

    def __init__(
        self,
        store: TrialStore,
        job: RunningJob,
        existing: Callable[[], Collection[str]],
        callbacks: Sequence[Callback],
    ) -> None:
        super().__init__(store, job.record.total_trials, callbacks, None)
        assert store.buffer is not None
        self.departure = Departure.STAY
        self._buffer = store.buffer
        self._job = job
        self._existing = existing
        self._idle_since: float | None = None

    def room(self, beside: Collection[int] = ()) -> float | None:
        if (room := super().room(beside)) is None or self._has_ended:
            return None
        if room or self._running:
            self._idle_since = None
            return room
        self._idle_since = self._idle_since or time.monotonic()
        self._leave_if_idle(self._idle_since)
        return 0 if self.departure is Departure.STAY else None

    def call_back(self, ended: EndedTrial) -> None:
        super().call_back(ended)
        if self.was_stopped and not self._has_ended:
            existing = self._existing()
            self._job.change(lambda before: before.ending(self._job.record, existing))

    def has_company(self, is_interrupted: Callable[[], bool]) -> bool:
        """Wait until it is known whether another submitted job is in the search."""
        since = time.monotonic()
        while not is_interrupted():
            others = self._look(beats=True)
            if not others or others & self._job.watch.alive(since):
                return bool(others)
            time.sleep(_PAUSE)
        return False

    def leave(self, is_interrupted: Callable[[], bool]) -> None:
        """The job starts no more trials. Wait until it is known whether it is the last."""
        since, store = time.monotonic(), self._store
        while self.departure is Departure.STAY and not is_interrupted():
            self._look(beats=True)
            store.refresh()
            store.retry_lapsed(())
            if_alone = Departure.GO_ON if all(store.seen_to_beat(since)) else Departure.STAY
            # A job that holds a retry has been signalled, and will not go on.
            alive = self._job.watch.alive(since) - set(store.held_retries().values())
            self._try_to_leave(alive, if_alone)
            if self.departure is Departure.STAY:
                time.sleep(_PAUSE)

    @property
    def _has_ended(self) -> bool:
        """Whether any job has called ``study.stop()``, or has been the last to leave."""
        return self._job.registry.end_for(self._job.record) is not None

    def _look(self, *, beats: bool) -> set[str]:
        """Return the keys of the other submitted jobs."""
        self._buffer.call(lambda: self._job.beat_and_watch(self._buffer, beats=beats))
        return self._job.stored.other_submitted(self._job.record)

    def _leave_if_idle(self, since: float) -> None:
        """The job has had nothing to run since that time, but the search goes on."""
        # A job stores its trials' ends before it leaves. So if the registry, which is read first,
        # shows no other submitted job, the running trials are those of some other worker.
        if_alone = Departure.STAY if self._look(beats=False) else Departure.EXIT
        self._store.refresh()
        beating = self._store.seen_to_beat(since)
        if beating and all(beating) and not self._store.held_retries():
            # If a trial then fails, a job with a lower total would not make up for it.
            jobs, total = self._job.stored.jobs, self._total or 0
            able = {key for key in jobs if (jobs[key].total_trials or 0) >= total}
            self._try_to_leave(self._job.watch.alive(since) & able, if_alone)

    def _try_to_leave(self, alive: set[str], if_alone: Departure) -> None:
        job, existing, done = self._job, self._existing(), self._store.count_done()

        def leaving(before: Registry) -> Registry:
            return before.leaving(job.record, alive, if_alone, existing, done)

        def leave() -> None:
            self.departure = job.change(leaving).departure_of(job.record)
            job.has_left = self.departure is not Departure.STAY

        # Most tries change nothing, and need no lock.
        if leaving(job.stored).departure_of(job.record) is not Departure.STAY:
            self._buffer.call(leave)
