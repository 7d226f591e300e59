"""Student's intervals, and the test of whether one finalist is worse than another."""

from __future__ import annotations

import dataclasses
import functools
import math
import statistics
from collections.abc import Sequence

CONFIDENCE = 0.95
_BISECTIONS = 60

Interval = tuple[float, float]


@dataclasses.dataclass(frozen=True)
class Measurement:
    """One number of a finalist, over its complete runs."""

    values: list[float]
    mean: float
    """It is ``nan`` if there is no value."""
    interval: Interval | None
    """The 95% interval of the mean. Only finite values that differ give one."""

    @classmethod
    def of(cls, values: Sequence[float]) -> Measurement:
        if not (values and all(map(math.isfinite, values))):
            return cls(list(values), sum(values) if values else math.nan, None)
        interval = _interval(values, CONFIDENCE) if len(set(values)) > 1 else None
        return cls(list(values), statistics.mean(values), interval)


def is_clearly_worse(losses: Sequence[float], best: Sequence[float], finalists: int) -> bool:
    """Both hold losses for the same seeds, in the same order.

    The best finalist was picked by these very runs, so any pair might have been compared. The
    chance of a false verdict is therefore split among all pairs, as Bonferroni's correction does.
    """
    differences = [own - other for own, other in zip(losses, best, strict=True)]
    varies = len(set(losses)) > 1 or len(set(best)) > 1
    if not (varies and all(map(math.isfinite, differences))):
        return False
    return _interval(differences, 1 - (1 - CONFIDENCE) / math.comb(finalists, 2))[0] > 0


def _interval(values: Sequence[float], confidence: float) -> Interval:
    standard_error = statistics.stdev(values) / math.sqrt(len(values))
    mean, margin = statistics.mean(values), critical_t(confidence, len(values) - 1) * standard_error
    return mean - margin, mean + margin


@functools.lru_cache
def critical_t(confidence: float, degrees: int) -> float:
    """The t for which this share of Student's distribution lies between -t and t.

    SciPy has this function, but is no requirement of ours or of Optuna's. If t is written as
    sqrt(degrees) * tan(angle), the density of the angle goes as cos(angle) ** (degrees - 1).
    """
    low, high = 0.0, math.pi / 2
    wanted = confidence * _integral_of_cosine(high, degrees - 1)
    for _ in range(_BISECTIONS):
        angle = (low + high) / 2
        is_short = _integral_of_cosine(angle, degrees - 1) < wanted
        low, high = (angle, high) if is_short else (low, angle)
    return math.sqrt(degrees) * math.tan(low)


def _integral_of_cosine(angle: float, power: int) -> float:
    """The integral of cos(x) ** power from 0 to `angle`, by the usual reduction formula."""
    sine, cosine = math.sin(angle), math.cos(angle)
    integral = sine if power % 2 else angle
    for n in range(2 + power % 2, power + 1, 2):
        integral = (cosine ** (n - 1) * sine + (n - 1) * integral) / n
    return integral
