"""The sampler of ``optuna-mn run --sampler grid``."""

from __future__ import annotations

from collections.abc import Mapping

import optuna
from optuna.trial import FrozenTrial, TrialState

from optuna_mn._sampling.planning import Planner, PlanningSampler
from optuna_mn._sampling.points import Condition, Distributions, Point, Points


class Grid(PlanningSampler):
    """Tries the points of `space` that the study lacks, in a random order.

    A point that had failed before this sampler first saw the study is tried once more. A
    parameter with one of the `conditions` is only in the points that meet it.
    """

    def __init__(
        self,
        space: Distributions,
        seed: int | None = None,
        conditions: Mapping[str, Condition] | None = None,
    ) -> None:
        super().__init__(seed)
        self._space = space
        self._conditions = conditions

    def points_left(self, study: optuna.Study) -> float:
        """It may be too low, but is above 0 as long as any point is left."""
        with self._planner_for(study) as planner:
            planner.catch_up()
            return max(0, planner.points.room())

    def _new_planner(self, study: optuna.Study) -> Planner:
        return _GridPlanner(study, Points(self._space, self._conditions))


class _GridPlanner(Planner):
    def __init__(self, study: optuna.Study, points: Points) -> None:
        super().__init__(study, points)
        failed = study.get_trials(deepcopy=False, states=[TrialState.FAIL])
        self._failed_before = {trial.number for trial in failed}

    def take_in(self, trial: FrozenTrial, point: Point) -> None:
        self.points.put(trial.number, None if trial.number in self._failed_before else point)
