"""Following one metric file, which may grow, be rewritten, or be left from before the trial."""

from __future__ import annotations

import copy
import dataclasses
import os
import re
from collections.abc import Callable, Iterator
from typing import Protocol

from optuna_mn._metrics import CHUNK, Found
from optuna_mn._metrics.old_rows import CopiedRows, Repeats

_MARK = 4096
_MORE_DIGITS = re.compile(rb"\d[\d.eE+-]+\s*")


class Reader(Protocol):
    def feed(self, data: bytes) -> list[Found]:
        """Take the next piece, of any size."""

    def finish(self) -> list[Found]:
        """Read what is left when the file has ended."""

    def names(self) -> list[str]:
        """The names that had a number."""


@dataclasses.dataclass(frozen=True)
class _Start:
    """The first `size` bytes of a file. Their two ends tell whether it still starts with them."""

    size: int = 0
    head: bytes = b""
    tail: bytes = b""

    @classmethod
    def of(cls, file: int, size: int) -> _Start:
        length = min(size, _MARK)
        return cls(size, os.pread(file, length, 0), os.pread(file, length, size - length))

    def plus(self, data: bytes) -> _Start:
        head = self.head + data[: _MARK - len(self.head)]
        return _Start(self.size + len(data), head, (self.tail + data)[-_MARK:])

    def is_in(self, file: int) -> bool:
        return _Start.of(file, self.size) == self


class FollowedFile:
    """Unless it is rewritten, each byte is read once.

    With `is_old`, what it holds now is from before the trial. That is read only for its header.
    With `remembers` it is also kept, to know its rows if the program copies them.
    """

    def __init__(
        self, path: str, make_reader: Callable[[], Reader], *, is_old: bool, remembers: bool
    ) -> None:
        self._path = path
        self._make_reader = make_reader
        self._reader = make_reader()
        self._read = self._old = _Start()
        self._repeats = Repeats()
        self._old_data = b""
        self._copied: CopiedRows | None = None
        self._time = self._seen = 0
        """When the file had last been changed, as of the last read and the last look."""
        if is_old:
            with open(path, "rb", buffering=0) as file:
                status = os.fstat(file.fileno())
                self._old = _Start.of(file.fileno(), status.st_size)
                self._time = self._seen = status.st_mtime_ns
                self._old_data = file.readall() if remembers else b""

    def read(self, status: os.stat_result, *, is_last: bool) -> Iterator[list[Found]]:
        """Read what the file holds by now, and pause after each piece."""
        known = max(self._read.size, self._old.size)
        if (status.st_size, status.st_mtime_ns) == (known, self._seen) and not is_last:
            return
        with open(self._path, "rb", buffering=0) as opened:
            # On NFS, only opening a file renews what is known of it.
            file, status = opened.fileno(), os.fstat(opened.fileno())
            size = status.st_size
            # While the program runs, the time may change a moment before the size does.
            is_written_over = is_last and size == known and status.st_mtime_ns != self._time
            if is_written_over or self._is_rewritten(file):
                self._start_again()
            while self._read.size < size and self._old.size < size:
                is_old = self._read.size < self._old.size
                length = min(CHUNK, (self._old.size if is_old else size) - self._read.size)
                data = os.pread(file, length, self._read.size)
                if not data or self._is_rewritten(file):
                    return
                self._read, self._time = self._read.plus(data), status.st_mtime_ns
                found = self._reader.feed(data)
                if self._read.size == self._old.size:
                    found += self._reader.finish()
                if self._copied:
                    found = self._copied.sift(found, is_whole=self._read.size == size)
                yield [] if is_old else list(filter(self._repeats.is_new, found))
        self._seen = status.st_mtime_ns

    def rest(self) -> list[Found]:
        """What its unfinished last line holds. Reading can go on afterwards."""
        if self._read.size <= self._old.size:
            return []
        found = copy.deepcopy(self._reader).finish()
        if self._copied:
            found = copy.deepcopy(self._copied).sift(found, is_whole=True, is_last=True)
        repeats = Repeats(self._repeats.known.copy(), self._repeats.place)
        return list(filter(repeats.is_new, found))

    def names(self) -> list[str]:
        return self._reader.names()

    def _start_again(self) -> None:
        if self._copied:
            self._copied.restart()
        elif self._old_data:
            reader = self._make_reader()
            self._copied = CopiedRows(reader.feed(self._old_data) + reader.finish())
        self._reader, self._repeats.place, self._old_data = self._make_reader(), 0, b""
        self._read = self._old = _Start()

    def _is_rewritten(self, file: int) -> bool:
        old = self._old
        # An old 0.5 that has become 0.55 was not appended to.
        if old.size and _MORE_DIGITS.fullmatch(os.pread(file, _MARK, old.size - 1)):
            return True
        return not (self._read.is_in(file) and old.is_in(file))
