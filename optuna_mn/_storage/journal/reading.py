"""Reading a journal's new lines, and telling damage or a loss from a moment's bad view."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

from optuna.exceptions import StorageInternalError

from optuna_mn._log import logger
from optuna_mn._storage import client_caches

Log = dict[str, Any]

DAMAGE_PATIENCE = 60.0
"""Seconds for which a damaged line is read again. NFS caches for up to this long."""
CHANGE_PATIENCE = 3.0
"""The same for lines that have changed. Only a cache of a second or so shows such a mixture."""
_REMEMBERED_BYTES = 1 << 16
_PAUSE = 0.25
_PAUSES_BEFORE_WARNING = 8


class JournalFault(OSError):
    """The journal cannot be used as it is, and waiting has not helped."""


class Overwritten(Exception):
    """Lines that this process has read or written are no longer in the file."""


class _Damaged(Exception):
    """The next line is no JSON, and is not the last."""


class _Changed(Exception):
    def __init__(self, patience: float) -> None:
        self.patience = patience


class Cursor:
    """How far a journal has been read. One thread uses it at a time.

    A trial's id is its place in the file, so a new line means something only after the same old
    ones. The latest of those are therefore compared with the file before any new one is read.
    """

    def __init__(self, path: str, while_waiting: Callable[[], None]) -> None:
        self.first_line = b""
        """It holds a random id, which tells this journal from a new one of its name."""
        self._path = path
        self._while_waiting = while_waiting
        self._lines = self._offset = 0
        self._latest = bytearray()
        """The last bytes before the offset."""
        self._written = (0, b"")
        """This process's last append, and its offset."""
        self._given_up_at: int | None = None
        """The line that has stayed damaged, which is not waited for a second time."""

    def read(self, first: int) -> Iterator[Log]:
        """The whole lines from that one on, counted from 0."""
        if first < self._lines:
            self._lines, self._offset, self._latest = 0, 0, bytearray()
        return self._patiently(lambda file: self._read_on(file, first))

    def verify(self) -> None:
        """Raise unless the file still has the lines that were last read or written."""

        def compare(file: BinaryIO) -> tuple[()]:
            self._compare(file)
            return ()

        next(self._patiently(compare), None)

    def note_append(self, offset: int, lines: bytes) -> None:
        self._written = offset, lines

    def _patiently(self, read: Callable[[BinaryIO], Iterable[Log]]) -> Iterator[Log]:
        # Pauses are counted, since a clock would also count the time that a read is blocked.
        pauses = itertools.count()
        while True:
            try:
                with self._opened() as file:
                    yield from read(file)
                return
            except _Damaged:
                self._check_patience(next(pauses))
            except _Changed as change:
                if next(pauses) * _PAUSE >= change.patience:
                    raise Overwritten from None
            time.sleep(_PAUSE)
            self._while_waiting()
            client_caches.drop_pages(self._path)

    def _opened(self) -> BinaryIO:
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as undo:
            file: BinaryIO = undo.enter_context(open(self._path, "rb"))
            if file.read(len(self.first_line)) == self.first_line:
                undo.pop_all()
                return file
        raise StorageInternalError(f"The journal {self._path} was deleted while it was in use.")

    def _read_on(self, file: BinaryIO, first: int) -> Iterator[Log]:
        # A cut line that has been read must not be joined to what replaces it meanwhile.
        end = file.seek(0, os.SEEK_END)
        if end != self._offset or end < self._written[0] + len(self._written[1]):
            self._compare(file)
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
            self._latest += line
            if len(self._latest) > 2 * _REMEMBERED_BYTES:
                del self._latest[:-_REMEMBERED_BYTES]
            if self._lines > first:
                yield log

    def _compare(self, file: BinaryIO) -> None:
        del self._latest[:-_REMEMBERED_BYTES]
        for offset, known in ((self._offset - len(self._latest), self._latest), self._written):
            file.seek(offset)
            if (found := file.read(len(known))) != known:
                has_gaps = len(found) < len(known) or b"\0" in found
                raise _Changed(DAMAGE_PATIENCE if has_gaps else CHANGE_PATIENCE)

    def _check_patience(self, pauses: int) -> None:
        line = f"Line {self._lines + 1} of the journal {self._path}"
        if pauses * _PAUSE >= DAMAGE_PATIENCE or self._given_up_at == self._lines:
            self._given_up_at = self._lines
            raise JournalFault(
                f"{line} is damaged. Keep a copy of the file. With every job stopped, remove "
                "that line and all that follow it."
            ) from None
        if pauses == _PAUSES_BEFORE_WARNING:
            logger.warning(f"{line} looks damaged. It is read again for {DAMAGE_PATIENCE:g} s.")


def parse(line: bytes) -> Log | None:
    """It is None unless the line is whole."""
    try:
        log = json.loads(line)
    except ValueError:
        return None
    return log if isinstance(log, dict) and line.endswith(b"\n") else None
