"""Noticing that workers have imported different versions of one of the user's modules."""

from __future__ import annotations

import collections
import contextlib
import zlib
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from optuna_mn._log import logger
from optuna_mn._stack import is_library

Version = tuple[str, int]
"""A file, and the checksum of its text."""


def watch_imports() -> collections.deque[Version]:
    """In a worker: a queue to which each of the user's modules is added as it is imported."""
    imported: collections.deque[Version] = collections.deque()
    get_code = SourceFileLoader.get_code

    def get_and_note_code(loader: SourceFileLoader, name: str) -> Any:
        if not is_library(loader.path):
            with contextlib.suppress(OSError):
                imported.append((loader.path, zlib.crc32(Path(loader.path).read_bytes())))
        return get_code(loader, name)

    SourceFileLoader.get_code = get_and_note_code  # type: ignore[assignment, method-assign]
    return imported


class Versions:
    """In the driver: the version in which each module was first imported."""

    def __init__(self) -> None:
        self._first: dict[str, int] = {}
        self._edited: set[str] = set()

    def check(self, trial: int, file: str, checksum: int) -> None:
        if self._first.setdefault(file, checksum) != checksum and file not in self._edited:
            self._edited.add(file)
            logger.warning(
                f"{file} has changed since the search began, and trial {trial} is the first to "
                "run the new code. Workers that started earlier keep the old code. To keep trials "
                "comparable, run a search from a copy of the project."
            )
