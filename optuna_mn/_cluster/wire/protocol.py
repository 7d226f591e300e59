"""What the driver and the processes that run an objective say to each other."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from optuna_mn._cluster.host.logs import Logs
from optuna_mn._cluster.objective.script import Script
from optuna_mn._failure import Failure
from optuna_mn._options import Limits
from optuna_mn._outcome import Outcome
from optuna_mn._ranks.context import StudyContext
from optuna_mn._ranks.snapshot import Identity

MakeStudy = Callable[[str, StudyContext, Callable[[], None]], object]
"""Makes `trial.study` from its name, its context, and what its `stop` does."""


@dataclasses.dataclass(frozen=True)
class Load:
    """The driver's first message to every rank."""

    framework: str
    backend: str | None
    identity: Identity
    make_study: MakeStudy
    limits: Limits
    logs: Logs
    script: Script
    trials_per_gpu: int = 1
    trials_may_grow: bool = False


@dataclasses.dataclass(frozen=True)
class Ready:
    """From the first rank: all ranks have loaded the objective."""


@dataclasses.dataclass(frozen=True)
class CannotLoad:
    traceback: str
    is_of_setup: bool


# The driver then sends the first rank an `Announcement` for each trial, and last a `Dismissal`.
# In a big study, some of the snapshot's `Changes` go ahead of the announcement.


@dataclasses.dataclass(frozen=True)
class Dismissal:
    pass


@dataclasses.dataclass(frozen=True)
class Request:
    """A pickled `TrialCall` or `StorageCall`, which the driver may be unable to read."""

    pickled: bytes
    seconds_run: float
    """How long the trial has run since the driver's last message let it go on."""


@dataclasses.dataclass(frozen=True)
class StorageCall:
    method: str
    args: tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Reply:
    pickled: bytes = b""
    failure: Failure | None = None


@dataclasses.dataclass(frozen=True)
class TimeOut:
    """From the driver, which keeps the clocks, to every rank."""

    trial: int
    limit: str


@dataclasses.dataclass(frozen=True)
class StopSearch:
    pass


@dataclasses.dataclass(frozen=True)
class Imported:
    """The checksums of the user's modules that this rank has imported so far."""

    modules: dict[str, str]


@dataclasses.dataclass(frozen=True)
class Pulse:
    """This rank's watchdog is still running."""


@dataclasses.dataclass(frozen=True)
class Trouble:
    """The trial's likely outcome, in case the workers are killed before they can agree on it."""

    trial: int
    outcome: Outcome


@dataclasses.dataclass(frozen=True)
class PeerFailed:
    """From the driver to every rank, once one has raised an error: keep sending `Unblocked`."""

    trial: int


@dataclasses.dataclass(frozen=True)
class Unblocked:
    """This rank is not blocked in a native call, or it is already leaving the objective."""

    is_leaving: bool
    all_are_leaving: bool


@dataclasses.dataclass(frozen=True)
class TrialEnded:
    outcome: Outcome
    stop_requested: bool = False
    differing_call: str | None = None
    is_spent: bool = False
    """The trial has left processes or a library's state behind, which end only with the workers."""
    have_talked: bool = True
    """The ranks have talked to each other, or may have."""


@dataclasses.dataclass(frozen=True)
class GaveUp:
    """The ranks cannot be brought back in step, and wait to be killed."""

    cause: Outcome
    report: str
