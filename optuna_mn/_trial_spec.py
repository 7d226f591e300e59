"""What starts a trial on its ranks, and the calls that they then send to the search."""

from __future__ import annotations

import dataclasses
import datetime
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from optuna_mn._failure import Failure
from optuna_mn._outcome import Failed, Outcome

Facts = dict[str, dict[str, Any]]
"""Some of a trial's `params`, `distributions`, `user_attrs`, `system_attrs` and `constraints`."""
CLOCK = "clock"
"""One more field of the facts, from which the ranks learn the trial's `earlier_seconds`."""


@dataclasses.dataclass(frozen=True)
class TrialSpec:
    number: int
    trial_id: int
    datetime_start: datetime.datetime | None
    checkpoint_dir: Path | None
    facts: Facts

    def earlier_seconds(self) -> float:
        """What earlier attempts have used of `trial_timeout`, as far as is known yet."""
        return float(self.facts.get(CLOCK, {}).get("earlier_seconds", 0.0))


@dataclasses.dataclass(frozen=True)
class TrialCall:
    """A call of a method of Optuna's trial, such as ``suggest_float``."""

    method: str
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)


class Answer(NamedTuple):
    result: Any
    facts: Facts
    """What the call added to the trial."""


Answerer = Callable[[TrialCall], Answer]


class LeavesToGrow(BaseException):
    """`should_prune` raises this on every rank of a trial that is to resume on more ranks."""


def failure_in(outcome: Outcome | None) -> Failure | None:
    """The trial's failure, if it had one. Leaving to grow is none."""
    if isinstance(outcome, Failed) and not outcome.failure.is_a(LeavesToGrow):
        return outcome.failure
    return None
