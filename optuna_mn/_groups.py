"""Splitting the job into groups, and the budget of trials that they share."""

from __future__ import annotations

import collections
import dataclasses
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from optuna.trial import TrialState

from optuna_mn._log import by_rank
from optuna_mn._transport import Transport
from optuna_mn._watchdog import Post

MAX_FAILURES_IN_A_ROW = 20


def split(job: Transport, ranks_per_trial: Any) -> Transport:
    """Collective: this rank's group."""
    asked = job.gate.from_all("ranks_per_trial", lambda: ranks_per_trial)
    if any(value != asked[0] for value in asked):
        raise ValueError(
            "The ranks passed different values of `ranks_per_trial`. Pass the same on all.\n"
            + by_rank(enumerate(map(repr, asked)))
        )
    if ranks_per_trial is None:
        return job
    sizes = [size for size in range(1, job.size + 1) if job.size % size == 0]
    if isinstance(ranks_per_trial, bool) or ranks_per_trial not in sizes:
        raise ValueError(
            f"ranks_per_trial={ranks_per_trial!r} does not split {job.size} rank(s) into equal "
            f"groups. Use one of {sizes}, or start another number of ranks."
        )
    if ranks_per_trial != job.size and job.mailbox is None:
        raise RuntimeError(
            "Groups share their budget through a thread, but this MPI lacks MPI_THREAD_MULTIPLE. "
            "Use an MPI that has it, or start one job for each group on the same study."
        )
    return job.group(int(ranks_per_trial))


@dataclasses.dataclass(frozen=True)
class Turn:
    """The answer to a group that wants to start a trial."""

    granted: bool
    running: frozenset[int] = frozenset()
    """The numbers of the trials that the job's other groups are running."""
    too_many_failures: bool = False


class Budget:
    """Gives groups their turns to start a trial, one at a time. It lives on the job's rank 0.

    The post's thread serves it, so no group waits for rank 0's training.
    """

    def __init__(
        self,
        post: Post,
        n_trials: int | None,
        timeout: float | None,
        on_trial_end: Callable[[TrialState, float], None],
        *,
        limits_failures: bool,
    ) -> None:
        self._post = post
        self._trials_left = n_trials
        self._timeout = timeout
        self._on_trial_end = on_trial_end
        self._limits_failures = limits_failures
        self._began = time.monotonic()
        self._stopped = False
        self._failures = 0
        self._holder: int | None = None
        self._waiting: collections.deque[int] = collections.deque()
        self._running: dict[int, int] = {}
        self._lock = threading.RLock()
        post.handlers.update(ask=self._ask, release=self._release, stop=self._stop)

    def _ask(self, leader: int, last: TrialState | None) -> None:
        with self._lock:
            self._running.pop(leader, None)
            if last is not None:
                self._on_trial_end(last, time.monotonic() - self._began)
                self._failures = self._failures + 1 if last == TrialState.FAIL else 0
            if self._limits_failures and self._failures >= MAX_FAILURES_IN_A_ROW:
                self._stopped, self._failures = True, 0
                self._post.send(leader, "turn", Turn(False, too_many_failures=True))
            else:
                self._waiting.append(leader)
            self._serve()

    def _release(self, leader: int, started: int | None) -> None:
        with self._lock:
            self._holder = None
            if started is not None:
                self._running[leader] = started
                if self._trials_left is not None:
                    self._trials_left -= 1
            self._serve()

    def _stop(self) -> None:
        with self._lock:
            self._stopped = True
            self._serve()

    def _serve(self) -> None:
        out_of_time = self._timeout is not None and time.monotonic() - self._began >= self._timeout
        out_of_trials = self._trials_left is not None and self._trials_left <= 0
        spent = self._stopped or out_of_time or out_of_trials
        while self._waiting and (spent or self._holder is None):
            leader = self._waiting.popleft()
            if not spent:
                self._holder = leader
            self._post.send(leader, "turn", Turn(not spent, frozenset(self._running.values())))


class Turns:
    """A group leader's end of the budget. Every granted turn must be released."""

    def __init__(self, post: Post, rank: int) -> None:
        self._post = post
        self._rank = rank
        self._answers: queue.SimpleQueue[Turn] = queue.SimpleQueue()
        post.handlers["turn"] = self._answers.put

    def ask(self, last: TrialState | None) -> Turn:
        """Wait for a turn, and tell how this group's `last` trial ended."""
        self._post.send(0, "ask", self._rank, last)
        return self._answers.get()

    def release(self, started: int | None) -> None:
        self._post.send(0, "release", self._rank, started)


def stop_job(post: Post) -> None:
    """From any rank: let running trials finish, and start no more."""
    post.send(0, "stop")
