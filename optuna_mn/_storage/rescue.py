"""Files that hold trials which the database could not take.

The format is in ``docs/reference/stored-format.md``.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import datetime
import fcntl
import functools
import json
import os
import tempfile
import threading
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import optuna
from optuna.distributions import distribution_to_json, json_to_distribution
from optuna.exceptions import StorageInternalError
from optuna.trial import FrozenTrial, TrialState

from optuna_mn._log import logger
from optuna_mn._storage.errands import Errands
from optuna_mn._storage.folders import study_folder

_QUARTER_HOUR = datetime.timedelta(minutes=15)
_MOST_NAMED = 8
# After this many seconds a folder's disk counts as stalled, and the next folder is tried too.
_TIME_TO_WRITE = 3.0


@dataclasses.dataclass
class _Saved:
    trial: FrozenTrial | None = None
    path: Path | None = None
    """The file that is known to hold `trial`."""
    tried: set[Path] = dataclasses.field(default_factory=set)
    """A disk that has stalled may yet write any of these."""
    is_lost: bool = False
    """It was stored, but the journal has lost it since."""


class SavedFile(NamedTuple):
    trial: FrozenTrial
    origin: str | None


class Rescue:
    """The saved trials of one study. Any thread may use it."""

    def __init__(self, study_name: str, folder: Path | None) -> None:
        self.origin: str | None = None
        """In a journal, what ties a file to this study even if its trial's lines are lost."""
        self._study_name = study_name
        self._folder = folder
        self._saved: dict[int, _Saved] = {}
        self._disks = collections.defaultdict[Path, Errands](lambda: Errands(_TIME_TO_WRITE))
        self._lock = threading.Lock()

    def save(self, trial: FrozenTrial, *, is_final: bool = True) -> str:
        """Write `trial` to the first folder that takes it, and say where it is.

        A result is replaced only by another that `is_final`.
        """
        with self._lock:
            saved = self._saved.setdefault(trial.number, _Saved())
            stays = _is_result(saved.trial) and not (is_final and _is_result(trial))
            path = saved.path if stays or saved.trial is trial else self._write(trial, saved)
        if path is None:
            text = _to_json(self._study_name, self.origin, trial)
            return f"Trial {trial.number} could not be saved to a file either. It was: {text}"
        return f"Trial {trial.number} is saved in {path} for the next run to add."

    def save_all(self, trials: Sequence[FrozenTrial]) -> str:
        notes = {trial.number: self.save(trial) for trial in trials}
        unnamed = [n for n in notes if self._saved.get(n, _Saved()).path][_MOST_NAMED:]
        for number in unnamed:
            del notes[number]
        return " ".join(notes.values()) + (f" So are {len(unnamed)} more." if unnamed else "")

    def save_lost(self, trials: Sequence[FrozenTrial]) -> str:
        """As `save_all`, for trials that were stored. A late `discard` leaves their files."""
        with self._lock:
            for trial in trials:
                self._saved.setdefault(trial.number, _Saved()).is_lost = True
        return self.save_all(trials)

    def discard(self, number: int, *, keep_result: bool = False) -> None:
        """The trial has reached the database after all. With `keep_result`, it did so as failed."""
        with self._lock:
            saved = self._saved.get(number)
            if saved and not (saved.is_lost or (keep_result and _is_result(saved.trial))):
                for path in self._saved.pop(number).tried:
                    self._disks[path.parent].run(functools.partial(remove, path))

    def files(self) -> list[Path]:
        """All saved trials where ours go, though in the temporary folder only this study's."""
        *ours, temporary = self._folders()
        readable_name = study_folder(self._study_name).rpartition("-")[0]
        found = {path for folder in ours for path in folder.glob("unstored-*.json")}
        return sorted(found.union(temporary.glob(f"unstored-{readable_name}-*.json")))

    def is_of(self, path: Path, row: FrozenTrial) -> bool:
        """Whether the file is named after this stored trial, by a writer in any time zone."""
        start = row.datetime_start
        return start is not None and any(
            path.name == self._name(row.number, start + quarters * _QUARTER_HOUR)
            for quarters in sorted(range(-26 * 4, 26 * 4 + 1), key=abs)
        )

    def _write(self, trial: FrozenTrial, saved: _Saved) -> Path | None:
        text = _to_json(self._study_name, self.origin, trial)
        for folder in self._folders():
            saved.tried.add(path := folder / self._name(trial.number, trial.datetime_start))
            if self._disks[folder].run(functools.partial(_write_whole, path, text)):
                saved.trial, saved.path = trial, path
                return path
        return None

    def _name(self, number: int, start: datetime.datetime | None) -> str:
        return f"unstored-{study_folder(self._study_name, str(start))}-trial-{number}.json"

    def _folders(self) -> list[Path]:
        folders = [self._folder] if self._folder else []
        # The working directory may have been deleted, and no temporary folder may be writable.
        with contextlib.suppress(OSError):
            folders.append(Path.cwd())
        try:
            return [*folders, Path(tempfile.gettempdir())]
        except OSError:
            return [*folders, Path("/tmp")]


