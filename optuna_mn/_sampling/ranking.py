"""How trials rank: by their reports, by their results, and as a study's best ones.

A **loss** is a value with its sign set so that lower is better. A **rung** is a number of reports
at which trials are compared.
"""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from optuna_mn._sampling import ends
from optuna_mn._sampling.space import Array

WORST = math.inf
"""The loss of ``nan``, and of a trial that has failed."""
INFINITE = sys.float_info.max
"""The loss of an infinitely bad value, which is still better than ``nan``."""

# It breaks ties in favour of a trial that is better on its other objectives too.
_WEIGHT_OF_THE_SUM = 0.05
# It keeps trials in order where they are spread over a single place.
_APART = 1e-9

_Ranked = tuple[bool, tuple[float, ...], int]
"""Whether a trial is infeasible, its values to minimise, and its number."""


def sign_of(direction: StudyDirection) -> int:
    return -1 if direction == StudyDirection.MAXIMIZE else 1


def loss_of(value: float, sign: int) -> float:
    return WORST if math.isnan(value) else max(-INFINITE, min(sign * value, INFINITE))


def curve_of(trial: FrozenTrial) -> list[float]:
    """The trial's reports, in the order of their steps."""
    reports = trial.intermediate_values
    return [reports[step] for step in sorted(reports)]


def rungs_up_to(reports: int, first: int) -> list[int]:
    return [first << doublings for doublings in range((reports // first).bit_length())]


def is_feasible(trial: FrozenTrial) -> bool:
    return all(value <= 0 for value in trial.constraints.values())


def violation_of(trial: FrozenTrial) -> float:
    """By how much the trial breaks its constraints."""
    return min(sum(max(0.0, loss_of(each, 1)) for each in trial.constraints.values()), INFINITE)


def places_of(stages: Sequence[Array]) -> Array:
    """Each trial's place from 0 to 1, by its losses at successive stages such as rungs.

    The trials that have reached a stage swap the places that they hold, to match their order there.
    So a trial that is pruned or still running keeps the place that it has earned. A loss is ``nan``
    at a stage that the trial has not reached, and so is the place of one that has reached none.
    """
    places = np.full(len(stages[0]), np.nan)
    for losses in stages:
        reached = np.flatnonzero(~np.isnan(losses))
        order = reached[np.lexsort((places[reached], losses[reached]))]
        held = np.sort(places[order][~np.isnan(places[order])])
        evenly = (np.arange(len(order)) + 0.5) / max(1, len(order))
        if 0 < len(held) < len(order):
            # Trials that have skipped the earlier stages are spread over the others' places.
            held = np.interp(evenly, np.linspace(0, 1, len(held)), held) + _APART * evenly
        places[order] = held if len(held) else evenly
    return places


def blend(results: Array, rng: np.random.Generator) -> Array:
    """One loss for each row of results. Several objectives get new weights at each call.

    A row's loss is mostly its worst weighted objective, which any point of a front can minimise.
    """
    if results.shape[1] == 1:
        return results[:, 0]
    shares = np.column_stack([places_of([losses]) for losses in results.T])
    weighted = shares * rng.dirichlet(np.ones(results.shape[1]))
    blended: Array = weighted.max(axis=1) + _WEIGHT_OF_THE_SUM * weighted.sum(axis=1)
    return blended


def order_of(places: Array, violations: Array) -> tuple[Array, Array]:
    """The indices of the trials that can be ranked, best first, and the share that beats each.

    Infeasible trials come after feasible ones. Failed ones, whose violation is `WORST`, tie last.
    """
    ranked = np.flatnonzero(~np.isnan(places) | (violations > 0))
    order = ranked[np.lexsort((places[ranked], violations[ranked]))]
    shares = (np.arange(len(order)) + 0.5) / max(1, len(order))
    if (is_last := violations[order] == WORST).any():
        shares[is_last] = shares[is_last].mean()
    return order, shares


def best_first(
    trials: Iterable[FrozenTrial], directions: Sequence[StudyDirection]
) -> Iterator[FrozenTrial]:
    """The complete trials, or one Pareto front after another. Then the pruned, furthest first."""
    by_number = {trial.number: trial for trial in trials}
    left = {n: trial for n, trial in by_number.items() if trial.state == TrialState.COMPLETE}
    while left:
        ranking = Ranking(1, directions)
        ranking.best_of(left.values())
        yield from map(left.pop, ranking.numbers())
    sign = sign_of(directions[0])
    pruned = (
        (not is_feasible(trial), -len(curve), loss_of(curve[-1], sign), number)
        for number, trial in by_number.items()
        if trial.state == TrialState.PRUNED and (curve := curve_of(trial))
        if not (ends.teaches_nothing(trial) or ends.has_failed_by_itself(trial))
    )
    yield from (by_number[number] for *_, number in sorted(pruned))


class Ranking:
    """Finds the best complete trials. It works only on what has changed since the last call."""

    def __init__(self, count: int, directions: Sequence[StudyDirection]) -> None:
        self._count = count
        self._signs = list(map(sign_of, directions))
        self._best: list[_Ranked] = []
        self._losses = np.empty((len(directions), 0))
        """With several objectives, a column for each trial of the front."""
        self._ranked: set[int] = set()

    def best_of(self, trials: Iterable[FrozenTrial]) -> set[int]:
        complete = {trial.number: trial for trial in trials if trial.state == TrialState.COMPLETE}
        if any(number not in complete for _, _, number in self._best):
            self._best, self._ranked = [], set()
        for number in sorted(complete.keys() - self._ranked):
            self.add(complete[number])
            self._ranked.add(number)
        return set(self.numbers())

    def numbers(self) -> list[int]:
        """The best first. A Pareto front is in the order of the first objective."""
        return [number for _, _, number in sorted(self._best)]

    def add(self, trial: FrozenTrial) -> None:
        losses = tuple(sign * value for sign, value in zip(self._signs, trial.values, strict=True))
        new = (not is_feasible(trial), losses, trial.number)
        if len(self._signs) == 1:
            self._best = sorted([*self._best, new])[: self._count]
        else:
            self._add_to_front(new)

    def _add_to_front(self, new: _Ranked) -> None:
        """A front may hold thousands of trials, so NumPy compares them."""
        if not self._best or new[0] < self._best[0][0]:
            self._best, self._losses = [], np.empty((len(self._signs), 0))
        elif new[0] > self._best[0][0]:
            return
        losses = np.array(new[1])[:, None]
        is_no_worse, is_no_better = (self._losses <= losses).all(0), (self._losses >= losses).all(0)
        if not (is_no_worse & ~is_no_better).any():
            stays = np.asarray(is_no_worse | ~is_no_better)
            self._best = [*itertools.compress(self._best, stays.tolist()), new]
            self._losses = np.hstack([self._losses.compress(stays, axis=1), losses])
