"""Ending the job, when a rank cannot be brought back in step."""

from __future__ import annotations

import contextlib
import dataclasses
import faulthandler
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from optuna_mn._comm import Transport
from optuna_mn._comm.messenger import Messenger
from optuna_mn._failure import Failure
from optuna_mn._log import logger
from optuna_mn._outcome import Failed, Outcome
from optuna_mn._search.trials.store import RECORD_TIME

_EXIT_TIME = RECORD_TIME + 0.5


@dataclasses.dataclass(frozen=True)
class StoreAndExit:
    cause: Outcome
    culprit: int
    """A rank of the group whose trial `cause` belongs to."""
    sender: int


@dataclasses.dataclass(frozen=True)
class Stored:
    first_rank: int


@dataclasses.dataclass(frozen=True)
class Exit:
    pass


class JobEnding:
    """`record` stores the end of this group's running trial, in `RECORD_TIME` at most."""

    def __init__(
        self,
        job: Transport,
        group: Transport,
        messenger: Messenger,
        record: Callable[[Outcome], None],
    ) -> None:
        self._job = job
        self._group = group
        self._messenger = messenger
        self._record = record
        self._requests: list[StoreAndExit] = []
        self._stored: set[int] = set()
        self._once = threading.Lock()
        self._released = threading.Event()
        messenger.subscribe(StoreAndExit, self._requests.append)
        messenger.subscribe(Stored, lambda message: self._stored.add(message.first_rank))
        messenger.subscribe(Exit, lambda message: self._released.set())

    def lead(
        self, cause: Outcome, report: str, culprit: int, stand_in: Callable[[], None] | None
    ) -> NoReturn:
        """Print `report`, have every group store its trial, and end all ranks.

        `stand_in` stores the trial of the culprit's group, if its own first rank cannot.
        """
        job, deadline = self._job, self._begin()
        logger.critical(report)
        request = StoreAndExit(cause, culprit, job.rank)
        for rank in set(range(job.size)) - {job.rank}:
            self._messenger.send(rank, request)
        self._store(request)
        if stand_in:
            stand_in()
            self._stored.add(culprit - culprit % self._group.size)
        first_ranks = set(range(0, job.size, self._group.size))
        while job.mailbox and not first_ranks <= self._stored and time.monotonic() < deadline:
            time.sleep(0.01)
        for rank in range(job.size):
            self._messenger.send(rank, Exit())
        abort(job, 1)

    def follow_if_asked(self) -> None:
        """If another rank is ending the job, store this group's trial and exit."""
        if not self._requests:
            return
        deadline = self._begin()
        self._store(self._requests[0])
        _flush()
        # Exiting sooner would make the launcher kill groups that have yet to store their trials.
        self._released.wait(deadline + 0.4 - time.monotonic())
        time.sleep(0.3)
        os._exit(1)

    def _begin(self) -> float:
        # The lock is never released, so a second thread that gets here waits for the exit.
        self._once.acquire()
        # This is the one timer that needs no GIL, in case logging, storing or aborting blocks.
        nowhere = os.open(os.devnull, os.O_WRONLY)
        faulthandler.dump_traceback_later(_EXIT_TIME + 1, exit=True, file=nowhere)
        return time.monotonic() + _EXIT_TIME

    def _store(self, request: StoreAndExit) -> None:
        if self._group.rank != 0:
            return
        cause, culprit = request.cause, request.culprit
        if not 0 <= culprit - self._group.first_rank < self._group.size:
            failure = Failure(culprit, self._job.hosts[culprit], "TrialPruned", "")
            failure = cause.failure if isinstance(cause, Failed) else failure
            message = f"Another group had to end the job: {failure.message}"
            cause = Failed(dataclasses.replace(failure, message=message, interrupted=True))
        self._record(cause)
        self._messenger.send(request.sender, Stored(self._group.first_rank))


def abort(job: Transport, exit_code: int) -> NoReturn:
    """Exit, and have the launcher end the other ranks."""
    # The launcher needs a moment to pass our output on, and the messenger to send its last words.
    _flush()
    time.sleep(0.2)
    job.abort(exit_code)
    os._exit(exit_code)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
