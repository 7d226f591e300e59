"""Choosing the next point: the candidate that a model of the trials' places finds most promising.

The constants here and in `model.py` were chosen on the benchmarks of ``benchmarks/README.md``.
"""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Callable

import numpy as np

from optuna_mn._sampling import model
from optuna_mn._sampling.conditions import Conditions
from optuna_mn._sampling.frame import Frame
from optuna_mn._sampling.model import Data, Model, Settings
from optuna_mn._sampling.observations import Standings
from optuna_mn._sampling.space import Array, Space

# A model sees this many trials. Half are the best, and half are others that are drawn each time.
_MOST_SEEN = 64
_SEEN_FOR_CONDITIONS = 256
_MOST_PENDING_SEEN = 64
# A model's settings serve for this share of all proposals so far, and for at most this many.
_REFIT_SHARE, _RAREST_REFIT = 0.2, 50
# A place that rests on this many reports is twice as uncertain as a complete trial's.
_DOUBTFUL_REPORTS = 30

_CANDIDATES, _UNIFORM_CANDIDATES = 128, 32
_PARENTS = 6
_SWAPPED_SHARE = 0.2
"""The share of its parameters that a candidate takes from a second parent."""
_MOST_REDRAWN_SHARE = 0.4
"""Each candidate redraws up to this share of its choices."""

# A model is least sure at the edges of the ranges, and would otherwise spend most trials there.
# Some tasks do have their best points there, so only every other proposal pays this penalty.
_EDGE_PENALTY, _EDGE_SHARPNESS = 0.4, 12
# A risk runs from -1 where no trial fails to 1 where all do, plus this many standard deviations.
_CAUTION, _TOLERATED_RISK, _SAFER_SHARE = 0.5, -0.6, 0.1
_FAILURE_PENALTY = 1_000


@dataclasses.dataclass(frozen=True)
class Stance:
    """How far a proposal strays from the best trials."""

    optimism: float
    """A candidate scores its predicted mean, less this many standard deviations."""
    least_step: float
    most_step: float
    """The bounds of a mutation's size, as shares of a range."""
    leaders: int | None = None
    """If given, only this many best trials count, and their spread takes the place of the range."""


