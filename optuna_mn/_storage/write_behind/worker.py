"""The one thread that talks to the database, and outlasts its outages."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from optuna_mn._log import logger
from optuna_mn._storage import connections
from optuna_mn._storage.journal.reading import JournalFault
from optuna_mn._storage.write_behind.errors import reason
from optuna_mn.exceptions import DatabaseOutageError

if TYPE_CHECKING:
    from sqlalchemy import Engine

T = TypeVar("T")

# A minute, and time to notice that the database is back.
OUTAGE_LIMIT = 65.0
# A file server's failover takes minutes.
JOURNAL_OUTAGE_LIMIT = 900.0
RECONNECT_AFTER = 5.0
"""Seconds of silence from a server. It doubles each time, in case the server is only slow."""
JOURNAL_SILENCE = 40.0
"""Seconds after which the log tells of a journal that blocks. A dead job's lock lasts less."""
_SLOW = 1.0
_PAUSE = 0.25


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
        server: Engine | None,
        is_journal: bool,
    ) -> None:
        self.recovered_at = -math.inf
        self._routine = routine
        self._may_pass = may_pass
        self._disconnect = disconnect
        self._is_journal = is_journal
        self._name = "journal" if is_journal else "database"
        self._calls: collections.deque[tuple[Callable[[], Any], concurrent.futures.Future[Any]]]
        self._calls = collections.deque()
        self._changed = threading.Condition()
        self._due = math.inf
        self._closing = False
        self._failing_since = 0.0
        self._hurry: tuple[float, float] | None = None
        """Since when callers wait for less than `_limit`, and for how long."""
        self._outage: str | None = None
        self._trouble: str | None = None
        self._watch = connections.Watch()
        self._silence_limit = self._first_silence_limit
        self._closed = threading.Event()
        self._deadlines = threading.local()
        self._thread = threading.Thread(target=self._run, name="optuna_mn-storage", daemon=True)
        self._threads = [self._thread]
        if server is not None or is_journal:
            self._threads.append(
                threading.Thread(
                    target=self._listen, args=(server,), name="optuna_mn-silence", daemon=True
                )
            )
        for thread in self._threads:
            thread.start()

    @property
    def in_trouble(self) -> bool:
        return self._trouble is not None

    @property
    def has_given_up(self) -> bool:
        return self._outage is not None

    @property
    def disk_has_stalled(self) -> bool:
        """Whether a journal's disk blocks just now, as it then does for the trials' processes."""
        return self._is_journal and self._watch.silence >= _SLOW

    @property
    def _limit(self) -> float:
        return JOURNAL_OUTAGE_LIMIT if self._is_journal else OUTAGE_LIMIT

    @property
    def _first_silence_limit(self) -> float:
        return JOURNAL_SILENCE if self._is_journal else RECONNECT_AFTER

    def wake_within(self, seconds: float) -> None:
        due = time.monotonic() + seconds
        with self._changed:
            if due < self._due:
                self._due = due
                self._changed.notify()

    def hurry(self, seconds: float) -> None:
        """From now on, a database that keeps any caller waiting for this long counts as away."""
        self._hurry = self._hurry or (time.monotonic(), seconds)

    @contextlib.contextmanager
    def at_most(self, seconds: float) -> Iterator[None]:
        """Limit the time that this thread spends waiting for calls."""
        self._deadlines.at = time.monotonic() + seconds
        try:
            yield
        finally:
            del self._deadlines.at

    def call(self, function: Callable[[], T], if_slow: Callable[[], object] | None = None) -> T:
        """Wait for `function`. This thread calls `if_slow` once if that takes over a second."""
        if self._closing or threading.current_thread() is self._thread:
            return function()
        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        with self._changed:
            self._calls.append((function, future))
            self._changed.notify()
        began = time.monotonic()
        deadline = getattr(self._deadlines, "at", math.inf)
        # With several trials to store by one deadline, those that come after it must not add up.
        pause = 0.01 if self.has_given_up or (self.in_trouble and began > deadline) else _PAUSE
        try:
            while not concurrent.futures.wait([future], pause).done:
                now = time.monotonic()
                if if_slow is not None and now - began > _SLOW:
                    if_slow()
                    if_slow = None
                since, limit = self._hurry or (began, self._limit)
                if now - max(began, since) > limit:
                    self._outage = self._outage or self._describe(now - began)
                self.check()
                if now > deadline:
                    raise DatabaseOutageError(self._describe(now - began))
        finally:
            future.cancel()
        return future.result()

    def check(self) -> None:
        """Raise `DatabaseOutageError` if the database has been away for too long."""
        # Only failed attempts and waiting callers count. Time alone proves nothing, since an epoch
        # that holds the GIL stops the worker too.
        if outage := self._outage:
            raise DatabaseOutageError(outage)

    def _describe(self, seconds: float) -> str:
        cause = self._trouble or "no reply"
        return f"The {self._name} has not answered for {seconds:.0f} s ({cause})."

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._closed.set()
        # A connection that hangs must not hold the job.
        deadline = time.monotonic() + 2.0
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    def _run(self) -> None:
        while self._wait_for_work():
            function, future = self._calls[0] if self._calls else (self._run_routine, None)
            self._watch.begin()
            try:
                result, error = function(), None
            except Exception as raised:
                result, error = None, raised
            self._watch.end()
            if error is not None and self._may_pass(error):
                self._pause(error)
                continue
            self._note_recovery()
            if future is not None:
                self._calls.popleft()
                if future.set_running_or_notify_cancel():
                    future.set_exception(error) if error else future.set_result(result)
        self._disconnect()

    def _listen(self, server: Engine | None) -> None:
        """On a thread of its own: TCP may never tell of a connection that has gone silent."""
        while not self._closed.wait(connections.TICK):
            if (silence := self._watch.tick()) >= self._silence_limit:
                self._silence_limit *= 2
                self._note_trouble(f"no reply for {silence:.0f} s", silence)
                if server is not None:
                    connections.cut(server, self._thread.ident)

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
        is_first_try = not self.in_trouble
        if isinstance(error, JournalFault):
            # The journal has had its time to recover already.
            self._failing_since = time.monotonic() if is_first_try else self._failing_since
            self._outage = self._trouble = str(error)
        else:
            self._note_trouble(reason(error))
        self._watch.begin()
        self._disconnect()
        self._watch.end()
        self._closed.wait(0.0 if is_first_try else _PAUSE)

    def _note_trouble(self, cause: str, seconds_ago: float = 0.0) -> None:
        before, self._trouble, now = self._trouble, cause, time.monotonic()
        if before is None:
            self._failing_since = now - seconds_ago
            logger.warning(f"The {self._name} is not answering ({cause}). Trying again.")
        elif now - self._failing_since > self._limit:
            self._outage = self._describe(now - self._failing_since)

    def _note_recovery(self) -> None:
        now = time.monotonic()
        if self.in_trouble:
            self.recovered_at = now
            self.wake_within(0.0)
            seconds = now - self._failing_since
            logger.warning(f"The {self._name} answered again after {seconds:.0f} s.")
        self._outage = self._trouble = None
        self._silence_limit = self._first_silence_limit