def noting(error: Exception, note: str) -> Exception:
    """The error to raise in `error`'s place, once `note` says where its trial is saved."""
    if isinstance(error, StorageInternalError):
        return type(error)(f"{str(error).rstrip('. ')}. {note}")
    logger.error(note)
    return error


@contextlib.contextmanager
def opened(path: Path) -> Iterator[SavedFile | None]:
    """The file's trial, while other jobs wait. It is None if one of them has added it.

    Raises:
        ValueError: If the file is damaged.
    """
    with contextlib.ExitStack() as undo:
        try:
            # NFS locks only a file that is open for writing.
            file = undo.enter_context(open(path, "r+b" if os.access(path, os.W_OK) else "rb"))
            # Where the file system has no locks, the database still keeps a trial from doubling.
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
            saved = _from_json(file.read(), path.stat().st_mtime)
        except FileNotFoundError:
            saved = None
        yield saved


def remove(path: Path) -> None:
    # A file that stays is recognised next time.
    with contextlib.suppress(OSError):
        path.unlink()


def _is_result(trial: FrozenTrial | None) -> bool:
    return trial is not None and trial.state in (TrialState.COMPLETE, TrialState.PRUNED)


def _write_whole(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.stem}-{uuid.uuid4().hex}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with open(partial, "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        remove(partial)


def _to_json(study_name: str, origin: str | None, trial: FrozenTrial) -> str:
    saved: dict[str, object] = {
        "format": 1,
        "study_name": study_name,
        "number": trial.number,
        "state": (trial.state if trial.state.is_finished() else TrialState.FAIL).name,
        "values": trial.values,
        "params": trial.params,
        "distributions": {k: distribution_to_json(d) for k, d in trial.distributions.items()},
        "intermediate_values": list(trial.intermediate_values.items()),
        "user_attrs": trial.user_attrs,
        "system_attrs": trial.system_attrs,
    }
    if origin and trial.datetime_start:
        saved |= {"origin": origin, "start": trial.datetime_start.astimezone().isoformat()}
    return json.dumps(saved, default=repr)


def _from_json(text: bytes, written: float) -> SavedFile:
    try:
        saved = json.loads(text)
        if saved["format"] != 1:
            raise ValueError(f"its format is {saved['format']!r}, and this release reads format 1")
        state = TrialState[saved["state"]]
        if not state.is_finished():
            raise ValueError(f"its state is {state.name}")
        trial = optuna.create_trial(state=TrialState.FAIL)
        trial.number, trial.state = int(saved["number"]), state
        trial.values = saved["values"] and [float(value) for value in saved["values"]]
        trial.distributions = {
            name: json_to_distribution(each) for name, each in saved["distributions"].items()
        }
        trial.params = {
            name: each.to_external_repr(each.to_internal_repr(saved["params"][name]))
            for name, each in trial.distributions.items()
        }
        trial.intermediate_values = {int(k): float(v) for k, v in saved["intermediate_values"]}
        trial.user_attrs, trial.system_attrs = {**saved["user_attrs"]}, {**saved["system_attrs"]}
        trial.datetime_complete = datetime.datetime.fromtimestamp(written)
        if origin := saved.get("origin"):
            start = datetime.datetime.fromisoformat(saved["start"])
            trial.datetime_start = start.astimezone().replace(tzinfo=None)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{type(error).__name__}: {error}") from None
    return SavedFile(trial, origin)
