"""Mending a journal file whose last line was cut, by a kill or a full disk."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable
from typing import Any, BinaryIO

from optuna.storages import BaseStorage

from optuna_mn._compat import optuna as internals
from optuna_mn._log import logger
from optuna_mn._storage import client_caches
from optuna_mn._storage.journal.reading import parse


def mend_before_each_append(storage: BaseStorage) -> None:
    """A line that is appended to a cut one would make the whole file unreadable."""
    if found := internals.journal_file(storage):
        path, lock = found
        if not isinstance(lock, _MendingLock):
            internals.set_journal_lock(storage, _MendingLock(path, lock))


class _MendingLock:
    """Optuna appends under this lock, so no other writer is in mid-line while it is held."""

    def __init__(self, path: str, lock: Any) -> None:
        self._path = path
        self._lock = lock

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled study should load without optuna-mn.
        return copy.copy, (self._lock,)

    def acquire(self) -> bool:
        acquired: bool = self._lock.acquire()
        try:
            client_caches.renew_file(self._path)
            mend(self._path)
        except BaseException:
            self._lock.release()
            raise
        return acquired

    def release(self) -> None:
        self._lock.release()


def mend(path: str, check_lock: Callable[[], None] = lambda: None) -> None:
    """Move a cut last line to a file of its own, and overwrite it with spaces.

    The next line then starts with those spaces, which JSON allows. Truncating the file would not be
    safe: a process that was paused just before that would later cut off what others have added.
    """
    with open(path, "r+b") as journal:
        if not _cut_line(journal):
            return
    # It may look cut only in this host's cache.
    client_caches.drop_pages(path)
    with open(path, "r+b") as journal:
        if not (line := _cut_line(journal)):
            return
        journal.seek(-len(line), os.SEEK_CUR)
        with open(f"{path}.cut", "ab") as kept:
            kept.write(line.lstrip(b" ").removesuffix(b"\n") + b"\n")
            kept.flush()
            os.fsync(kept.fileno())
        check_lock()
        journal.write(b" " * len(line))
    logger.warning(
        f"The last line of the journal {path} was cut, by a kill or a full disk. "
        f"Its {len(line)} bytes are moved to {path}.cut."
    )


def _cut_line(file: BinaryIO) -> bytes | None:
    line = _last_line(file)
    return line if line.strip(b" ") and parse(line) is None else None


def _last_line(file: BinaryIO) -> bytes:
    size, length = file.seek(0, os.SEEK_END), 4096
    while True:
        start = file.seek(max(0, size - length))
        tail = file.read()
        newline = tail.rfind(b"\n", 0, len(tail) - 1)
        if newline >= 0 or start == 0:
            return tail[newline + 1 :]
        length *= 8
