"""How an attempt ended. An attempt is one run of a trial on one worker group."""

from __future__ import annotations

import dataclasses

from optuna_mn._failure import Failure
from optuna_mn._outcome import Outcome


@dataclasses.dataclass(frozen=True)
class Finished:
    """The trial's own code decided: it returned, was pruned or raised."""

    outcome: Outcome
    differing_call: str | None = None


@dataclasses.dataclass(frozen=True)
class LeftToGrow:
    """The trial is not over. It goes on in a larger group."""


@dataclasses.dataclass(frozen=True)
class NotStarted:
    """A host could not start the command. The trial is not over, and waits for other workers."""


@dataclasses.dataclass(frozen=True)
class Died:
    """A rank's process ended in mid-trial, perhaps because of the trial's parameters."""

    failure: Failure
    host: str


@dataclasses.dataclass(frozen=True)
class HostLost:
    failure: Failure
    host: str


@dataclasses.dataclass(frozen=True)
class TimedOut:
    failure: Failure
    hosts: list[str]
    differing_call: str | None = None


@dataclasses.dataclass(frozen=True)
class CommandFailed:
    failure: Failure
    host: str | None
    """Where a rank exited with an error. It is None if the command only printed no metric."""


Loss = Died | HostLost | TimedOut | CommandFailed
"""The failures after which the search goes on, whatever `catch` says."""

AttemptResult = Finished | LeftToGrow | NotStarted | Loss


def suspect_hosts(loss: Loss) -> list[str]:
    match loss:
        case Died(host=host) | CommandFailed(host=str(host)):
            return [host]
        case TimedOut(hosts=hosts):
            return hosts
    return []
