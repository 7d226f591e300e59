"""What ``submit`` keeps in the current folder, and what a job's driver tells its runner there.

The format is in ``docs/stored-format.md``.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
from pathlib import Path
from typing import Any, Literal

FOLDER = ".optuna-mn"
SCRIPT = "job.sh"
VARIABLE = "OPTUNA_MN_JOB"

Note = Literal["runs", "searched", "progress", "rerun-step", "signalled", "lost", "cancel"]


class Job:
    """One task of a submitted array. Its folder is ``.optuna-mn/<submission>/<index>``."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.submission = folder.parent.name
        self.index = int(folder.name)
        self.is_past_search = False
        """Whether this process has called ``optimize``, of which only the first is shared."""

    def submissions(self) -> list[str]:
        """All that were made in the same folder."""
        return [each.parent.name for each in self.folder.parents[1].glob(f"*/{SCRIPT}")]

    def twins(self) -> list[str]:
        """The submissions of the same line, files and environment, which are of the same search."""
        fingerprint = self.submission.partition("-")[0]
        return [each for each in self.submissions() if each.startswith(f"{fingerprint}-")]

    def has_any_searched(self) -> bool:
        """Whether any run of any job of the submission has reached ``optimize``."""
        return any(self.folder.parent.glob("*/searched"))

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

    def cancel_queued(self, submissions: list[str], spared: str | None = None) -> None:
        """Ask the runner, since a driver in a container may lack Slurm's commands."""
        self.write("cancel", {"submissions": submissions, "spared": spared})


@functools.cache
def this_job() -> Job | None:
    folder = os.environ.get(VARIABLE)
    return Job(Path(folder)) if folder else None
