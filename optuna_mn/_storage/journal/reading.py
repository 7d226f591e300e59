"""Reading a journal's new lines, and telling a damaged line from a moment's bad view of it."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from optuna.exceptions import StorageInternalError

from optuna_mn._log import logger
from optuna_mn._storage import client_caches

Log = dict[str, Any]

DAMAGE_PATIENCE = 60.0
"""Seconds for which a damaged line is read again. NFS caches for up to this long."""
_PAUSE = 0.25
_PAUSES_BEFORE_WARNING = 8


class JournalFault(OSError):
    """The journal cannot be used as it is, and waiting has not helped."""


class _Damaged(Exception):
    """The next line is no JSON, and is not the last."""


class Cursor:
    """How far a journal has been read. One thread uses it at a time."""

    def __init__(self, path: str, while_waiting: Callable[[], None]) -> None:
        self.first_line = b""
        """It holds a random id, which tells this journal from a new one of its name."""
        self._path = path
        self._while_waiting = while_waiting
        self._lines = self._offset = 0
        self._given_up_at: int | None = None
        """The line that has stayed damaged, which is not waited for a second time."""

    def read(self, first: int) -> Iterator[Log]:
        """The whole lines from that one on, counted from 0."""
        if first < self._lines:
            self._lines = self._offset = 0
        pauses = itertools.count()
        while True:
            try:
                with self.opened() as file:
                    yield from self._read_on(file, first)
                return
            except _Damaged:
                self._wait_for_line(next(pauses))

    def opened(self) -> BinaryIO:
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as undo:
            file: BinaryIO = undo.enter_context(open(self._path, "rb"))
            if file.read(len(self.first_line)) == self.first_line:
                undo.pop_all()
                return file
        raise StorageInternalError(f"The journal {self._path} was deleted while it was in use.")

    def _read_on(self, file: BinaryIO, first: int) -> Iterator[Log]:
        # A cut line that has been read must not be joined to what replaces it meanwhile.
        end = file.seek(0, os.SEEK_END)
        file.seek(self._offset)
        while (left := end - self._offset) > 0:
            line = file.readline(left)
            if (log := parse(line)) is None:
                # The last line may still be being written, or may have been cut.
                if len(line) == left or not line.endswith(b"\n"):
                    return
                raise _Damaged
            self.first_line = self.first_line or line
            self._lines, self._offset = self._lines + 1, self._offset + len(line)
            if self._lines > first:
                yield log

    def _wait_for_line(self, pauses: int) -> None:
        line = f"Line {self._lines + 1} of the journal {self._path}"
        # Pauses are counted, since a clock would also count the time that a read is blocked.
        if pauses * _PAUSE >= DAMAGE_PATIENCE or self._given_up_at == self._lines:
            self._given_up_at = self._lines
            raise JournalFault(
                f"{line} is damaged. Keep a copy of the file. With every job stopped, remove "
                "that line and all that follow it."
            ) from None
        if pauses == _PAUSES_BEFORE_WARNING:
            logger.warning(f"{line} looks damaged. It is read again for {DAMAGE_PATIENCE:g} s.")
        self._pause()

    def _pause(self) -> None:
        time.sleep(_PAUSE)
        self._while_waiting()
        client_caches.drop_pages(self._path)


def parse(line: bytes) -> Log | None:
    """It is None unless the line is whole."""
    try:
        log = json.loads(line)
    except ValueError:
        return None
    return log if isinstance(log, dict) and line.endswith(b"\n") else None
