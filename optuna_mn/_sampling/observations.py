"""The trials that a sampler learns from, as arrays that are updated one trial at a time."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from optuna_mn._sampling import ends, ranking
from optuna_mn._sampling.points import Distributions, Point
from optuna_mn._sampling.space import Array, stored_number

# Trials are compared at reports 2, 3, 4, 6, 8, 12 and so on.
_RUNGS = sorted([*ranking.rungs_up_to(2**20, 2), *ranking.rungs_up_to(2**20, 3)])
# At each rung the mean of this last share of the reports counts, which evens out their noise.
_SMOOTHED_SHARE = 0.5
# A larger study is cut down to its best trials and its latest ones, so suggestions get no slower.
_MOST_TRIALS, _BEST_KEPT, _LATEST_KEPT = 2_048, 512, 1_024


@dataclasses.dataclass(frozen=True)
class Standings:
    """The trials' parameters as `stored_number` gives them, with a column for each name."""

    ranked: Array
    """The trials that have a place or have failed, with the best first."""
    shares: Array
    """For each of those, the share of them that is better, with ties counted half."""
    reports: Array
    """How many reports each place rests on. It is infinite for a complete trial."""
    has_failed: Array
    pending: Array
    """The running trials that have no place yet."""
    has_pruned: bool

    def best(self, count: int | None) -> Standings:
        """As if there were only this many best trials."""
        if count is None or count >= len(self.ranked):
            return self
        shares = self.shares[:count] / (self.shares[count - 1] + self.shares[0])
        ranked, reports, has_failed = (
            each[:count] for each in (self.ranked, self.reports, self.has_failed)
        )
        return Standings(ranked, shares, reports, has_failed, self.pending, self.has_pruned)


