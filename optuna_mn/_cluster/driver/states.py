"""The states of a worker group, and the events with which it tells the driver of a change.

    Connecting -> Loading -> Idle <-> Busy          any of these -> Leaving -> Killing -> Gone

Each state but `Idle` carries the group's task, which is what it still has to settle. A group that
is on its way out keeps that task, since a death is only understood once every process is gone.
"""

from __future__ import annotations

import dataclasses
import enum
from typing import Protocol

from optuna_mn._cluster.driver.results import AttemptResult
from optuna_mn._cluster.driver.slots import Slots
from optuna_mn._failure import Failure


@dataclasses.dataclass(eq=False)
class SlotRequest:
    """A trial that has been started, and waits for a group of its size."""

    trial: int
    size: int
    old_size: int | None = None
    """A grown trial goes on at this size, if its larger group cannot be started."""
    overtaken_by: int = 0
    """How many slots have gone to later trials while this one waited."""


class Attempt(Protocol):
    """What a group and the driver need from the trial that is running. See `attempt.py`."""

    number: int
    ranks_exit_alone: bool
    """Whether a rank may exit while the others go on."""

    def on_arrival(self, rank: int, message: object) -> None:
        """From any thread: look for the result in a message that `on_message` gets later."""

    def on_message(self, rank: int, message: object) -> None: ...

    def tick(self, now: float) -> None:
        """All messages that had arrived by `now` have been handed over."""

    def interrupt(self, failure: Failure, signum: int) -> None:
        """The driver has been signalled."""

    def seconds_run(self) -> float:
        """The time that counts towards `trial_timeout`."""

    def result_once_gone(self) -> AttemptResult:
        """How the trial ended, if it had no end before its processes were gone."""


# The tasks.


@dataclasses.dataclass(frozen=True)
class Starting:
    """The group has never been ready."""

    since: float
    request: SlotRequest | None = None
    """The trial for which it was launched. With None, a new trial starts once it is ready."""


@dataclasses.dataclass(frozen=True)
class Growing:
    """The group's trial has left. It is launched again on `slots` once this group is gone."""

    request: SlotRequest
    slots: Slots


@dataclasses.dataclass(frozen=True)
class Running:
    attempt: Attempt
    since: float
    growth: Growing | None = None
    """The slots that are set aside for the trial, once it has been told to grow."""


Task = Starting | Running | Growing | None


# The states.


@dataclasses.dataclass(frozen=True)
class Connecting:
    """The launcher is starting a supervisor for each rank."""

    task: Starting


@dataclasses.dataclass(frozen=True)
class Loading:
    """The ranks join each other and load the objective, or a command's logs are checked."""

    task: Starting
    since: float


@dataclasses.dataclass(frozen=True)
class Idle:
    since: float
    task: None = None


@dataclasses.dataclass(frozen=True)
class Busy:
    task: Running


@dataclasses.dataclass(frozen=True)
class Leaving:
    """The group takes no more trials. What has not exited by `kill_at` is killed."""

    task: Task
    kill_at: float
    dump_stacks: bool = False
    awaits_all_exits: bool = False
    """Otherwise the first rank to exit has the others killed."""


class KillStage(enum.Enum):
    SUPERVISORS_ASKED = enum.auto()
    LAUNCHER_TERMINATED = enum.auto()
    LAUNCHER_KILLED = enum.auto()


@dataclasses.dataclass(frozen=True)
class Killing:
    task: Task
    since: float
    stage: KillStage = KillStage.SUPERVISORS_ASKED


@dataclasses.dataclass(frozen=True)
class Gone:
    task: Task
    has_survivors: bool = False
    """Some process has outlasted SIGKILL."""


State = Connecting | Loading | Idle | Busy | Leaving | Killing | Gone


# The events.


@dataclasses.dataclass(frozen=True)
class BecameReady:
    pass


@dataclasses.dataclass(frozen=True)
class Reported:
    """The trial has reported a value."""


@dataclasses.dataclass(frozen=True)
class WasSignalled:
    """Its processes have had Ctrl-C or SIGTERM from outside."""


@dataclasses.dataclass(frozen=True)
class AskedToStop:
    """The objective has called ``study.stop()``."""


@dataclasses.dataclass(frozen=True)
class AttemptEnded:
    """The trial has ended while its processes are still there."""

    result: AttemptResult
    keeps_group: bool


@dataclasses.dataclass(frozen=True)
class Vanished:
    """The state is now `Gone`."""


Event = BecameReady | Reported | AskedToStop | WasSignalled | AttemptEnded | Vanished
