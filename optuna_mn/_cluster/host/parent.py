"""What a process needs in order to watch over its children: their ends, signals and orphans."""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import socket
from collections.abc import Collection, Iterable, Iterator
from typing import Protocol

import psutil

from optuna_mn._cluster.wire import messages, tcp

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


class _Readable(Protocol):
    def fileno(self) -> int: ...


class Events:
    """Waits for the driver and for signals. It takes over the signals' handlers."""

    def __init__(self, driver: tcp.Connection) -> None:
        self._driver = driver
        self._signals, self._wakeup = socket.socketpair()
        self._wakeup.setblocking(False)
        signal.set_wakeup_fd(self._wakeup.fileno())
        self._handlers = {
            signum: signal.signal(signum, lambda signum, frame: None)
            for signum in (*STOP_SIGNALS, signal.SIGCHLD)
        }

    def wait(self, milliseconds: float = 1000, others: Iterable[_Readable] = ()) -> set[int]:
        """Return the signals that have come. It raises if the driver's host is lost."""
        if tcp.silent_for(self._driver.socket) > messages.SUPERVISOR_PATIENCE:
            raise TimeoutError("The driver's host has stopped answering.")
        poller = select.poll()
        for source in (self._signals, self._driver.socket, *others):
            poller.register(source, select.POLLIN)
        has_signals = self._signals.fileno() in dict(poller.poll(milliseconds))
        return set(self._signals.recv(256) if has_signals else ())

    def fork(self) -> int:
        """Like `os.fork`. The child gets the earlier handlers back, and none of our sockets."""
        # Until it has them back, a signal to the child would be taken for one to the parent.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._handlers)
        try:
            if not (pid := os.fork()):
                for signum, handler in self._handlers.items():
                    signal.signal(signum, signal.SIG_DFL if handler is None else handler)
                signal.set_wakeup_fd(-1)
                for opened in (self._signals, self._wakeup, self._driver.socket):
                    opened.close()
            return pid
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def adopt_orphans() -> None:
    """A descendant whose own parent ends then becomes our child, so that none can hide."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def on_parents_death(signum: int) -> None:
    """Have the kernel send this process a signal when its parent ends."""
    _prctl(_PR_SET_PDEATHSIG, signum)


def reap() -> Iterator[tuple[int, int]]:
    """The id and the status of each child that has ended. A negative status is a signal."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])


def children() -> set[int]:
    return {child.pid for child in psutil.Process().children()}


def kill_descendants(spared: Collection[int] = ()) -> bool:
    """Return whether there were any. The children in `spared` keep their own descendants too."""
    roots = [child for child in psutil.Process().children() if child.pid not in spared]
    for root in roots:
        with contextlib.suppress(psutil.Error):
            for process in (root, *root.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    process.kill()
    return bool(roots)


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value))
