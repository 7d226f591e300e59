"""Keeping a job's record in the study while it runs, and hearing ``optuna-mn stop``."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import socket
import time
from collections.abc import Callable

from optuna_mn._jobs import last_study, liveness, registry, slurm
from optuna_mn._jobs.notes import SubmittedJob
from optuna_mn._jobs.record import JobRecord
from optuna_mn._jobs.registry import Registry, StopRequest
from optuna_mn._log import logger
from optuna_mn._options import Limits
from optuna_mn._search.trials.store import RECORD_TIME, TrialStore
from optuna_mn._search.usage.placements import Period
from optuna_mn._storage.opening import BEATS_BEFORE_LAPSE
from optuna_mn._storage.write_behind.buffer import Buffer
from optuna_mn._storage.write_behind.journal import JournalBackend

_INTERVAL_WITHOUT_HEARTBEATS = 300.0
_OTHER_SCHEDULERS_IDS = ("PBS_JOBID", "LSB_JOBID", "JOB_ID")


class RunningJob:
    """One call of ``optimize``. It stores nothing in a storage that no shell can open.

    One process of the job enters it, inside `store.optimizing`. In the others it only reads.

    Args:
        on_stop: Is called with whether the job is to stop at once, on any thread and once for each
            kind of request.
        size_beside: Is given the trial size of a job that is already running, or None, and returns
            this job's. It is called under the study's lock, so jobs that start together agree.
        submitted: The submitted job, if it shares this call with others.
    """

    def __init__(
        self,
        store: TrialStore,
        period: Period,
        limits: Limits,
        on_stop: Callable[[bool], None],
        size_beside: Callable[[int | None], int | None] = lambda other: None,
        submitted: SubmittedJob | None = None,
    ) -> None:
        timeout = math.inf if limits.timeout is None else float(limits.timeout)
        self.record = JobRecord(
            name=_job_name(),
            host=socket.gethostname(),
            began=period.began,
            slots=period.slots,
            ranks_per_trial=size_beside(None),
            total_trials=_count(limits.total_trials),
            n_trials=_count(limits.n_trials),
            deadline=period.began + timeout if math.isfinite(timeout) else None,
            submission=submitted.submission.name if submitted else None,
            index=submitted.index if submitted else 0,
        )
        self.request: StopRequest | None = None
        """The latest that has been heard."""
        self.stored = Registry()
        """As this job has last read it from the storage itself, and not from the buffer."""
        self.has_left = False
        self._store = store
        self._on_stop = on_stop
        self._size_beside = size_beside
        self._has_begun = False
        self._beat_at = time.monotonic()
        store.job = self

    def __enter__(self) -> RunningJob:
        if buffer := self._store.buffer:
            last_study.remember(self._store.search_name, self._store.address)
            self.watch = liveness.JobWatch(buffer.backend.direct)
            buffer.call(lambda: self._begin(buffer))
            buffer.at_each_turn.append(lambda: self._take_turn(buffer))
        return self

    def __exit__(self, *exc_info: object) -> None:
        if buffer := self._store.buffer:
            buffer.at_each_turn.clear()
        self.leave(RECORD_TIME)

    @property
    def key(self) -> str:
        return self.record.key

    @property
    def registry(self) -> Registry:
        """It comes from the buffer, so it costs no read and may be half a second old."""
        buffer = self._store.buffer
        attrs = buffer.get_study_system_attrs(buffer.backend.study_id) if buffer else {}
        return registry.in_attrs(attrs)

    def is_told_to_stop(self) -> bool:
        current = self.registry
        own = self.record if self._has_begun else current.jobs.get(self.key)
        return bool(own and current.request_to(own))

    def is_running(self, key: str) -> bool:
        return key in self.registry.jobs

    def leave(self, patience: float) -> None:
        """Remove the record. If the storage is away, that is left to a job that sees it lapse."""
        buffer = self._store.buffer
        if not (buffer and self._has_begun) or buffer.worker.in_trouble:
            return
        with contextlib.suppress(Exception), buffer.worker.at_most(patience):
            if not self.has_left:
                self.has_left = True
                self.change(lambda before: before.without([self.key]))
            request = self.stored.request_to(self.record)
            # No trial is left to interrupt.
            self._hear(request and request._replace(is_now=False))

    def change(self, how: Callable[[Registry], Registry]) -> Registry:
        buffer = self._store.buffer
        assert buffer is not None

        def store() -> Registry:
            self.stored = registry.change(buffer.backend, how)
            return self.stored

        return buffer.worker.call(store)

    # The rest runs on the buffer's thread.

    def beat_and_watch(self, buffer: Buffer, *, beats: bool = True) -> None:
        """Show that this job is alive, look at the others, and remove the records of dead ones."""
        backend, began = buffer.backend, time.monotonic()
        if beats:
            self._beat_at = began
            if isinstance(backend, JournalBackend) and self.record.heartbeat:
                backend.heartbeat.beat()
            else:
                self.record = dataclasses.replace(self.record, seen=time.time())
        self.stored = registry.read(backend)
        self.watch.note(self.stored.without([self.key]).jobs, began)
        dead = self.watch.lapsed()

        # A job that was only paused finds its record gone, and puts it back here.
        def tidy(before: Registry) -> Registry:
            return before.without(dead).showing(self.record)

        if not self.has_left and tidy(self.stored) != self.stored:
            self.change(tidy)

    def _begin(self, buffer: Buffer) -> None:
        backend, now = buffer.backend, time.time()
        interval = backend.heartbeat_interval
        file = backend.heartbeat.name if isinstance(backend, JournalBackend) and interval else None

        def beginning(before: Registry) -> Registry:
            alive = liveness.alive_in(before, backend.direct, now)
            sizes = (other.ranks_per_trial for other in alive)
            self.record = dataclasses.replace(
                self.record,
                ranks_per_trial=self._size_beside(next(filter(None, sizes), None)),
                heartbeat=file,
                seen=now,
                grace=BEATS_BEFORE_LAPSE * (interval or _INTERVAL_WITHOUT_HEARTBEATS),
                stops_before=before.stops,
            )
            # Which submitted job is the last must not depend on the hosts' clocks.
            kept = {other.key for other in alive} | before.other_submitted(self.record)
            return before.without(before.jobs.keys() - kept).beginning(self.record)

        self.change(beginning)
        self._has_begun = True

    def _take_turn(self, buffer: Buffer) -> None:
        self._hear(self.registry.request_to(self.record))
        if time.monotonic() - self._beat_at >= self.record.grace / BEATS_BEFORE_LAPSE:
            # An error here must not fail a trial. An outage is noticed by the buffer's own work.
            with contextlib.suppress(Exception):
                self.beat_and_watch(buffer)

    def _hear(self, request: StopRequest | None) -> None:
        if request is None or (self.request and request.is_now <= self.request.is_now):
            return
        self.request, (who, is_now) = request, request
        effect = "The running trials are interrupted" if is_now else "No more trials will start"
        logger.warning(f"The search was stopped by {who}, with `optuna-mn stop`. {effect}.")
        self._on_stop(is_now)


def _job_name() -> str:
    """What the user would look for in the queue, or among the host's processes."""
    names = (slurm.job_name(), *map(os.environ.get, _OTHER_SCHEDULERS_IDS))
    return next(filter(None, names), f"pid {os.getpid()}")


def _count(limit: float | None) -> int | None:
    return None if limit is None or limit == math.inf else int(limit)
