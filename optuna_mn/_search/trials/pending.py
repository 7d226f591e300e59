"""A trial that was started in this process, until its end is stored."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import math
import threading
from collections.abc import Mapping, Sequence

from optuna.trial import FrozenTrial, Trial, TrialState

from optuna_mn._attributes import FAILURE_ATTR
from optuna_mn._outcome import Completed, Failed, Outcome, Pruned

_STATES = {Completed: TrialState.COMPLETE, Pruned: TrialState.PRUNED, Failed: TrialState.FAIL}


@dataclasses.dataclass
class Arrival:
    """A result that has reached the driver, which may be too busy to store it."""

    outcome: Completed | Pruned
    reports: Mapping[int, float]
    """The trial may still lack some of these."""
    time: float
    is_saved: bool = False


@dataclasses.dataclass
class PendingEnd:
    """Two threads may store the end, and neither takes a lock."""

    heartbeat: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)
    trial: Trial | None = None
    arrival: Arrival | None = None
    proposed: list[Outcome] = dataclasses.field(default_factory=list)
    stored: Outcome | None = None
    being_abandoned: threading.Event | None = None
    """It is set when the thread that is abandoning the trial has finished."""

    def decide(self, outcome: Outcome) -> Outcome:
        """The first outcome that any thread has proposed, so that all store the same one."""
        self.proposed.append(outcome)
        return self.proposed[0]


def state_and_values(outcome: Outcome) -> tuple[TrialState, list[float] | None]:
    if not isinstance(outcome, Completed):
        return _STATES[type(outcome)], None
    values = outcome.value if isinstance(outcome.value, Sequence) else [outcome.value]
    return TrialState.COMPLETE, [float(value) for value in values]


def as_ended(running: FrozenTrial, outcome: Outcome, reports: Mapping[int, float]) -> FrozenTrial:
    """The trial as it would be stored, with no word from the sampler."""
    trial = copy.copy(running)
    trial.intermediate_values = {**running.intermediate_values, **reports}
    trial.state, trial.values = state_and_values(outcome)
    if isinstance(outcome, Failed):
        trial.user_attrs = trial.user_attrs | {FAILURE_ATTR: outcome.failure.record()}
    elif isinstance(outcome, Pruned) and trial.last_step is not None:
        last = trial.intermediate_values[trial.last_step]
        trial.values = None if math.isnan(last) else [last]
    return trial
