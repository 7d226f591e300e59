"""Passing a stop signal down a command's tree of processes, so that its program gets to save.

A process that handles the signal gets it once, and sees to its own children: a program's data
loaders must live until it has saved, and a wrapper passes the signal on by itself.
"""

from __future__ import annotations

import contextlib
import os
import re
import signal
import stat
from collections.abc import Iterator
from pathlib import Path

import psutil

_SHELL = re.compile(r"(ba|da|a|z|m?k|t?c)?sh[\d.-]*|busybox")


class StopSignal:
    """One signal for all descendants of this process."""

    def __init__(self, signum: int) -> None:
        self._signum = signum
        self._reached: set[psutil.Process] = set()

    def send(self) -> None:
        """Call it again from time to time, for the processes that have outlived their parents."""
        roots = [child for child in psutil.Process().children() if child not in self._reached]
        # The tree is read before any process can end, and leave its children to us.
        targets = [target for root in roots for target in self._targets(root)]
        self._reached.update(targets)
        outputs = {_file(each, 1) for each in targets if self._is_handled_by(each)}
        for target in targets:
            # A `tee` ends with its input. If it ended first, the program could not print.
            reads = _file(target, 0)
            is_spared = reads.startswith("pipe:") and reads in outputs
            with contextlib.suppress(psutil.Error):
                if self._is_handled_by(target) or not is_spared:
                    target.send_signal(self._signum)
        for root in roots:
            with contextlib.suppress(psutil.Error):
                for process in (root, *root.children(recursive=True)):
                    with contextlib.suppress(psutil.Error):
                        process.send_signal(signal.SIGCONT)

    def _targets(self, process: psutil.Process) -> Iterator[psutil.Process]:
        if process not in self._reached:
            yield process
        with contextlib.suppress(psutil.Error, OSError):
            children = process.children()
            if self._is_handled_by(process):
                children = _waited_for(process, children)
            for child in children:
                yield from self._targets(child)

    def _is_handled_by(self, process: psutil.Process) -> bool:
        """A wrapper such as tini has no handler: it blocks the signal, and waits for it."""
        if any(_has(process, field, self._signum) for field in ("SigCgt", "SigBlk")):
            return True
        return b"sigtimedwait" in _fact(process, "wchan")


def _waited_for(parent: psutil.Process, children: list[psutil.Process]) -> list[psutil.Process]:
    """A shell runs its trap only once its foreground command has ended."""
    if not _SHELL.fullmatch(os.path.basename(parent.exe())):
        return []
    # Below a background command, every process looks like one.
    return [each for each in children if _is_in_background(parent) or not _is_in_background(each)]


def _is_in_background(process: psutil.Process) -> bool:
    """A shell has such a command ignore SIGINT and SIGQUIT, and read from the null device.

    The program may have set handlers since. Our own null device is open for writing too.
    """
    if _has(process, "SigIgn", signal.SIGINT):
        return True
    with contextlib.suppress(OSError):
        is_read_only = not os.lstat(f"/proc/{process.pid}/fd/0").st_mode & stat.S_IWUSR
        minds_sigquit = any(_has(process, field, signal.SIGQUIT) for field in ("SigIgn", "SigCgt"))
        return is_read_only and minds_sigquit and _file(process, 0) == os.devnull
    return False


def _has(process: psutil.Process, field: str, signum: int) -> bool:
    """Whether the signal is in one of the kernel's sets of a process's signals."""
    found = re.search(rb"\n%b:\s*(\w+)" % field.encode(), _fact(process, "status"))
    return bool(found and int(found[1], 16) >> (signum - 1) & 1)


def _fact(process: psutil.Process, name: str) -> bytes:
    try:
        return Path(f"/proc/{process.pid}/{name}").read_bytes()
    except OSError:
        return b""


def _file(process: psutil.Process, descriptor: int) -> str:
    try:
        return os.readlink(f"/proc/{process.pid}/fd/{descriptor}")
    except OSError:
        return ""
