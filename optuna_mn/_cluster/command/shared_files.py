"""Keeping trials that run at the same time, in any job, off each other's files."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import time
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import BinaryIO

from optuna.trial import FrozenTrial, Trial, TrialState

from optuna_mn._attributes import REWROTE_ATTR
from optuna_mn._cluster.command.mistakes import CommandError
from optuna_mn._cluster.command.rewrites import HEAD
from optuna_mn._cluster.wire.messages import Rewrote
from optuna_mn._compat import optuna as internals
from optuna_mn._jobs import notes


def shared_metric_file(path: str) -> CommandError:
    return CommandError(
        f"Trials that run at the same time would all write {path}, and read each other's values. "
        "Have the program write it in {checkpoint_dir}, or run there with `cwd`, and name that "
        "place in `metric_file`."
    )


class MetricFileLock:
    """Held while a trial uses a metric file. It ends with its process, so a killed job has none."""

    def __init__(self, path: str) -> None:
        name = hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:16]
        self._path = Path(notes.FOLDER, f"metric-file-{name}.lock").absolute()
        self._file: BinaryIO | None = None
        try:
            self._path.parent.mkdir(exist_ok=True)
            self._file = file = self._path.open("ab")
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise shared_metric_file(path) from None
        except OSError:
            # The folder is read-only, or its file system has no locks.
            pass

    def release(self) -> None:
        if self._file and not self._file.closed:
            with contextlib.suppress(OSError), self._file:
                self._path.unlink()


class Rewrites:
    """The files that one trial has rewritten. They are stored with it, for other jobs to see.

    `running_here` holds the numbers of this job's running trials.
    """

    def __init__(self, trial: Trial, running_here: Collection[int]) -> None:
        self._trial = trial
        self._running_here = running_here
        self._began = time.time()
        self._own: dict[str, Rewrote] = {}
        self._stored: dict[str, list[float]] = {}

    def add(self, file: Rewrote) -> None:
        self._own[file.path] = file
        self._stored[file.path] = [time.time(), file.size, zlib.crc32(file.head), file.write]
        self._trial.storage.set_trial_system_attr(
            internals.trial_id(self._trial), REWROTE_ATTR, dict(self._stored)
        )

    def problem(self) -> str | None:
        """What is wrong, if a trial that overlaps this one has rewritten one of them too."""
        for other in self._trial.study.get_trials(deepcopy=False) if self._own else ():
            theirs = other.system_attrs.get(REWROTE_ATTR, {})
            for path in theirs.keys() & self._own.keys():
                when, *written = theirs[path]
                if self._overlaps(other, when) and _is_another(self._own[path], *written):
                    return (
                        f"and trial {other.number}, which ran at the same time, the command has "
                        f"overwritten {path}. Each trial may read the other's.\n"
                        "Have the program write it in {checkpoint_dir}, or with {trial} in its "
                        "name.\n"
                        f"To give each trial a working directory, start the command's relative "
                        f"paths with {os.getcwd()}/, and add  --cwd '{{checkpoint_dir}}'\n"
                        "If the file is never read back, add  --cwd ."
                    )
        return None

    def _overlaps(self, other: FrozenTrial, wrote_at: float) -> bool:
        """A killed job's trial is still stored as running, so that state alone proves nothing."""
        if other.number == self._trial.number:
            return False
        end = other.datetime_complete if other.state != TrialState.FAIL else None
        last_seen = max(wrote_at, end.timestamp() if end else 0)
        return other.number in self._running_here or last_seen > self._began


def _is_another(own: Rewrote, size: int, checksum: int, write: int) -> bool:
    """Whether this trial's file is not the other's, and neither just goes on from the other."""
    is_appended = own.size > size and zlib.crc32(own.head[:size]) == checksum
    if own.size < size:
        # Only a checksum of the longer one is stored, so its start is read again.
        with contextlib.suppress(OSError), open(own.path, "rb") as file:
            head = file.read(min(size, HEAD))
            is_appended = zlib.crc32(head) == checksum and head.startswith(own.head)
    return not (is_appended or 0 != own.write == write)
