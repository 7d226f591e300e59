"""Reading all the metric files that a path stands for."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import stat
from collections.abc import Callable, Iterator

from optuna_mn._metrics import (
    MOST_KEYS,
    Found,
    Reading,
    UnreadableError,
    Watch,
    event_reader,
    unclear,
)
from optuna_mn._metrics.csv_reader import CsvReader
from optuna_mn._metrics.event_reader import EventFile
from optuna_mn._metrics.followed_file import FollowedFile, Reader
from optuna_mn._metrics.json_reader import JsonReader
from optuna_mn._metrics.text_reader import TextReader

_READERS: dict[str, Callable[[Watch], Reader]] = {
    ".csv": CsvReader,
    ".tsv": CsvReader,
    ".json": JsonReader,
    ".jsonl": JsonReader,
    ".ndjson": JsonReader,
}


class MetricFiles:
    """In `watch.file` only ``*`` is special, and a folder stands for the events within it.

    Args:
        skips_old: Whether what the files hold now is from before the trial.
        redraws: Whether text is a terminal's, where a carriage return starts the line again.
    """

    def __init__(self, watch: Watch, *, skips_old: bool, redraws: bool = False) -> None:
        assert watch.file is not None
        self.pieces_read = 0
        self._pattern = "*".join(map(glob.escape, watch.file.split("*")))
        self._watch = watch
        self._redraws = redraws
        self._files: dict[str, EventFile | FollowedFile] = {}
        self._source: str | None = None
        """Where the first value was found."""
        for path, status in self._matches() if skips_old else ():
            with contextlib.suppress(OSError):
                self._files[path] = self._follow(path, status.st_size)

    def read(self, *, is_last: bool) -> Iterator[list[Found]]:
        """Read what is new, the oldest file first, and pause after each piece.

        `is_last` tells that the program has ended.
        """
        for path, status in self._matches():
            if path not in self._files:
                self._files[path] = self._follow(path, 0)
            try:
                for found in self._files[path].read(status, is_last=is_last):
                    self.pieces_read += 1
                    yield self._with_source(path, found)
            except FileNotFoundError:
                pass
            except (OSError, UnreadableError) as error:
                # A shared file system may fail for a moment.
                if is_last or isinstance(error, UnreadableError):
                    raise UnreadableError(f"{path} cannot be read: {error}") from None

    def rest(self) -> list[Found]:
        """What the unfinished last lines hold."""
        paths = (path for path, _ in self._matches() if path in self._files)
        return [
            each for path in paths for each in self._with_source(path, self._files[path].rest())
        ]

    def names(self) -> list[str]:
        names = (name for file in self._files.values() for name in file.names())
        return list(dict.fromkeys(names))[:MOST_KEYS]

    def _matches(self) -> list[tuple[str, os.stat_result]]:
        paths = glob.glob(self._pattern, recursive=True)
        for folder in list(filter(os.path.isdir, paths)):
            paths += glob.glob(f"{glob.escape(folder)}/**/*{event_reader.IN_NAME}*", recursive=True)
        found = {}
        for path in map(os.path.normpath, paths):
            with contextlib.suppress(OSError):
                if stat.S_ISREG((status := os.stat(path)).st_mode):
                    found[path] = status
        # Of two that were written in the same instant, the one with the lower number comes first.
        return sorted(found.items(), key=lambda each: (each[1].st_mtime_ns, len(each[0]), each[0]))

    def _follow(self, path: str, old_size: int) -> EventFile | FollowedFile:
        watch, name = self._watch, os.path.basename(path)
        if event_reader.IN_NAME in name:
            return EventFile(path, watch, old_size)
        make = _READERS.get(os.path.splitext(name)[1].lower())
        if make is None or not all(
            isinstance(each, str | None) for each in (*watch.metrics, watch.step)
        ):
            make = functools.partial(TextReader, redraws=self._redraws)
        return FollowedFile(path, functools.partial(make, watch), is_old=old_size > 0)

    def _with_source(self, path: str, found: list[Found]) -> list[Found]:
        if not any(isinstance(each, Reading) and each.metric == 0 for each in found):
            return found
        # TensorBoard itself takes the files of one folder for one run.
        source = os.path.dirname(path) if isinstance(self._files[path], EventFile) else path
        self._source = self._source or source
        if source == self._source:
            return found
        advice = (
            "All are used, in the order in which they are written. To choose, narrow --metric-file."
        )
        return [
            unclear("files", "the metric is in several files", [self._source, source], advice),
            *found,
        ]
