"""What the buffer asks of a database.

A command is sent again after any passing error, even if it had arrived. Each therefore keeps what
a back end needs to recognise its own earlier attempt.
"""

from __future__ import annotations

import dataclasses
import datetime
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import optuna
from optuna.trial import FrozenTrial, TrialState


class Write(NamedTuple):
    """It replaces whatever has the same key, so repeating it changes nothing."""

    trial_id: int | None
    """None for an attribute of the study."""
    kind: Literal["param", "report", "user", "system"]
    key: Any
    value: Any
    """For a parameter, its internal value and its distribution."""


@dataclasses.dataclass
class Create:
    trial: FrozenTrial
    starts_here: bool = False
    """Whether this process will run the trial, which then needs its first heartbeat."""
    unique_attr: str | None = None
    """Add nothing if a trial of the study has the same value of this system attribute."""
    sent: bool = False
    trial_id: int | None = None
    """From the latest attempt, which counts only once it is `committed`."""
    number: int = -1
    committed: bool = False

    @classmethod
    def of(cls, template: FrozenTrial | None) -> Create:
        if template is None:
            return cls(optuna.create_trial(state=TrialState.RUNNING), starts_here=True)
        return cls(template)


@dataclasses.dataclass
class Claim:
    """Start a waiting trial, unless another worker has."""

    trial_id: int
    time: datetime.datetime = dataclasses.field(default_factory=datetime.datetime.now)
    sent: bool = False
    """Whether an attempt may have won."""
    won: bool = False


@dataclasses.dataclass
class End:
    state: TrialState
    values: Sequence[float] | None
    time: datetime.datetime = dataclasses.field(default_factory=datetime.datetime.now)
    sent: bool = False

    def matches(self, trial: FrozenTrial) -> bool:
        """Whether `trial` has ended in this way, and not with the result of another job."""
        return trial.state == self.state and (trial.values or []) == list(self.values or ())


def writes_of(trial: FrozenTrial, trial_id: int | None = None) -> list[Write]:
    """The writes that give another trial all of `trial`'s data."""
    writes = []
    for name, distribution in trial.distributions.items():
        internal = distribution.to_internal_repr(trial.params[name])
        writes.append(Write(trial_id, "param", name, (internal, distribution)))
    writes += [Write(trial_id, "report", int(k), v) for k, v in trial.intermediate_values.items()]
    writes += [Write(trial_id, "user", *item) for item in trial.user_attrs.items()]
    return writes + [Write(trial_id, "system", *item) for item in trial.system_attrs.items()]
