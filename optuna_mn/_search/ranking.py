"""Finding a study's best trials, or its Pareto front, as trials complete."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState


class Ranking:
    """Finds the best complete trials. It works only on what has changed since the last call."""

    def __init__(self, count: int, directions: Sequence[StudyDirection]) -> None:
        self._count = count
        self._signs = [-1 if each == StudyDirection.MAXIMIZE else 1 for each in directions]
        self._best: list[tuple[bool, tuple[float, ...], int]] = []
        """For each trial: whether it is infeasible, its values to minimise, and its number."""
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
        is_infeasible = not all(value <= 0 for value in trial.constraints.values())
        losses = tuple(sign * value for sign, value in zip(self._signs, trial.values, strict=True))
        new = (is_infeasible, losses, trial.number)
        if len(self._signs) == 1:
            self._best = sorted([*self._best, new])[: self._count]
        elif not any(_dominates(old, new) for old in self._best):
            self._best = [*(old for old in self._best if not _dominates(new, old)), new]


def _dominates(a: tuple[Any, ...], b: tuple[Any, ...]) -> bool:
    if a[0] != b[0]:
        return bool(b[0])
    return a[1] != b[1] and all(x <= y for x, y in zip(a[1], b[1], strict=True))
