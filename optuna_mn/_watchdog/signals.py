"""Hearing Ctrl-C and SIGTERM even while the main thread is blocked, and interrupting it."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from optuna_mn._log import logger
from optuna_mn._stack import positions

_STOPPING = (signal.SIGINT, signal.SIGTERM)
# A signal, because it also ends a sleep. This one is ignored by default, so a late one is harmless.
_INTERRUPT = signal.SIGURG

_active: Signals | None = None
_masks = threading.local()


class Signals:
    """Owns the process's stop signals from `install` to `close`.

    `on_stop(signum)` may be called from a signal handler and more than once, so it must take no
    lock. `interrupt()` is called on the main thread, and may raise.
    """

    def __init__(self, on_stop: Callable[[int], None], interrupt: Callable[[], None]) -> None:
        self.available = threading.current_thread() is threading.main_thread()
        self._on_stop = on_stop
        self._interrupt = interrupt
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        self._previous: dict[int, Any] = {}
        self._previous_fd = -1

    def install(self) -> None:
        global _active
        if not self.available:
            return
        for signum in _STOPPING:
            if signal.getsignal(signum) not in (signal.SIG_IGN, None):
                self._previous[signum] = signal.signal(signum, self._stop)
        self._previous[_INTERRUPT] = signal.signal(_INTERRUPT, self._urge) or signal.SIG_DFL
        # Python's handlers wait for the main thread to leave C code. This descriptor does not.
        self._previous_fd = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        _active = self

    def restore(self) -> None:
        global _active
        if _active is self:
            _active = None
            signal.set_wakeup_fd(self._previous_fd)
            for signum, handler in self._previous.items():
                signal.signal(signum, handler)

    def close(self) -> None:
        self.restore()
        self._reader.close()
        self._writer.close()

    def listen(self, seconds: float) -> None:
        """For the watchdog's thread: sleep until a signal comes or `wake` is called."""
        # Not `select`, which fails in a process with over 1,024 open files.
        poller = select.poll()
        poller.register(self._reader, select.POLLIN)
        if not poller.poll(seconds * 1000):
            return
        for signum in filter(None, self._reader.recv(256)):
            if signum in _STOPPING:
                self._on_stop(signum)
            elif self._previous_fd != -1:
                with contextlib.suppress(OSError):
                    os.write(self._previous_fd, bytes([signum]))

    def wake(self) -> None:
        with contextlib.suppress(OSError):
            self._writer.send(b"\0")

    def interrupt_main_thread(self) -> None:
        if _active is self:
            signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)

    def _stop(self, signum: int, frame: FrameType | None) -> None:
        self._on_stop(signum)
        own = self._previous[signum]
        if callable(own) and own is not signal.default_int_handler:
            try:
                own(signum, frame)
            except Exception:
                logger.exception(f"The handler of {signal.Signals(signum).name} failed.")
            except BaseException:
                # It asked to exit, and every rank is about to: in step, and non-zero.
                pass
        self._interrupt()

    def _urge(self, signum: int, frame: FrameType | None) -> None:
        # Let a stop signal's handler finish: it may be saving a checkpoint.
        handlers = [self._stop, *map(signal.getsignal, _STOPPING)]
        codes = [getattr(handler, "__code__", None) for handler in handlers]
        if not any(caller.f_code in codes for caller, _ in positions(frame)):
            self._interrupt()


# A forked child, such as a data-loading worker, inherits our handlers and the wake-up descriptor.
# Terminating it must end it, and not look like a signal to this rank. Signals stay blocked across
# the fork, so that none arrives before the child has dropped both.
def _block() -> None:
    _masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPPING if _active else ())


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _masks.before)


def _disown() -> None:
    if _active is not None:
        _active.restore()
    _unblock()


os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_disown)
