"""The notes that ``submit``, a job's runner and its driver leave for each other on disk.

The format is in ``docs/reference/stored-format.md``.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal

FOLDER = ".optuna-mn"
SCRIPT = "job.sh"
SWEEP = "sweep.yaml"
VARIABLE = "OPTUNA_MN_JOB"
_STOPPED = "stopped"

Note = Literal[
    "sent",
    "output",
    "failure",
    "runs",
    "time-is-up",
    "searched",
    "joined",
    "progress",
    "rerun-step",
    "confirms",
    "completed",
    "given-up",
    "signalled",
    "lost",
    "cancel",
]


class _Notes:
    """A folder in which each note is a file with one JSON value."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def write(self, note: Note, value: Any = True) -> None:
        """A note that cannot be written is no reason to end a trial."""
        new = self.folder / f".{note}"
        with contextlib.suppress(OSError):
            new.write_text(json.dumps(value))
            new.replace(self.folder / note)

    def read(self, note: Note) -> Any:
        try:
            return json.loads((self.folder / note).read_text())
        except (OSError, ValueError):
            return None

    def take(self, note: Note) -> Any:
        if (value := self.read(note)) is not None:
            with contextlib.suppress(OSError):
                (self.folder / note).unlink()
        return value


class Submission(_Notes):
    """One call of ``submit``. Its folder is ``.optuna-mn/<submission>``."""

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def sent(self) -> dict[str, Any]:
        """What ``submit`` knew. It is empty for a submission of release 0.3.0."""
        return self.read("sent") or {}

    @property
    def is_stopped(self) -> bool:
        return os.path.exists(self.folder / _STOPPED)

    def job(self, index: int) -> SubmittedJob:
        return SubmittedJob(self.folder / str(index))

    def from_all_jobs(self, note: Note) -> list[Any]:
        """The values of this note in those of its jobs that have it."""
        found = (_Notes(file.parent).read(note) for file in self.folder.glob(f"*/{note}"))
        return list(filter(None, found))


class SubmittedJob(_Notes):
    """One task of a submitted array. Its folder is ``.optuna-mn/<submission>/<index>``."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.submission = Submission(folder.parent)
        self.index = int(folder.name)
        self.submitted_from = folder.parents[2]
        self.is_past_search = False
        """Whether this process has called ``optimize``, of which only the first is shared."""

    def stop(self, names: Collection[str]) -> None:
        """Mark these submissions and the job's own as stopped, and cancel their queued jobs."""
        names = {self.submission.name, *names}
        mark_stopped(names, self.submitted_from)
        self.cancel_queued(names)

    def cancel_queued(self, names: Collection[str], spared: str | None = None) -> None:
        """Ask the runner, since a driver in a container may lack Slurm's commands."""
        self.write("cancel", {"submissions": sorted(names), "spared": spared})


def submissions_in(folder: Path = Path()) -> dict[str, Submission]:
    """All that were made from this folder, by their names."""
    scripts = (folder / FOLDER).glob(f"*/{SCRIPT}")
    return {script.parent.name: Submission(script.parent) for script in scripts}


def mark_stopped(names: Collection[str], folder: Path = Path()) -> None:
    """Keep the jobs of these submissions from searching, and from being queued again."""
    for each in (folder / FOLDER).glob("*/"):
        if each.name in names:
            with contextlib.suppress(OSError):
                (each / _STOPPED).touch()


@functools.cache
def this_job() -> SubmittedJob | None:
    folder = os.environ.get(VARIABLE)
    return SubmittedJob(Path(folder)) if folder else None
