"""The finished trials that a rank has been sent, and that most ranks never read."""

from __future__ import annotations

import contextlib
import os
import pickle
import tempfile
import weakref
from collections.abc import Iterator

from optuna.trial import FrozenTrial

_MOST_IN_MEMORY = 1 << 20


class UnreadTrials:
    """They stay pickled, and beyond a megabyte they go to a file that has no name.

    A rank may read the study alone, even after the others have exited, so it cannot ask for them.
    """

    def __init__(self) -> None:
        self._in_memory: list[bytes] = []
        self._bytes_in_memory = 0
        self._descriptor: int | None = None
        self._in_file: list[tuple[int, int]] = []
        """The size and the offset of each batch."""
        self._file_size = 0

    def add(self, batch: bytes) -> None:
        self._in_memory.append(batch)
        self._bytes_in_memory += len(batch)
        if self._bytes_in_memory > _MOST_IN_MEMORY:
            # A full disk must not end the search, so what it refuses stays in memory.
            with contextlib.suppress(OSError):
                self._move_to_file()

    def take(self) -> Iterator[FrozenTrial]:
        """A batch is dropped only once it has been yielded, so an interrupted read loses none."""
        while self._descriptor is not None and self._in_file:
            yield from pickle.loads(os.pread(self._descriptor, *self._in_file[-1]))
            self._in_file.pop()
        while self._in_memory:
            yield from pickle.loads(self._in_memory[-1])
            self._bytes_in_memory -= len(self._in_memory.pop())

    def _move_to_file(self) -> None:
        if self._descriptor is None:
            with tempfile.TemporaryFile() as file:
                self._descriptor = os.dup(file.fileno())
            weakref.finalize(self, os.close, self._descriptor)
        while self._in_memory:
            batch = self._in_memory[-1]
            if os.pwrite(self._descriptor, batch, self._file_size) < len(batch):
                return
            self._in_file.append((len(batch), self._file_size))
            self._file_size += len(batch)
            self._bytes_in_memory -= len(self._in_memory.pop())
