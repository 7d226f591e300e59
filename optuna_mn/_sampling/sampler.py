"""A sampler that learns from the reports of unfinished trials, and from failures."""

from __future__ import annotations

import collections
import math

import numpy as np
import optuna
from optuna.trial import FrozenTrial

from optuna_mn._attributes import HISTORY_ATTR
from optuna_mn._sampling import ends
from optuna_mn._sampling.observations import Observations
from optuna_mn._sampling.planning import Planner, PlanningSampler
from optuna_mn._sampling.points import Params, Point
from optuna_mn._sampling.proposing import Proposer
from optuna_mn._sampling.space import Array, Space, stored_number

# Points are drawn at random until this many trials can be ranked.
_RANDOM_TRIALS = 10


class CurveSampler(PlanningSampler):
    """Chooses trials by a model of how all others rank, even while they run or if they were pruned.

    A trial that has failed by its own doing ranks last, and the sampler keeps away from its like.
    It repeats no point that has finished or is running, while the space has another. It takes
    conditional spaces, ranges that change, constraints, objectives that report nothing, and several
    objectives.

    It is an ordinary Optuna sampler, and works in any study.

    Args:
        seed: With a seed and one trial at a time, a new study is reproducible.
    """

    def _new_planner(self, study: optuna.Study) -> Planner:
        return _Learner(study)


class _Learner(Planner):
    def __init__(self, study: optuna.Study) -> None:
        super().__init__(study)
        self._observations = Observations(study.directions)
        self._proposer = Proposer()
        self._space: Space | None = None
        self._latest_call = -math.inf
        self._working_calls: set[float | None] = set()
        """The calls of ``optimize`` in which a trial has reported or completed."""
        self._doubtful: dict[float | None, list[tuple[FrozenTrial, Point]]]
        self._doubtful = collections.defaultdict(list)
        """The failures of the other calls. The program may be at fault, and not their points."""

    def take_in(self, trial: FrozenTrial, point: Point) -> None:
        call = ends.call_of(trial)
        if call is not None and call > self._latest_call:
            for failed, _ in self._doubtful.get(self._latest_call, ()):
                self._forget(failed.number)
            self._latest_call = call
        if call not in self._working_calls and ends.shows_that_it_works(trial):
            self._working_calls.add(call)
            for failed, its_point in self._doubtful.pop(call, ()):
                self._learn(failed, its_point)
        for number in trial.system_attrs.get(HISTORY_ATTR, ()):
            self._forget(number)
        if ends.teaches_nothing(trial):
            self._forget(trial.number)
        elif point.has_failed and call not in self._working_calls:
            self._forget(trial.number)
            self._doubtful[call].append((trial, point))
            # Its own call would only fail there again.
            if call in (None, self._latest_call):
                self.points.put(trial.number, point)
        else:
            self._learn(trial, point)

    def propose(self, given: Params, wanted: str, rng: np.random.Generator) -> Params:
        latest = self.points.latest
        if self._space is None or self._space.distributions != latest:
            self._space = None
        standings = self._observations.standings(list(latest), rng)
        if len(standings.ranked) < _RANDOM_TRIALS:
            return super().propose(given, wanted, rng)
        space = self._space = self._space or Space(latest)
        numbers = [stored_number(given[k], v) if k in given else np.nan for k, v in latest.items()]

        def params_of(row: Array) -> Params:
            return {**space.params(row), **given}

        def is_open(row: Array) -> bool:
            return self.points.is_open(params_of(row), given)

        row = self._proposer.propose(
            space, standings, space.scaled(np.array(numbers)), is_open, rng
        )
        # The trial is asking for it, whatever the earlier trials suggest.
        if np.isnan(row[column := list(latest).index(wanted)]):
            row[column] = space.random(1, rng)[0, column]
        return params_of(row)

    def _learn(self, trial: FrozenTrial, point: Point) -> None:
        self.points.put(trial.number, point)
        self._observations.put(trial, point, self.points.latest)

    def _forget(self, number: int) -> None:
        self.points.put(number, None)
        self._observations.remove(number)
