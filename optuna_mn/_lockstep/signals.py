"""The process's signal handlers during ``optimize``.

Ctrl-C and SIGTERM are heard even while the main thread is blocked. The user's own handlers still
run, but an exception from one is held back while this package is in the middle of an exchange.
"""

from __future__ import annotations

# `signal.getsignal` wraps this in conversions to enums, which are too slow for every check-in.
import _signal  # type: ignore[import-not-found]
import contextlib
import dataclasses
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from optuna_mn._log import logger
from optuna_mn._stack import busy_part, positions

_STOPPING = (signal.SIGINT, signal.SIGTERM)
# An interrupt is a signal, because that also ends a sleep. This one is ignored by default, so a
# late one is harmless.
_INTERRUPT = signal.SIGURG
_ALL = tuple(map(int, signal.valid_signals()))
_TIME_TO_HANDLE = 0.2

_installed: list[Signals] = []
_masks = threading.local()


@dataclasses.dataclass(frozen=True, eq=False)
class _Handler:
    """Takes the place of the user's handler, or of the signal's default action."""

    signals: Signals
    replaced: Any

    def __call__(self, signum: int, frame: FrameType | None) -> None:
        if self.signals in _installed:
            self.signals.handle(signum, frame, self.replaced)
        elif callable(self.replaced):
            self.replaced(signum, frame)
        else:
            # The user saved this handler during a trial, and has put it back since.
            signal.signal(signum, self.replaced)
            signal.raise_signal(signum)


class Signals:
    """Owns the process's handlers from `install` to `close`.

    `on_stop(signum)` may be called from a signal handler and more than once, so it must take no
    lock. `interrupt()` is called on the main thread while it is in the user's code, and may raise.

    If `on_stop` returns True, the user's code is left to stop by itself. So an exception from their
    handler then reaches that code, as from that of any other signal.
    """

    def __init__(self, on_stop: Callable[[int], object], interrupt: Callable[[], None]) -> None:
        self.available = threading.current_thread() is threading.main_thread()
        self.deferred: BaseException | None = None
        """What a handler of the user's raised while it could not be let through."""
        self._on_stop = on_stop
        self._interrupt = interrupt
        self._thread = threading.get_ident()
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self._hearing = threading.Lock()
        self._previous: dict[int, Any] = {}
        self._previous_fd = -1
        self._known: list[Any] = []
        self._interrupted_at: float | None = None

    def install(self) -> None:
        try:
            if self.available:
                self._install()
        except BaseException:
            # A handler of the user's has raised before it was wrapped.
            self.close()
            raise

    def _install(self) -> None:
        _installed.append(self)
        # Python's handlers wait for the main thread to leave C code. This descriptor does not.
        self._previous_fd = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        for signum in (*_STOPPING, _INTERRUPT):
            handler = signal.getsignal(signum)
            if signum == _INTERRUPT or handler not in (signal.SIG_IGN, None):
                self._previous[signum] = signal.SIG_DFL if handler is None else handler
                signal.signal(signum, _Handler(self, self._previous[signum]))
        self.wrap_new_handlers()

    def wrap_new_handlers(self) -> None:
        """Called before each wait, since the objective may set a handler at any time."""
        handlers = list(map(_signal.getsignal, _ALL))
        if handlers != self._known and self in _installed and threading.get_ident() == self._thread:
            for signum, handler in zip(_ALL, handlers, strict=True):
                if callable(handler) and not self._owns(handler):
                    signal.signal(signum, _Handler(self, handler))
            self._known = list(map(_signal.getsignal, _ALL))

    def take_deferred(self) -> BaseException | None:
        error, self.deferred = self.deferred, None
        return error

    def restore(self) -> None:
        if self not in _installed:
            return
        signal.set_wakeup_fd(self._previous_fd)
        try:
            for signum in _ALL:
                if signum in self._previous:
                    signal.signal(signum, self._previous[signum])
                elif self._owns(handler := _signal.getsignal(signum)):
                    signal.signal(signum, handler.replaced)
        finally:
            # A handler that is back in place may raise. Ours that remain then pass signals on.
            _installed.remove(self)

    def close(self) -> None:
        with self._reader, self._writer:
            self.restore()

    def listen(self, seconds: float) -> None:
        """For the watchdog's thread: sleep until a signal comes or `wake` is called."""
        # `select` would fail in a process with over 1,024 open files.
        poller = select.poll()
        poller.register(self._reader, select.POLLIN)
        if poller.poll(seconds * 1000):
            self.catch_up()

    def catch_up(self) -> None:
        """Hear the signals that have come, even those whose handler is not wrapped yet."""
        with self._hearing, contextlib.suppress(BlockingIOError):
            for signum in filter(None, self._reader.recv(256)):
                if signum in _STOPPING:
                    self._on_stop(signum)
                elif self._previous_fd != -1:
                    with contextlib.suppress(OSError):
                        os.write(self._previous_fd, bytes([signum]))

    def wake(self) -> None:
        with contextlib.suppress(OSError):
            self._writer.send(b"\0")

    def terminate(self) -> None:
        """From any thread: act as if SIGTERM had come, so that the user's handler runs too."""
        if self in _installed and signal.SIGTERM in self._previous:
            os.kill(os.getpid(), signal.SIGTERM)
        else:
            self._on_stop(signal.SIGTERM)

    def interrupt_main_thread(self) -> None:
        if self in _installed:
            self._interrupted_at = self._interrupted_at or time.monotonic()
            signal.pthread_kill(self._thread, _INTERRUPT)

    @property
    def is_blocked_in_c(self) -> bool:
        """Whether the main thread has failed to run our handler, as Python code would have."""
        sent_at = self._interrupted_at
        is_ours = self._owns(signal.getsignal(_INTERRUPT))
        return is_ours and sent_at is not None and time.monotonic() - sent_at > _TIME_TO_HANDLE

    def handle(self, signum: int, frame: FrameType | None, users_handler: Any) -> None:
        if signum in _STOPPING:
            if self._on_stop(signum) and _is_the_users(users_handler):
                return self._call_handler(users_handler, signum, frame)
            _call_stop_handler(users_handler, signum, frame)
        elif signum == _INTERRUPT and self._interrupted_at is not None:
            self._interrupted_at = None
        else:
            return self._call_handler(users_handler, signum, frame)
        if busy_part(frame) is None and not _is_in_stop_handler(frame):
            self._interrupt()

    def _call_handler(self, handler: Any, signum: int, frame: FrameType | None) -> None:
        try:
            if callable(handler):
                handler(signum, frame)
        except BaseException as error:
            if busy_part(frame) is None:
                raise
            if self.deferred is None:
                self.deferred = error

    def _owns(self, handler: object) -> bool:
        return isinstance(handler, _Handler) and handler.signals is self


