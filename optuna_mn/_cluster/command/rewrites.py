"""Noticing, in a supervisor, which files its rank writes from start to end.

Linux tells an ordinary user which files have changed, but not who changed them. It does count the
bytes that each process writes. So once the files are quiet again, a file is the rank's own work if
the rank has written as many bytes as it holds, and the other files cannot account for those. When
in doubt, it is nobody's. The driver compares the trials, in `shared_files.py`.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import psutil

from optuna_mn._cluster.command import inotify
from optuna_mn._cluster.command.terminal import Terminal
from optuna_mn._cluster.command.watcher import Watcher
from optuna_mn._cluster.wire import messages

HEAD = 4096
_PAUSE = 0.05
# The looks may take this share of a core: at first, and once the rank has run for a while.
_FIRST_SHARE, _LATER_SHARE, _FIRST_SECONDS = 0.05, 0.005, 30.0
_MOST_FOLDERS, _MOST_ENTRIES, _MOST_FILES = 200, 2000, 20
# Logs, caches, locks, databases, and the folders of trackers and environments.
_DOES_NOT_COUNT = re.compile(
    r"""(?ix) ^\. | cache | tfevents | \.(?:out|err|lock|pyc|journal|db|sqlite3?)(?![a-z])
    | (?<![a-z]) (?:logs?|logfile|stdout|stderr|wandb|mlruns|v?env) (?![a-z])"""
)


class Change(NamedTuple):
    size: int
    most_written: int
    """The most bytes that can have gone into it."""


def own_files(changes: Mapping[str, Change], written: int) -> list[str]:
    """Those that a rank must have rewritten, given that it has `written` this many bytes."""
    everything = sum(change.most_written for change in changes.values())
    own = []
    for path, (size, most) in changes.items():
        left = written - (everything - most)
        # Two trials that append alike have each written half of the file.
        if size and max(0.75 * size, 0.25 * written) <= left <= 4 * max(size, most):
            own.append(path)
    return own


class RewriteProbe:
    def __init__(
        self,
        start: messages.StartCommand,
        terminal: Terminal,
        watcher: Watcher,
        send: Callable[[object], None],
    ) -> None:
        self.look_at = self._began = time.monotonic()
        self._terminal = terminal
        self._watcher = watcher
        self._send = send
        self._ours = set(start.our_files or ())
        self._cwd = os.path.realpath(start.cwd)
        words = {part for word in start.argv for part in (word, word.partition("=")[2]) if part}
        self._named = {os.path.realpath(os.path.join(self._cwd, word)) for word in words}
        self._inotify = inotify.Inotify()
        self._watch_within(self._cwd)
        for path in self._named:
            self._inotify.watch(os.path.dirname(path))
        self._closes: dict[str, int] = {}
        """The files that have changed since all was last quiet, and how often each was closed."""
        self._counting: set[str] = set()
        """Those of them that the line names, or that have changed after the first report."""
        self._is_spoilt = False
        self._sizes: dict[str, int] = {}
        self._written = _bytes_written() or 0
        self._noise = 0
        """The most that the rank has written to pipes and logs at once, since its first report."""
        self._had_reported = False
        self._others: set[str] = set()
        """The files that have changed meanwhile, and do not count."""
        self._sent: set[str] = set()

    def look(self, *, is_last: bool = False) -> None:
        began = time.process_time()
        # A write is counted after its event is queued, so each that counts here is seen below.
        written = _bytes_written()
        self._terminal.copy()
        is_quiet = True
        for path, mask in self._inotify.events():
            if self._matters(path, mask):
                self._note(path, mask)
                is_quiet = False
            elif path not in self._ours and mask & inotify.MODIFIED:
                self._others.add(path)
        if written is not None and (is_last or is_quiet):
            written -= self._terminal.bytes_copied
            self._judge(written - self._written)
            self._written = written
        now = time.monotonic()
        share = _FIRST_SHARE if now < self._began + _FIRST_SECONDS else _LATER_SHARE
        self.look_at = now + max(_PAUSE, (time.process_time() - began) / share)

    def _matters(self, path: str, mask: int) -> bool:
        if mask & inotify.OVERFLOWED:
            return True
        is_near = path in self._named or path.startswith(self._cwd + os.sep)
        return (
            is_near
            and path not in self._ours
            and not _DOES_NOT_COUNT.search(os.path.basename(path))
        )

    def _note(self, path: str, mask: int) -> None:
        if mask & inotify.OVERFLOWED:
            self._is_spoilt = True
        elif mask & inotify.MOVED_AWAY:
            self._closes.pop(path, None)
        elif mask & inotify.IS_FOLDER:
            # What is in it already was written before the watching began.
            for file in self._watch_within(path):
                self._note(file, inotify.CLOSED)
        else:
            is_closed = bool(mask & (inotify.CLOSED | inotify.MOVED_HERE))
            self._closes[path] = self._closes.get(path, 0) + is_closed
            if path in self._named or self._watcher.has_a_value:
                self._counting.add(path)

    def _judge(self, written: int) -> None:
        changes = {}
        for path in self._others:
            with contextlib.suppress(OSError):
                changes[path] = self._change_of(path)
        if self._had_reported and not self._closes:
            self._noise = max(self._noise, written)
        # If one has gone already, nobody knows how many of the bytes went into it.
        with contextlib.suppress(OSError):
            changes |= {path: self._change_of(path) for path in self._closes}
            for path in () if self._is_spoilt else own_files(changes, written):
                is_clear = path in self._named or changes[path].size > 2 * self._noise
                if is_clear and path in self._counting and len(self._sent) < _MOST_FILES:
                    self._tell(path, changes[path].size)
        self._closes, self._counting, self._others, self._is_spoilt = {}, set(), set(), False
        self._had_reported = self._watcher.has_a_value

    def _tell(self, path: str, size: int) -> None:
        if path not in self._sent:
            with open(path, "rb") as file:
                write = os.fstat(file.fileno()).st_mtime_ns if self._closes[path] < 2 else 0
                self._send(messages.Rewrote(path, size, file.read(HEAD), write))
            self._sent.add(path)

    def _change_of(self, path: str) -> Change:
        size, before = os.path.getsize(path), self._sizes.get(path, 0)
        self._sizes[path] = size
        growth = size - before if size > before else size
        return Change(size, size * self._closes.get(path, 0) or growth)

    def _watch_within(self, top: str) -> list[str]:
        """Watch the nearest folders, and return the files that were seen in them."""
        folders, room = collections.deque([top]), _MOST_ENTRIES
        files: list[str] = []
        while folders and room > 0 and len(self._inotify.folders) < _MOST_FOLDERS:
            self._inotify.watch(folder := folders.popleft())
            with contextlib.suppress(OSError), os.scandir(folder) as entries:
                for entry in itertools.islice(entries, _MOST_ENTRIES // 10):
                    room -= 1
                    if self._matters(entry.path, 0):
                        is_folder = entry.is_dir(follow_symlinks=False)
                        (folders if is_folder else files).append(entry.path)
        return files


def _bytes_written() -> int | None:
    """By this process's descendants, living or dead. It is None if one ends in mid-count."""
    with contextlib.suppress(OSError, psutil.Error):
        # A process takes over the count of each child that it reaps, but its threads do not.
        own = re.findall(r"wchar: (\d+)", Path("/proc/thread-self/io").read_text())[0]
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return sum(process.io_counters().write_chars for process in processes) - int(own)
    return None
