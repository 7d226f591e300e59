"""Whether restarting a trial on more ranks is likely to save time."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable

from optuna.trial import FrozenTrial, TrialState

# Twice the ranks are taken to train at 85% efficiency.
SPEED_UP_PER_DOUBLING = 1.7


def steps_left(done: int, finished: Iterable[FrozenTrial]) -> float:
    """How many more reports a trial that has made `done` is expected to make."""
    lengths = [(len(trial.intermediate_values), trial.state) for trial in finished]
    if longer := [length - done for length, _ in lengths if length > done]:
        return statistics.fmean(longer)
    # No trial has got further. Unless one was complete by now, this one is taken to be half-way.
    return 0.0 if (done, TrialState.COMPLETE) in lengths else float(done)


def pays_off(seconds_left: float, size: int, larger: int, restart_seconds: float) -> bool:
    speed_up = math.pow(SPEED_UP_PER_DOUBLING, math.log2(larger / size))
    return seconds_left - seconds_left / speed_up > restart_seconds
