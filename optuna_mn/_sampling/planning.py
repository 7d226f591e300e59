"""What our samplers share: each plans a trial's whole point at once, and repeats no point."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import math
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState

from optuna_mn._attributes import FIXED_PARAMS_ATTR, PLAN_ATTR
from optuna_mn._compat import optuna as internals
from optuna_mn._options import check_count
from optuna_mn._sampling import ends
from optuna_mn._sampling.points import Distributions, Params, Point, Points
from optuna_mn._sampling.space import Space, count_of, stored_number
from optuna_mn._storage import opening
from optuna_mn._storage.follower import Follower
from optuna_mn._storage.write_behind.buffer import Buffer

# Two jobs that plan the same point both plan again, so they seldom meet twice.
_MOST_CLAIMS = 5
_CLAIM_SECONDS = 2.0


@dataclasses.dataclass(frozen=True)
class _Plan:
    params: Params
    distributions: Distributions


class Planner(abc.ABC):
    """Follows one study. It looks again only at new and unfinished trials."""

    def __init__(self, study: optuna.Study, points: Points | None = None) -> None:
        self.study = study
        self.points = points or Points()
        self._follower = Follower(study)
        self._finished: set[int] = set()
        self._asked: dict[int, int] = {}
        """How many parameters each running trial had asked for when it was last seen."""
        self._plans: dict[int, _Plan] = {}

    @abc.abstractmethod
    def take_in(self, trial: FrozenTrial, point: Point) -> None:
        """Hear of a trial that has started, changed or finished, and put its point."""

    def propose(self, given: Params, wanted: str, rng: np.random.Generator) -> Params:
        """A point with the `given` values, and one for the `wanted` parameter."""
        space = Space({k: each for k, each in self.points.latest.items() if k not in given})
        return {**given, **space.params(space.random(1, rng)[0])}

    def catch_up(self, own: int | None = None) -> None:
        for trial in self._follower.news():
            if trial.number == own or trial.number in self._finished:
                continue
            if trial.state != TrialState.WAITING:
                self._see(trial)

    def value_for(
        self, trial: FrozenTrial, name: str, distribution: BaseDistribution, seed: int | None
    ) -> Any:
        plan = self._plans.get(trial.number)
        is_planned = plan and name in plan.params and plan.distributions.get(name) == distribution
        if not (plan and is_planned and trial.params.items() <= plan.params.items()):
            # With the trial's number in it, one seed gives other points in other jobs.
            entropy = None if seed is None else [seed, trial.number, len(trial.params)]
            plan = self._plan(trial, name, distribution, np.random.default_rng(entropy))
        return plan.params[name]

    def _plan(
        self,
        trial: FrozenTrial,
        name: str,
        distribution: BaseDistribution,
        rng: np.random.Generator,
    ) -> _Plan:
        points = self.points
        self.catch_up(trial.number)
        self._plans.pop(trial.number, None)
        points.put(trial.number, None)
        given = self._fixed(trial, but=name) | trial.params
        for _ in range(_MOST_CLAIMS):
            for key, each in {**trial.distributions, name: distribution}.items():
                points.note(key, each, trial.params)
            proposed = self.propose(given, name, rng)
            params = points.opened(proposed, given, rng)
            # Its branch may have had another range for this parameter.
            if not internals.contains(distribution, params[name]):
                params[name] = proposed[name]
            plan = _Plan(params, dict(points.latest))
            if self._claim(trial, params, given):
                break
        self._plans[trial.number] = plan
        self._see(trial)
        return plan

    def _claim(self, trial: FrozenTrial, params: Params, given: Params) -> bool:
        """Tell other jobs of the point, and then return whether none of them has taken it too.

        Of two jobs that do this at once, at least one sees the other's point.
        """
        latest, storage = self.points.latest, internals.storage_of(self.study)
        may_meet = all(count_of(latest[name]) < math.inf for name in params if name in latest)
        if not may_meet or opening.kind_of(self.study) in opening.IN_MEMORY:
            return True
        was_open = self.points.is_open(params, given)
        # Optuna says what is wrong with a choice that cannot be stored.
        with contextlib.suppress(TypeError):
            storage.set_trial_system_attr(internals.trial_id(trial), PLAN_ATTR, dict(params))
        if isinstance(storage, Buffer):
            storage.try_refresh(_CLAIM_SECONDS)
        self.catch_up(trial.number)
        return not was_open or self.points.is_open(params, given)

    def _see(self, trial: FrozenTrial) -> None:
        number, is_running = trial.number, not trial.state.is_finished()
        asked, params = trial.distributions, trial.params
        if is_running:
            # Optuna goes on adding to a running trial's own dicts.
            asked, params = dict(asked), dict(params)
        for name in list(asked)[self._asked.pop(number, 0) :]:
            self.points.note(name, asked[name], params)
        if is_running:
            self._asked[number] = len(asked)
            plan = self._plans.get(number)
            planned = plan.params if plan else trial.system_attrs.get(PLAN_ATTR, {})
            params = {**planned, **self._fixed(trial), **params}
        else:
            self._finished.add(number)
            self._plans.pop(number, None)
        self.take_in(trial, Point(params, asked, is_running, ends.has_failed_by_itself(trial)))

    def _fixed(self, trial: FrozenTrial, but: str | None = None) -> dict[str, Any]:
        """The values that the trial was enqueued with, except choices that are gone."""
        latest = self.points.latest
        return {
            name: value
            for name, value in trial.system_attrs.get(FIXED_PARAMS_ATTR, {}).items()
            if name != but
            if name not in latest or not math.isnan(stored_number(value, latest[name]))
        }


class PlanningSampler(BaseSampler):
    """It answers each suggestion by itself, since only then is the parameter's range known."""

    def __init__(self, seed: int | None = None) -> None:
        advice = "Pass None for a search that differs each time."
        self._seed = None if seed is None else check_count("seed", seed, 0, advice=advice)
        self._lock = threading.Lock()
        self._planner: Planner | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_lock", "_planner")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock(), _planner=None)

    def reseed_rng(self) -> None:
        self._seed = None

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return {}

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        trial = internals.copy_of(trial)
        for name, distribution in search_space.items():
            value = self.sample_independent(study, trial, name, distribution)
            trial.params = trial.params | {name: value}
            trial.distributions = trial.distributions | {name: distribution}
        return {name: trial.params[name] for name in search_space}

    def sample_independent(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        with self._planner_for(study) as planner:
            return planner.value_for(trial, param_name, param_distribution, self._seed)

    @abc.abstractmethod
    def _new_planner(self, study: optuna.Study) -> Planner: ...

    @contextlib.contextmanager
    def _planner_for(self, study: optuna.Study) -> Iterator[Planner]:
        study = internals.unfiltered(study)
        with self._lock:
            # If an error interrupts an update, the next call starts afresh.
            planner, self._planner = self._planner, None
            if planner is None or planner.study is not study:
                planner = self._new_planner(study)
            yield planner
            self._planner = planner