def handled_by_the_user() -> frozenset[int]:
    """From any thread: those of Ctrl-C and SIGTERM for which the user has set a handler."""
    return frozenset(signum for signum in _STOPPING if _is_the_users(_signal.getsignal(signum)))


def _is_the_users(handler: object) -> bool:
    if isinstance(handler, _Handler):
        return _is_the_users(handler.replaced)
    return callable(handler) and handler is not signal.default_int_handler


def _call_stop_handler(handler: Any, signum: int, frame: FrameType | None) -> None:
    if callable(handler) and handler is not signal.default_int_handler:
        try:
            handler(signum, frame)
        except Exception:
            logger.exception(f"The handler of {signal.Signals(signum).name} failed.")
        except BaseException:
            # It asked to exit, and every rank is about to: in step, and non-zero.
            pass


def _is_in_stop_handler(frame: FrameType | None) -> bool:
    """One that the objective has only just set is not wrapped. It may be saving a checkpoint."""
    codes = [getattr(signal.getsignal(signum), "__code__", None) for signum in _STOPPING]
    return any(caller.f_code in codes for caller, _ in positions(frame))


# A forked child, such as a data-loading worker, inherits our handlers and the wake-up descriptor.
# Terminating it must end it, and not look like a signal to this rank. Signals stay blocked across
# the fork, so that none arrives before the child has dropped both.
def _block() -> None:
    _masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPPING if _installed else ())


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _masks.before)


def _disown() -> None:
    while _installed:
        _installed[-1].restore()
    _unblock()


os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_disown)
