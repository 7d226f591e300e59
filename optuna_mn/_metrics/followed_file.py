"""Following one metric file, which may grow, be rewritten, or be left from before the trial."""

from __future__ import annotations

import copy
import dataclasses
import os
import re
from collections.abc import Callable, Iterator
from typing import Protocol

from optuna_mn._metrics import CHUNK, MOST_REPORTS, Found, Reading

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


@dataclasses.dataclass
class _Repeats:
    """A file that is rewritten may list its earlier values again, and those are not new."""

    known: list[str] = dataclasses.field(default_factory=list)
    place: int = 0

    def is_new(self, found: Found) -> bool:
        if not isinstance(found, Reading) or self.place >= MOST_REPORTS:
            return True
        key, place = repr((found.metric, found.value, found.step)), self.place
        self.place += 1
        if self.known[place : place + 1] == [key]:
            return False
        self.known[place:] = [key]
        return True


class FollowedFile:
    """Unless it is rewritten, each byte is read once.

    With `is_old`, what it holds now is from before the trial. That is read only for its header.
    """

    def __init__(self, path: str, make_reader: Callable[[], Reader], *, is_old: bool) -> None:
        self._path = path
        self._make_reader = make_reader
        self._reader = make_reader()
        self._read = self._old = _Start()
        self._repeats = _Repeats()
        self._time = self._seen = 0
        """When the file had last been changed, as of the last read and the last look."""
        if is_old:
            with open(path, "rb", buffering=0) as file:
                status = os.fstat(file.fileno())
                self._old = _Start.of(file.fileno(), status.st_size)
                self._time = self._seen = status.st_mtime_ns

    def read(self, status: os.stat_result, *, is_last: bool) -> Iterator[list[Found]]:
        """Read up to the size in `status`, and pause after each piece."""
        known = max(self._read.size, self._old.size)
        if (status.st_size, status.st_mtime_ns) == (known, self._seen) and not is_last:
            return
        with open(self._path, "rb", buffering=0) as opened:
            file, size = opened.fileno(), status.st_size
            # While the program runs, the time may change a moment before the size does.
            is_written_over = is_last and size == known and status.st_mtime_ns != self._time
            if is_written_over or self._is_rewritten(file):
                self._reader, self._repeats.place = self._make_reader(), 0
                self._read = self._old = _Start()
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
                found = list(filter(self._repeats.is_new, found))
                yield [] if is_old else found
        self._seen = status.st_mtime_ns

    def rest(self) -> list[Found]:
        """What its unfinished last line holds. Reading can go on afterwards."""
        if self._read.size <= self._old.size:
            return []
        repeats = _Repeats(self._repeats.known.copy(), self._repeats.place)
        return list(filter(repeats.is_new, copy.deepcopy(self._reader).finish()))

    def names(self) -> list[str]:
        return self._reader.names()

    def _is_rewritten(self, file: int) -> bool:
        old = self._old
        # An old 0.5 that has become 0.55 was not appended to.
        if old.size and _MORE_DIGITS.fullmatch(os.pread(file, _MARK, old.size - 1)):
            return True
        return not (self._read.is_in(file) and old.is_in(file))