def stance_for(standings: Standings, rng: np.random.Generator) -> Stance:
    """Some proposals search the whole space, and the others refine the best trials."""
    trials, parameters = standings.ranked.shape
    leaders = min(max(_PARENTS, trials // 3), _PARENTS + 4 * parameters)
    if standings.has_pruned:
        # A bad guess is pruned early and costs little, while a safe one holds its slot for long.
        # That holds less as the study grows, since fewer guesses then survive the pruner.
        wide = Stance(optimism=4.4 * (trials / 100) ** -0.55, least_step=0.06, most_step=0.7)
        close = Stance(optimism=2, least_step=0.03, most_step=0.4, leaders=leaders)
        return close if rng.random() < 1 / 4 else wide
    # Every guess costs a whole trial, and with few trials for each parameter all is unknown.
    wide = Stance(optimism=2 * min(1, trials / (3 * parameters)), least_step=0.03, most_step=0.7)
    close = Stance(optimism=0.5, least_step=0.02, most_step=0.3, leaders=leaders)
    return close if rng.random() < 1 / 2 else wide


class Proposer:
    """Keeps the models' settings from one proposal to the next."""

    def __init__(self) -> None:
        self._of_places, self._of_leaders, self._of_failures = _Fit(), _Fit(), _Fit()

    @model.on_one_thread()
    def propose(
        self,
        space: Space,
        standings: Standings,
        given: Array,
        is_open: Callable[[Array], bool],
        rng: np.random.Generator,
    ) -> Array:
        """`given` is a row of the values that are settled, with ``nan`` for the others."""
        stance = stance_for(standings, rng)
        frame = Frame(space, space.scaled(standings.ranked[: stance.leaders or 0]))
        score = self._scorer(space, standings, stance, frame, rng)
        breeder = _Breeder(space, standings, given, stance, frame, rng)
        candidates = breeder.offspring()
        best = _best_open(candidates, score(candidates), is_open)
        candidates = np.vstack([best, breeder.mutated(np.tile(best, (_CANDIDATES - 1, 1)))])
        return _best_open(candidates, score(candidates), is_open)

    def _scorer(
        self,
        space: Space,
        standings: Standings,
        stance: Stance,
        frame: Frame,
        rng: np.random.Generator,
    ) -> Callable[[Array], Array]:
        pending = space.scaled(standings.pending[-_MOST_PENDING_SEEN:])
        data = _places(space, standings.best(stance.leaders), rng)
        data = dataclasses.replace(data, rows=frame.view(data.rows))
        fit = self._of_leaders if stance.leaders else self._of_places
        places = fit.model(space, data, frame.view(pending))
        failures = None
        if standings.has_failed.any():
            failures = self._of_failures.model(space, _failures(space, standings, rng), pending[:0])
        edge_penalty = 0 if stance.leaders else _EDGE_PENALTY * rng.integers(2)

        def score(rows: Array) -> Array:
            mean, deviation = places.predict(frame.view(rows))
            edges = space.edges(rows, _EDGE_SHARPNESS).sum(axis=1)
            scores: Array = mean - stance.optimism * deviation + edge_penalty * edges
            if failures:
                mean, deviation = failures.predict(rows)
                risks = mean + _CAUTION * deviation
                # Where failures strike anywhere, no point looks safe, and the safer ones must do.
                tolerated = max(_TOLERATED_RISK, np.quantile(risks, _SAFER_SHARE))
                scores += _FAILURE_PENALTY * np.maximum(risks - tolerated, 0)
            return scores

        return score


def _best_open(rows: Array, scores: Array, is_open: Callable[[Array], bool]) -> Array:
    """The best row that is no repeat, or else the best one."""
    in_order = rows[np.argsort(scores, kind="stable")]
    distinct = {row.tobytes(): row for row in in_order}
    best: Array = next(filter(is_open, distinct.values()), in_order[0])
    return best


def _some(indices: Array, count: int, rng: np.random.Generator) -> Array:
    """At most `count` of them: the first half of that many, and others at random."""
    if len(indices) <= count:
        return indices
    others = rng.choice(indices[count // 2 :], count - count // 2, replace=False)
    return np.concatenate([indices[: count // 2], others])


def _places(space: Space, standings: Standings, rng: np.random.Generator) -> Data:
    """Places as quantiles of a normal distribution, so that the objective's scale is no matter."""
    seen = _some(np.arange(len(standings.ranked)), _MOST_SEEN, rng)
    targets = np.array(list(map(statistics.NormalDist().inv_cdf, standings.shares[seen].tolist())))
    targets = (targets - targets.mean()) / (targets.std() or 1)
    reports = np.where(standings.has_failed[seen], np.inf, standings.reports[seen].clip(min=2))
    return Data(space.scaled(standings.ranked[seen]), targets, 1 + _DOUBTFUL_REPORTS / reports)


def _failures(space: Space, standings: Standings, rng: np.random.Generator) -> Data:
    """A target of 1 for trials that have failed, and of -1 for others."""
    # The latest failures mark the border that the search is pressing against.
    failed = _some(np.flatnonzero(standings.has_failed)[::-1], _MOST_SEEN // 2, rng)
    others = _some(np.flatnonzero(~standings.has_failed), _MOST_SEEN - len(failed), rng)
    seen = np.concatenate([failed, others])
    targets = np.where(standings.has_failed[seen], 1.0, -1.0)
    return Data(space.scaled(standings.ranked[seen]), targets, np.ones(len(seen)))


class _Fit:
    """Fits a model's settings again when the space has changed, and less often as data come in."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._settings = Settings.initial(1)
        self._models = self._due = 0

    def model(self, space: Space, data: Data, pending: Array) -> Model:
        if self._names != (names := list(space.distributions)):
            self._names, self._settings, self._due = names, Settings.initial(len(space)), 0
        if self._models >= self._due:
            self._settings = model.fitted(space, self._settings, data)
            self._due = self._models + 1 + min(int(_REFIT_SHARE * self._models), _RAREST_REFIT)
        self._models += 1
        return Model(space, self._settings, data, pending)


class _Breeder:
    """Makes candidates that lie in the space and have the `given` values."""

    def __init__(
        self,
        space: Space,
        standings: Standings,
        given: Array,
        stance: Stance,
        frame: Frame,
        rng: np.random.Generator,
    ) -> None:
        self._frame = frame
        self._space, self._given, self._stance, self._rng = space, given, stance, rng
        self._parents = space.scaled(standings.ranked[:_PARENTS])
        # A trial that has failed may not have got to all of its suggestions.
        whole = _some(np.flatnonzero(~standings.has_failed), _SEEN_FOR_CONDITIONS, rng)
        self._conditions = Conditions(space, space.scaled(standings.ranked[whole]))

    def offspring(self) -> Array:
        """Mutations of the best trials, and some uniform points."""
        rng, count = self._rng, _CANDIDATES - _UNIFORM_CANDIDATES
        first, second = self._parents[rng.integers(len(self._parents), size=(2, count))]
        crossed = np.where(rng.random(first.shape) < _SWAPPED_SHARE, second, first)
        uniform = self._settled(self._space.random(_UNIFORM_CANDIDATES, rng))
        return np.vstack([self.mutated(crossed), uniform])

    def mutated(self, rows: Array) -> Array:
        rng, space, stance = self._rng, self._space, self._stance
        fresh, each_row = space.random(len(rows), rng), (len(rows), 1)
        sizes = stance.least_step * (stance.most_step / stance.least_step) ** rng.random(each_row)
        stepped = rows + sizes * self._frame.steps(rng.standard_normal(rows.shape))
        is_redrawn = rng.random(rows.shape) < rng.uniform(0, _MOST_REDRAWN_SHARE, each_row)
        moved = np.where(space.is_choice, np.where(is_redrawn, fresh, rows), stepped)
        # An absent parameter may be switched on by the new values, if a rule says when.
        absent = np.where(self._conditions.is_explained, fresh, np.nan)
        return self._settled(np.where(np.isnan(rows), absent, moved))

    def _settled(self, rows: Array) -> Array:
        is_free = np.isnan(self._given)
        rows = self._conditions.applied(np.where(is_free, self._space.snapped(rows), self._given))
        return np.where(is_free, rows, self._given)
