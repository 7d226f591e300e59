"""Reading all the metric files that a path stands for."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import re
import shlex
import stat
from collections.abc import Callable, Iterator

from optuna_mn._metrics import (
    MOST_KEYS,
    Found,
    Reading,
    UnreadableError,
    Watch,
    event_reader,
)
from optuna_mn._metrics.csv_reader import CsvReader
from optuna_mn._metrics.event_reader import EventFile
from optuna_mn._metrics.followed_file import FollowedFile, Reader
from optuna_mn._metrics.json_reader import JsonReader
from optuna_mn._metrics.text_reader import TextReader

MOST_REMEMBERED = 32 << 20
"""How much of the files from before a trial is kept, to know their rows if they are copied."""
# A number in a file's name counts epochs or runs, unless it names one that runs beside others.
_COUNT = re.compile(r"(?i)((?:rank|fold|seed|worker|gpu|node)[-_=]?\d+)|\d+")
READERS: dict[str, Callable[[Watch], Reader]] = {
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
        self._folder = _fixed_part(watch.file)
        room = MOST_REMEMBERED
        for path, status in reversed(self._matches()) if skips_old else ():
            with contextlib.suppress(OSError):
                self._files[path] = self._follow(path, status.st_size, status.st_size <= room)
                room -= status.st_size * (status.st_size <= room)

    def read(self, *, is_last: bool) -> Iterator[list[Found]]:
        """Read what is new, the oldest file first, and pause after each piece.

        `is_last` tells that the program has ended.
        """
        for path, status in self._matches():
            if path not in self._files:
                self._files[path] = self._follow(path, 0, False)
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

    def read_all(self) -> Iterator[list[Found]]:
        """For files that nothing writes to any more."""
        yield from self.read(is_last=True)
        yield self.rest()

    def names(self) -> list[str]:
        names = (name for file in self._files.values() for name in file.names())
        return list(dict.fromkeys(names))[:MOST_KEYS]

    def _matches(self) -> list[tuple[str, os.stat_result]]:
        # NFS remembers that a file was missing, until its folder is opened.
        with contextlib.suppress(OSError):
            os.scandir(os.path.dirname(self._folder)).close()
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

    def _follow(self, path: str, old_size: int, remembers: bool) -> EventFile | FollowedFile:
        watch, name = self._watch, os.path.basename(path)
        if event_reader.IN_NAME in name:
            return EventFile(path, watch, old_size)
        make = READERS.get(os.path.splitext(name)[1].lower())
        if make is None or not all(
            isinstance(each, str | None) for each in (*watch.metrics, watch.step)
        ):
            make = functools.partial(TextReader, redraws=self._redraws)
        reader = functools.partial(make, watch)
        return FollowedFile(path, reader, is_old=old_size > 0, remembers=remembers)

    def _with_source(self, path: str, found: list[Found]) -> list[Found]:
        """Files whose names differ in more than a count are as lines of different kinds."""
        # TensorBoard itself takes the files of one folder for one run.
        source = os.path.dirname(path) if isinstance(self._files[path], EventFile) else path
        if source == self._folder or not found:
            return found
        name = with_wildcards(os.path.relpath(source, self._folder))
        typed = os.path.join(_fixed_part(self._watch.typed_file or str(self._watch.file)), name)
        selector = f"add  --metric-file {shlex.quote(typed)}"
        return [
            each._replace(
                kind=f"{name}: {each.kind}",
                line=each.line if each.span else f"{each.line} (in {source})",
                selectors=(selector, *each.selectors),
            )
            if isinstance(each, Reading)
            else each
            for each in found
        ]


def with_wildcards(path: str) -> str:
    return _COUNT.sub(lambda match: match[1] or "*", path)


def _fixed_part(path: str) -> str:
    """The folder that comes before any wildcard, or else the whole path."""
    return os.path.dirname(path.partition("*")[0]) if "*" in path else path
