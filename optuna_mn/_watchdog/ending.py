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

from optuna_mn._failure import Failure
from optuna_mn._log import logger
from optuna_mn._transport import Transport
from optuna_mn._verdict import Verdict
from optuna_mn._watchdog.post import Post

RECORD_TIME = 2.5
_EXIT_TIME = RECORD_TIME + 0.5

Recorder = Callable[[Verdict], None]
"""Stores the running trial's end, in `RECORD_TIME` at most."""


class Ending:
    def __init__(self, job: Transport, group: Transport, post: Post, record: Recorder) -> None:
        self.requested: tuple[Verdict, int] | None = None
        """Another rank is ending the job: call `follow`."""
        self._job = job
        self._group = group
        self._post = post
        self._record = record
        self._recorded: set[int] = set()
        self._once = threading.Lock()
        self._released = threading.Event()
        post.handlers.update(end=self._hear, recorded=self._recorded.add, exit=self._released.set)

    def lead(self, verdict: Verdict, report: str, *, stand_in: bool = False) -> NoReturn:
        """Print `report`, have every group store its trial, and end all ranks.

        With `stand_in`, this rank stores its group's trial, since the first rank cannot.
        """
        deadline = self._begin()
        logger.critical(report)
        for rank in range(self._job.size):
            self._post.send(rank, "end", verdict, self._job.rank)
        if stand_in or self._group.rank == 0:
            self._store(verdict, self._job.rank)
        leaders = set(range(0, self._job.size, self._group.size))
        while self._job.mailbox and not leaders <= self._recorded and time.monotonic() < deadline:
            time.sleep(0.01)
        for rank in range(self._job.size):
            self._post.send(rank, "exit")
        # The launcher needs a moment to pass the report on, and the post to send its last messages.
        _flush()
        time.sleep(0.2)
        self._job.abort(1)
        os._exit(1)

    def follow(self) -> NoReturn:
        assert self.requested is not None
        verdict, origin = self.requested
        deadline = self._begin()
        if self._group.rank == 0:
            self._store(verdict, origin)
        _flush()
        # Exiting sooner would make the launcher kill groups that have yet to store their trials.
        self._released.wait(deadline + 0.4 - time.monotonic())
        time.sleep(0.3)
        os._exit(1)

    def _hear(self, verdict: Verdict, origin: int) -> None:
        if origin != self._job.rank:
            self.requested = self.requested or (verdict, origin)

    def _begin(self) -> float:
        # Never released: a second thread that gets here waits for the exit.
        self._once.acquire()
        # The one timer that needs no GIL, in case logging, storing or aborting blocks.
        nowhere = os.open(os.devnull, os.O_WRONLY)
        faulthandler.dump_traceback_later(_EXIT_TIME + 1, exit=True, file=nowhere)
        return time.monotonic() + _EXIT_TIME

    def _store(self, verdict: Verdict, origin: int) -> None:
        if not 0 <= origin - self._group.first_rank < self._group.size:
            cause = verdict.failure or Failure(origin, self._job.hosts[origin], "TrialPruned", "")
            message = f"Another group had to end the job: {cause.message}"
            verdict = Verdict(dataclasses.replace(cause, message=message, interrupted=True))
        self._record(verdict)
        self._post.send(origin, "recorded", self._group.first_rank)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
