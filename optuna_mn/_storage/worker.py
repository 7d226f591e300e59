"""The one thread that talks to the database, and outlasts its outages."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from optuna.exceptions import StorageInternalError

from optuna_mn._log import logger

T = TypeVar("T")

# A minute, and time to notice that the database is back.
OUTAGE_LIMIT = 65.0
_PAUSE = 0.25


class Outage(StorageInternalError):
    """The database stayed away for too long."""


class Worker:
    """Runs calls in order, and `routine` whenever it is due. `routine` says when it next is.

    Whatever fails in passing is tried again. Callers wait on this thread rather than on the
    database, so their wait is bounded even if a connection hangs.
    """

    def __init__(
        self,
        routine: Callable[[], float],
        may_pass: Callable[[BaseException], bool],
        disconnect: Callable[[], None],
    ) -> None:
        self.recovered_at = -math.inf
        self._routine = routine
        self._may_pass = may_pass
        self._disconnect = disconnect
        self._calls: collections.deque[tuple[Callable[[], Any], concurrent.futures.Future[Any]]]
        self._calls = collections.deque()
        self._changed = threading.Condition()
        self._due = math.inf
        self._closing = False
        self._failing_since = 0.0
        self._outage: str | None = None
        self._last_error: BaseException | None = None
        self._deadlines = threading.local()
        self._thread = threading.Thread(target=self._run, name="optuna_mn-storage", daemon=True)
        self._thread.start()

    @property
    def in_trouble(self) -> bool:
        return self._last_error is not None

    def wake_within(self, seconds: float) -> None:
        due = time.monotonic() + seconds
        with self._changed:
            if due < self._due:
                self._due = due
                self._changed.notify()

    @contextlib.contextmanager
    def at_most(self, seconds: float) -> Iterator[None]:
        """Limit the time that this thread spends waiting for calls."""
        self._deadlines.at = time.monotonic() + seconds
        try:
            yield
        finally:
            del self._deadlines.at

    def call(self, function: Callable[[], T]) -> T:
        if self._closing or threading.current_thread() is self._thread:
            return function()
        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        with self._changed:
            self._calls.append((function, future))
            self._changed.notify()
        began = time.monotonic()
        try:
            while not concurrent.futures.wait([future], _PAUSE).done:
                now = time.monotonic()
                if now - began > OUTAGE_LIMIT:
                    self._outage = self._outage or self._describe(now - began)
                self.check()
                if now > getattr(self._deadlines, "at", math.inf):
                    raise Outage(self._describe(now - began))
        finally:
            future.cancel()
        return future.result()

    def check(self) -> None:
        """Raise `Outage` if the database has been away for too long."""
        # Only failed attempts and waiting callers count. Time alone proves nothing, since an epoch
        # that holds the GIL stops the worker too.
        if outage := self._outage:
            raise Outage(outage)

    def _describe(self, seconds: float) -> str:
        error = self._last_error
        reason = _reason(error) if error else "no reply"
        return f"The database has not answered for {seconds:.0f} s ({reason})."

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()
        # A connection that hangs must not hold the job.
        self._thread.join(2.0)

    def _run(self) -> None:
        while self._wait_for_work():
            function, future = self._calls[0] if self._calls else (self._run_routine, None)
            try:
                result, error = function(), None
            except Exception as raised:
                result, error = None, raised
            if error is not None and self._may_pass(error):
                self._pause(error)
                continue
            self._note_recovery()
            if future is not None:
                self._calls.popleft()
                if future.set_running_or_notify_cancel():
                    future.set_exception(error) if error else future.set_result(result)
        self._disconnect()

    def _wait_for_work(self) -> bool:
        with self._changed:
            while self._calls and self._calls[0][1].cancelled():
                self._calls.popleft()
            while not (self._closing or self._calls or self.in_trouble):
                wait = self._due - time.monotonic()
                if wait <= 0:
                    break
                self._changed.wait(min(wait, 60.0))
            return not self._closing

    def _run_routine(self) -> None:
        with self._changed:
            self._due = math.inf
        self.wake_within(self._routine())

    def _pause(self, error: Exception) -> None:
        first_try, now = self._last_error is None, time.monotonic()
        self._last_error = error
        if first_try:
            self._failing_since = now
            logger.warning(f"The database is not answering ({_reason(error)}). Trying again.")
        elif now - self._failing_since > OUTAGE_LIMIT:
            self._outage = self._describe(now - self._failing_since)
        self._disconnect()
        with self._changed:
            self._changed.wait_for(lambda: self._closing, 0.0 if first_try else _PAUSE)

    def _note_recovery(self) -> None:
        now = time.monotonic()
        if self._last_error is not None:
            self.recovered_at = now
            self.wake_within(0.0)
            logger.warning(f"The database answered again after {now - self._failing_since:.0f} s.")
        self._outage = self._last_error = None


def _reason(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).strip().partition("\n")[0]