class Observations:
    def __init__(self, directions: Sequence[StudyDirection]) -> None:
        self._signs = list(map(ranking.sign_of, directions))
        self._row_of: dict[int, int] = {}
        """By a trial's number. Rows are in the order in which their trials were first seen."""
        self._column_of: dict[str, int] = {}
        self._count = 0
        self._has_pruned = False
        self._facts = np.zeros(64, dtype=_fields(len(directions)))
        self._values = np.full((64, 0), np.nan)
        self._most_rungs = 0
        self._encoded: dict[int, Point] = {}
        """The point that each running trial's row was made from."""

    def put(self, trial: FrozenTrial, point: Point, latest: Distributions) -> None:
        row = self._row_for(trial.number)
        if self._encoded.pop(trial.number, None) != point:
            self._put_values(row, point, latest)
        if point.is_running:
            self._encoded[trial.number] = point
        self._facts[row], rungs = _facts_of(trial, point.has_failed, self._signs)
        self._most_rungs = max(self._most_rungs, rungs)
        is_pruned = trial.state == TrialState.PRUNED and not point.has_failed
        self._has_pruned |= is_pruned and bool(trial.intermediate_values)

    def remove(self, number: int) -> None:
        self._encoded.pop(number, None)
        if (row := self._row_of.pop(number, None)) is not None:
            self._facts[row] = (math.nan, math.nan, 0, 0, False)

    def standings(self, names: Sequence[str], rng: np.random.Generator) -> Standings:
        if self._count > _MOST_TRIALS:
            self._cut_down(rng)
        facts, (order, shares) = self._facts[: self._count], self._order(rng)
        is_pending = facts["is_running"].copy()
        is_pending[order] = False
        columns = [self._column_for(name) for name in names]
        return Standings(
            self._values[order][:, columns],
            shares,
            facts["reports"][order],
            facts["violation"][order] == ranking.WORST,
            self._values[np.flatnonzero(is_pending)][:, columns],
            self._has_pruned,
        )

    def _order(self, rng: np.random.Generator) -> tuple[Array, Array]:
        facts = self._facts[: self._count]
        return _order_of(facts, self._most_rungs, ranking.blend(facts["results"], rng))

    def _cut_down(self, rng: np.random.Generator) -> None:
        is_kept = self._facts["is_running"][: self._count].copy()
        is_kept[-_LATEST_KEPT:] = True
        # With several objectives, each order favours another part of the front.
        orders = 1 if len(self._signs) == 1 else 16
        for _ in range(orders):
            is_kept[self._order(rng)[0][: _BEST_KEPT // orders]] = True
        new_rows, kept = (np.cumsum(is_kept) - 1).tolist(), np.flatnonzero(is_kept)
        self._row_of = {n: new_rows[row] for n, row in self._row_of.items() if is_kept[row]}
        self._facts, self._values, self._count = self._facts[kept], self._values[kept], len(kept)

    def _put_values(self, row: int, point: Point, latest: Distributions) -> None:
        numbers = {
            self._column_for(name): stored_number(value, point.asked.get(name) or latest[name])
            for name, value in point.params.items()
            if name in latest
        }
        self._values[row] = np.nan
        self._values[row, list(numbers)] = list(numbers.values())

    def _row_for(self, number: int) -> int:
        if number not in self._row_of:
            if self._count == len(self._facts):
                self._facts = np.concatenate([self._facts, self._facts])
                self._values = np.concatenate([self._values, self._values])
            self._row_of[number], self._count = self._count, self._count + 1
        return self._row_of[number]

    def _column_for(self, name: str) -> int:
        if name not in self._column_of:
            self._column_of[name] = len(self._column_of)
            self._values = np.column_stack([self._values, np.full(len(self._values), np.nan)])
        return self._column_of[name]


def rankings_of(
    trials: Sequence[FrozenTrial], directions: Sequence[StudyDirection]
) -> list[list[tuple[FrozenTrial, float]]]:
    """For each objective, all trials that a sampler would rank, best first, with their shares."""
    working = {ends.call_of(trial) for trial in trials if ends.shows_that_it_works(trial)}
    signs, taught = list(map(ranking.sign_of, directions)), []
    rows, most_rungs = [], 0
    # Ties are in a random order, so that they favour neither early trials nor late ones.
    for index in np.random.default_rng(0).permutation(len(trials)).tolist():
        has_failed = ends.has_failed_by_itself(trial := trials[index])
        if not (ends.teaches_nothing(trial) or (has_failed and ends.call_of(trial) not in working)):
            row, rungs = _facts_of(trial, has_failed, signs)
            taught.append(trial)
            rows.append(row)
            most_rungs = max(most_rungs, rungs)
    facts = np.array(rows, dtype=_fields(len(signs)))
    orders = (_order_of(facts, most_rungs, results) for results in facts["results"].T)
    return [
        [(taught[row], share) for row, share in zip(order.tolist(), shares.tolist(), strict=True)]
        for order, shares in orders
    ]


def _fields(objectives: int) -> list[Any]:
    fields: list[Any] = [("rungs", float, len(_RUNGS)), ("results", float, (objectives,))]
    return [*fields, ("violation", float, ()), ("reports", float, ()), ("is_running", bool, ())]


def _facts_of(
    trial: FrozenTrial, has_failed: bool, signs: Sequence[int]
) -> tuple[tuple[Any, ...], int]:
    """The trial's `_fields`, and how many rungs it has reached."""
    curve = ranking.curve_of(trial)
    losses = [
        ranking.loss_of(_smoothed(curve, rung), signs[0])
        for rung in _RUNGS[: 2 * len(curve).bit_length()]
        if rung <= len(curve) and not has_failed
    ]
    results, reports = [math.nan] * len(signs), float(len(curve))
    if trial.state == TrialState.COMPLETE:
        results, reports = list(map(ranking.loss_of, trial.values, signs)), math.inf
    violation = ranking.WORST if has_failed else ranking.violation_of(trial)
    if trial.state == TrialState.PRUNED and not has_failed and not losses:
        # With no report it has refused its parameters. With one, all others are ahead.
        violation = ranking.INFINITE if curve else ranking.WORST
    padded = losses + [math.nan] * (len(_RUNGS) - len(losses))
    return (padded, results, violation, reports, not trial.state.is_finished()), len(losses)


def _order_of(facts: Array, rungs: int, results: Array) -> tuple[Array, Array]:
    stages = [*facts["rungs"].T[:rungs], results]
    return ranking.order_of(ranking.places_of(stages), facts["violation"])


def _smoothed(curve: Sequence[float], rung: int) -> float:
    count = max(1, int(_SMOOTHED_SHARE * rung))
    return sum(curve[rung - count : rung]) / count
