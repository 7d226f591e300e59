"""The study that was last run from a folder, for commands that are given no storage."""

from __future__ import annotations

import contextlib
import json
import os
import uuid
from pathlib import Path
from typing import NamedTuple

from optuna_mn._jobs import notes
from optuna_mn._storage import urls

_FILE = Path(notes.FOLDER, "last-study.json")


class LastStudy(NamedTuple):
    study_name: str
    storage: str | None
    """It is None if it has a password, or is an object that no text can open."""


def remember(study_name: str, storage: str | None) -> None:
    """A folder that cannot be written is no reason to end a search."""
    job = notes.this_job()
    with contextlib.suppress(OSError):
        # A submitted job may run in another folder than the one from which it was submitted.
        for folder in {Path.cwd(), job.submitted_from if job else Path.cwd()}:
            last = LastStudy(study_name, storage and _relative(storage, folder))
            if recall(folder) != last:
                (folder / notes.FOLDER).mkdir(exist_ok=True)
                new = (folder / _FILE).with_name(uuid.uuid4().hex)
                new.write_text(json.dumps(last._asdict()))
                new.replace(folder / _FILE)


def recall(folder: Path = Path()) -> LastStudy | None:
    try:
        stored = json.loads((folder / _FILE).read_bytes())
        return LastStudy(stored["study_name"], stored["storage"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _relative(storage: str, folder: Path) -> str:
    """A file in the folder is still found if the folder is moved, or mounted elsewhere."""
    url = urls.parse(storage) if storage.startswith("sqlite:///") else None
    file, inside = (url.database or "" if url else storage), f"{os.path.realpath(folder)}/"
    if not file.startswith(inside):
        return storage
    name = file.removeprefix(inside)
    return url.set(database=name).render_as_string() if url else name
