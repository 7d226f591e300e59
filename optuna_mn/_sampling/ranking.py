"""How trials rank: by their reports, by their results, and as a study's best ones.

A **loss** is a value with its sign set so that lower is better. A **rung** is a number of reports
at which trials are compared.
"""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Iterable, Sequence

import numpy as np
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

WORST = math.inf
"""The loss of ``nan``, and of a trial that has failed."""
INFINITE = sys.float_info.max
"""The loss of an infinitely bad value, which is still better than ``nan``."""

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
