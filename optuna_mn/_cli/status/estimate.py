"""How long the rest of a search is likely to take."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Sequence
from typing import NamedTuple

_MOST_REMEMBERED = 200


class Running(NamedTuple):
    slots: int
    slot_seconds: float
    """What it has used so far."""


class Estimate:
    """It expects the trials to come to cost as much slot time as the latest finished ones."""

    def __init__(self) -> None:
        self._latest = collections.deque[tuple[float, float, bool]](maxlen=_MOST_REMEMBERED)

    def add(self, slot_seconds: float, seconds: float, *, counts: bool) -> None:
        """A trial has finished. Unless it `counts`, another is run in its place."""
        self._latest.append((slot_seconds, seconds, counts))

    def seconds_left(self, trials: int, running: Sequence[Running], slots: float) -> float | None:
        """`trials` are left, with the `running` ones, and they keep that many slots busy."""
        counted = [seconds for _, seconds, counts in self._latest if counts]
        if not (counted and slots):
            return None
        costs = [cost for cost, _, _ in self._latest]
        rests = [_rest(trial.slot_seconds, costs) for trial in running]
        to_start = max(0, trials - len(running))
        work = sum(rests) + to_start * sum(costs) / len(counted)
        # No number of slots makes one trial shorter.
        waits = [rest / trial.slots for rest, trial in zip(rests, running, strict=True)]
        return max(work / slots, *waits, statistics.fmean(counted) if to_start else 0.0)


def _rest(used: float, costs: Sequence[float]) -> float:
    """A trial that has outlasted every other is taken to be half-way."""
    longer = [cost - used for cost in costs if cost > used]
    return statistics.fmean(longer) if longer else used
