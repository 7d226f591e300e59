"""Linux's events for the files in some folders. They tell of the processes of this host only."""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct
from collections.abc import Iterator

MODIFIED, CLOSED, MOVED_AWAY, MOVED_HERE, CREATED = 0x2, 0x8, 0x40, 0x80, 0x100
OVERFLOWED, IS_FOLDER = 0x4000, 0x40000000
_HEADER = struct.Struct("iIII")


class Inotify:
    """If the user's limits allow no more watching, it sees nothing."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._descriptor = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self.folders: dict[int, str] = {}

    def watch(self, folder: str) -> None:
        mask = MODIFIED | CLOSED | MOVED_AWAY | MOVED_HERE | CREATED
        if (key := self._libc.inotify_add_watch(self._descriptor, os.fsencode(folder), mask)) >= 0:
            self.folders[key] = folder

    def events(self) -> Iterator[tuple[str, int]]:
        """The path and the mask of each event since the last call."""
        with contextlib.suppress(OSError):
            while data := os.read(self._descriptor, 1 << 16):
                end = 0
                while end < len(data):
                    key, mask, _, length = _HEADER.unpack_from(data, end)
                    start, end = end + _HEADER.size, end + _HEADER.size + length
                    name = os.fsdecode(data[start:end].rstrip(b"\0"))
                    yield os.path.join(self.folders.get(key, ""), name), mask
