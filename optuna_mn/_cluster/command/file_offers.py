"""Finding the metric files that a trial has written, to offer them in place of a progress bar."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import os
import shlex
from collections.abc import Iterator

from optuna_mn._cluster.wire.messages import StartCommand
from optuna_mn._metrics import Reading, UnreadableError, Watch, event_reader
from optuna_mn._metrics.metric_files import READERS, MetricFiles, with_wildcards

_MOST_ENTRIES = 20_000
_MOST_PIECES = 16
_MOST_FILES = 3
# A file server's clock may be this far behind ours.
_CLOCK_SLACK = 2.0


def for_trial(start: StartCommand, began: float) -> list[str]:
    """A sentence for each file, which ends in the options that read it."""
    watch, folder, since, offers = start.watch, start.checkpoint_dir, began - _CLOCK_SLACK, []
    own = _holding_the_metric(watch, folder, since) if folder else []
    for path in own or _holding_the_metric(watch, start.cwd, since):
        typed = with_wildcards(os.path.relpath(path, folder if own else start.cwd))
        typed = os.path.normpath(os.path.join("{checkpoint_dir}", typed)) if own else typed
        options, first = f"--metric-file {shlex.quote(typed)}", ""
        if not (own or start.has_own_cwd):
            options = f"--cwd '{{checkpoint_dir}}' {options}"
            first = f"start the command's relative paths with {start.cwd}/, and "
        if os.path.isdir(path) and (watch.step or watch.only):
            first += "leave out --step and --only, and "
        offers.append(f"For the exact values in {path}, {first}add  {options}")
    return offers


def _holding_the_metric(watch: Watch, folder: str, since: float) -> list[str]:
    """Those in `folder` that have changed since that time. A folder stands for its events."""
    found = filter(lambda path: _has_metric(watch, path), _changed_in(folder, since))
    paths = (os.path.dirname(path) if _is_events(path) else path for path in found)
    return list(dict.fromkeys(itertools.islice(paths, _MOST_FILES)))


def _is_events(path: str) -> bool:
    return event_reader.IN_NAME in os.path.basename(path)


def _changed_in(folder: str, since: float) -> Iterator[str]:
    """A data set may lie beside them, so the folders that have changed come first."""
    folders, count = collections.deque([folder]), 0
    while folders and count < _MOST_ENTRIES:
        with contextlib.suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in itertools.islice(entries, _MOST_ENTRIES // 10):
                count += 1
                is_known = os.path.splitext(entry.name)[1].lower() in READERS or _is_events(
                    entry.name
                )
                if entry.is_dir(follow_symlinks=False) and not entry.name.startswith("."):
                    is_new = entry.stat().st_mtime >= since
                    (folders.appendleft if is_new else folders.append)(entry.path)
                elif is_known and entry.is_file() and entry.stat().st_mtime >= since:
                    yield entry.path


def _has_metric(watch: Watch, path: str) -> bool:
    plain = dataclasses.replace(watch, file=path, step=None, only=None, records=())
    files = MetricFiles(plain, skips_old=False)
    with contextlib.suppress(UnreadableError):
        pieces = itertools.islice(files.read_all(), _MOST_PIECES)
        return any(isinstance(each, Reading) for piece in pieces for each in piece)
    return False
