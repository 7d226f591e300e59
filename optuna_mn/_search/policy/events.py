"""What the failure policy is told. A trial is given by its number."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from optuna_mn._failure import Failure


@dataclasses.dataclass(frozen=True)
class NewSearch:
    """A call of ``optimize`` or ``rerun`` begins."""


@dataclasses.dataclass(frozen=True)
class Started:
    trial: int


@dataclasses.dataclass(frozen=True)
class Reported:
    trial: int
    hosts: Sequence[str]


@dataclasses.dataclass(frozen=True)
class ProgressElsewhere:
    """A trial of an earlier search or of another job has reported, completed or been pruned."""


@dataclasses.dataclass(frozen=True)
class Succeeded:
    """The trial is complete or pruned."""

    trial: int
    hosts: Sequence[str] = ()


@dataclasses.dataclass(frozen=True)
class Raised:
    """The trial has failed by an exception, or with a value that is not acceptable."""

    trial: int
    counts: bool
    """Whether it counts towards giving up."""
    hosts: Sequence[str] = ()


@dataclasses.dataclass(frozen=True)
class Crashed:
    """The trial has died, timed out or had its command fail."""

    trial: int
    counts: bool
    failure: Failure
    hosts: Sequence[str]
    """The hosts on which that happened."""
    began: float
    lacks_metric: bool = False
    """Its command ran to the end, and gave no value."""


@dataclasses.dataclass(frozen=True)
class LostWithHost:
    trial: int
    counts: bool
    failure: Failure
    host: str
    began: float


@dataclasses.dataclass(frozen=True)
class HostFailed:
    """One of these hosts, or more, does not answer or cannot start workers."""

    hosts: Sequence[str]
    cause: str
    began: float
    """When the work that has shown this was given to them."""


@dataclasses.dataclass(frozen=True)
class ShortOfSlots:
    """No trial is running, and the next one needs a host that is blamed."""


Ended = Succeeded | Raised | Crashed | LostWithHost
Event = NewSearch | Started | Reported | ProgressElsewhere | Ended | HostFailed | ShortOfSlots
