"""A journal's heartbeats, in files beside it.

The format is in ``docs/reference/stored-format.md``.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
import uuid
from pathlib import Path

from optuna.trial import FrozenTrial

from optuna_mn._attributes import HEARTBEAT_ATTR
from optuna_mn._storage import client_caches
from optuna_mn._storage.errands import Errands

_NAME = re.compile("[0-9a-f]{32}")
_TIME_TO_REMOVE = 0.5


class Heartbeat:
    """One counter stands for all the trials that one call of ``optimize`` runs in a process."""

    def __init__(self, journal: str) -> None:
        self.journal = journal
        self.name = uuid.uuid4().hex
        self._file = _folder(journal) / self.name
        self._count = 0
        self._beat_at = -float("inf")

    def beat(self) -> None:
        if not self._count:
            self._file.parent.mkdir(exist_ok=True)
        # The file is changed in place, since NFS hosts may go on seeing a replaced one.
        with open(os.open(self._file, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.write(b"%d" % (self._count + 1))
        self._count, self._beat_at = self._count + 1, time.monotonic()

    def beat_if_older(self, seconds: float) -> None:
        if time.monotonic() - self._beat_at >= seconds:
            self.beat()

    def remove(self) -> None:
        Errands(_TIME_TO_REMOVE).run(self._file.unlink)


def name_in(trial: FrozenTrial) -> str | None:
    """The name of a running trial's heartbeat, if it has one."""
    name = trial.system_attrs.get(HEARTBEAT_ATTR)
    return name if isinstance(name, str) else None


def read(journal: str, name: str) -> bytes | None:
    """The counter, or None if there is no such heartbeat."""
    if not _NAME.fullmatch(name):
        return None
    file = _folder(journal) / name
    try:
        return file.read_bytes()
    except FileNotFoundError:
        # If it is made later, the next reading must see it.
        client_caches.open_parents(file)
        return None


def time_of(journal: str, name: str) -> float | None:
    """When it last beat, by the file system's clock. No trial's lapse depends on this."""
    # The file is opened, since NFS may answer a `stat` from its cache.
    with contextlib.suppress(OSError):
        if _NAME.fullmatch(name):
            with open(_folder(journal) / name, "rb") as file:
                return os.fstat(file.fileno()).st_mtime
    return None


def _folder(journal: str) -> Path:
    return Path(f"{journal}.heartbeats")
