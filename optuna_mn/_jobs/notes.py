"""What ``submit`` keeps in the current folder, and what a job's driver tells its runner there.

The format is in ``docs/stored-format.md``.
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
VARIABLE = "OPTUNA_MN_JOB"
_STOPPED = "stopped"

Note = Literal["runs", "searched", "progress", "rerun-step", "signalled", "lost", "cancel"]


class Submissions:
    """All that were made in one folder."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def names(self) -> list[str]:
        return [each.parent.name for each in self.root.glob(f"*/{SCRIPT}")]

    def twins(self, names: Collection[str]) -> set[str]:
        """These, and those of the same line, files and environment, which are of their search."""
        fingerprints = {name.partition("-")[0] for name in names}
        return {*names, *(each for each in self.names() if each.partition("-")[0] in fingerprints)}

    def has_searched(self, name: str) -> bool:
        """Whether any run of any job of the submission has reached ``optimize``."""
        return any((self.root / name).glob("*/searched"))

    def mark_stopped(self, names: Collection[str]) -> None:
        for folder in self.root.glob("*/"):
            if folder.name in names:
                with contextlib.suppress(OSError):
                    (folder / _STOPPED).touch()


class Job:
    """One task of a submitted array. Its folder is ``.optuna-mn/<submission>/<index>``."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.submission = folder.parent.name
        self.submissions = Submissions(folder.parents[1])
        self.index = int(folder.name)
        self.is_past_search = False
        """Whether this process has called ``optimize``, of which only the first is shared."""

    @property
    def is_stopped(self) -> bool:
        """Whether ``optuna-mn stop`` has reached any job of the submission."""
        return os.path.exists(self.folder.with_name(_STOPPED))

    def twins(self) -> set[str]:
        return self.submissions.twins([self.submission])

    def stop(self, submissions: Collection[str]) -> None:
        """Keep the jobs of these submissions from searching, and from being queued again."""
        self.submissions.mark_stopped(submissions)
        self.cancel_queued(sorted(submissions))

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
