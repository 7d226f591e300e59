"""Showing a running job to ``optuna-mn status``, and hearing ``optuna-mn stop``."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import socket
import time
from collections.abc import Callable

from optuna_mn._jobs import last_study
from optuna_mn._log import logger
from optuna_mn._options import Limits
from optuna_mn._search import board
from optuna_mn._search.board import Board, Job
from optuna_mn._search.trials.store import RECORD_TIME, TrialStore
from optuna_mn._search.usage.placements import Period
from optuna_mn._storage.opening import BEATS_BEFORE_LAPSE
from optuna_mn._storage.write_behind.buffer import Buffer
from optuna_mn._storage.write_behind.journal import JournalBackend

# Renewing an entry takes the study's lock for a moment, and adds a line to a journal.
_SHORTEST_INTERVAL = 2.0
_INTERVAL_WITHOUT_HEARTBEATS = 300.0
_JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "JOB_ID")


class Presence:
    """Keeps one job on the study's board. It does nothing on a storage that no shell can open.

    `on_stop` is called with whether the job is to stop at once, on any thread and once for each
    kind of request. `Lifecycle` looks for a request too, so that no trial starts meanwhile.

    `size_beside` is given the trial size of a job that is already running, or None, and returns
    this job's. It is called under the study's lock, so jobs that start together see each other.
    """

    def __init__(
        self,
        store: TrialStore,
        period: Period,
        limits: Limits,
        on_stop: Callable[[bool], None],
        size_beside: Callable[[int | None], int | None] = lambda other: None,
    ) -> None:
        self.ranks_per_trial = size_beside(None)
        self._size_beside = size_beside
        self.stopped_submissions: tuple[str, ...] = ()
        """Those that had been stopped when this job began."""
        self.is_stopped = False
        self._store = store
        self._period = period
        self._limits = limits
        self._on_stop = on_stop
        self._stops_now = False
        self._renewed_at = time.monotonic()

    def __enter__(self) -> Presence:
        if buffer := self._store.buffer:
            last_study.remember(self._store.study.study_name, self._store.address)
            job = buffer.call(lambda: self._join(buffer, self._describe(buffer)))
            buffer.at_each_turn.append(lambda: self._look(buffer, job))
        return self

    def __exit__(self, *exc_info: object) -> None:
        """If the storage is away, the entry is left to fall silent."""
        if buffer := self._store.buffer:
            buffer.at_each_turn.clear()
            if not buffer.worker.in_trouble:
                with contextlib.suppress(Exception), buffer.worker.at_most(RECORD_TIME):
                    buffer.worker.call(lambda: self._leave(buffer))

    def _describe(self, buffer: Buffer) -> Job:
        backend, limits, began = buffer.backend, self._limits, self._period.began
        interval = backend.heartbeat_interval
        file = backend.heartbeat.name if isinstance(backend, JournalBackend) and interval else None
        interval = max(interval or _INTERVAL_WITHOUT_HEARTBEATS, _SHORTEST_INTERVAL)
        timeout = math.inf if limits.timeout is None else float(limits.timeout)
        return Job(
            _job_name(),
            socket.gethostname(),
            began,
            self._period.slots,
            _count(limits.total_trials),
            _count(limits.n_trials),
            began + timeout if math.isfinite(timeout) else None,
            file,
            began,
            BEATS_BEFORE_LAPSE * interval,
        )

    # The rest runs on the buffer's thread.

    def _join(self, buffer: Buffer, job: Job) -> Job:
        def joining(before: Board) -> Board:
            alive = before.alive(buffer.backend.direct, now)
            sizes = (other.ranks_per_trial for other in alive)
            size = self._size_beside(next(filter(None, sizes), None))
            own = dataclasses.replace(job, ranks_per_trial=size)
            after = before.keeping(alive).showing(own, now)
            return dataclasses.replace(after, total_trials=job.total_trials)

        now = time.time()
        joined = board.change(buffer.backend, joining)
        job = joined.jobs[board.key_of(self._period)]
        self.stopped_submissions = joined.stopped_submissions
        self.ranks_per_trial = job.ranks_per_trial
        return job

    def _look(self, buffer: Buffer, job: Job) -> None:
        backend, interval = buffer.backend, job.grace / BEATS_BEFORE_LAPSE
        entry = board.entry_in(buffer.get_study_system_attrs(backend.study_id), self._period)
        self._hear(entry.get("stopped_by"), entry.get("stops_now", False))
        if time.monotonic() - self._renewed_at < (interval if entry else _SHORTEST_INTERVAL):
            return
        self._renewed_at = time.monotonic()
        # Being shown is not worth a trial. An outage is noticed by the buffer's own work.
        with contextlib.suppress(Exception):
            if isinstance(backend, JournalBackend) and job.heartbeat:
                backend.heartbeat.beat_if_older(interval)
            # Another job takes the entry off while this one is paused.
            if not (job.heartbeat and entry):
                board.change(backend, lambda before: before.showing(job, time.time()))

    def _leave(self, buffer: Buffer) -> None:
        def leaving(before: Board) -> Board:
            own = before.jobs.get(board.key_of(self._period))
            stoppers.append(own.stopped_by if own else None)
            # A job that is only paused must still find its request.
            asked = [job for job in before.jobs.values() if job.stopped_by]
            others = [*before.alive(buffer.backend.direct, time.time()), *asked]
            return before.keeping([job for job in others if job is not own])

        stoppers: list[str | None] = []
        board.change(buffer.backend, leaving)
        # No trial is left to interrupt.
        self._hear(stoppers[0], is_now=False)

    def _hear(self, who: str | None, is_now: bool) -> None:
        if who is None or (self.is_stopped and is_now <= self._stops_now):
            return
        self.is_stopped, self._stops_now = True, is_now
        effect = "The running trials are interrupted" if is_now else "No more trials will start"
        logger.warning(f"The search was stopped by {who}, with `optuna-mn stop`. {effect}.")
        self._on_stop(is_now)


def _job_name() -> str:
    """What the user would look for in the queue, or among the host's processes."""
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
        return f"{array}_{os.environ.get('SLURM_ARRAY_TASK_ID')}"
    return next(filter(None, map(os.environ.get, _JOB_VARIABLES)), f"pid {os.getpid()}")


def _count(limit: float | None) -> int | None:
    return None if limit is None or limit == math.inf else int(limit)
