"""Telling when the best trials lie at the edge of a parameter's range."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from optuna.trial import FrozenTrial

from optuna_mn._cli.export.report import ranges
from optuna_mn._sampling import ends
from optuna_mn._sampling.points import Distributions
from optuna_mn._sampling.ranking import is_feasible
from optuna_mn._sampling.space import Range

# With fewer trials, chance often puts the best ones at an edge.
_FEWEST_TRIALS = 20
# Of two values, each is an edge.
_FEWEST_VALUES = 3
_BEST_TRIALS = 5
# The edge is this share of a range, on the range's own scale.
_EDGE = 0.1
# A sampler may settle anywhere in a parameter that matters little, such as at its edge. So a
# parameter needs this share of the greatest importance.
_LEAST_IMPORTANCE = 1 / 10


class Edge(NamedTuple):
    name: str
    side: str
    bound: float


def edges_of(
    best_first: Sequence[FrozenTrial], covering: Distributions, importances: Mapping[str, float]
) -> Iterator[Edge]:
    """The edges at which the best trial lies, and most of the few best ones."""
    good = (t for t in best_first if is_feasible(t) and not ends.has_failed_by_itself(t))
    best = [trial for trial, _ in zip(good, range(_BEST_TRIALS), strict=False)]
    for name, importance in importances.items():
        if not isinstance(whole := covering[name], Range):
            continue
        if importance < _LEAST_IMPORTANCE * max(importances.values()):
            return
        values = [trial.params[name] for trial in best_first if ranges.has(trial, name)]
        if len(values) < _FEWEST_TRIALS or len(set(values)) < _FEWEST_VALUES:
            continue
        if len(best) < _BEST_TRIALS or not ranges.has(best[0], name):
            continue
        for side, bound in (("lower", whole.low), ("upper", whole.high)):
            distances = [_distance(trial, name, bound, whole) for trial in best]
            if max(distances[0], statistics.median(distances)) <= _EDGE:
                yield Edge(name, side, bound)


def _distance(trial: FrozenTrial, name: str, bound: float, whole: Range) -> float:
    """As a share of the range. A trial that lacks the parameter is at no edge."""
    if not ranges.has(trial, name):
        return math.inf
    scale = math.log if whole.log else float
    return abs(scale(trial.params[name]) - scale(bound)) / (scale(whole.high) - scale(whole.low))
