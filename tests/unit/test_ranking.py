"""The Pareto front, as it is kept up to date trial by trial."""

import math
import random

import optuna
import pytest

from optuna_mn._sampling.ranking import Ranking


@pytest.mark.parametrize("seed", range(3))
def test_the_front_is_optunas_own_with_ties_infinity_and_constraints(seed):
    rng, study = random.Random(seed), optuna.create_study(directions=["minimize", "maximize"] * 2)
    ranking = Ranking(5, study.directions)
    for number in range(60):
        (trial := study.ask()).set_constraint("c", 1 if number < 5 else rng.choice([-1, 0, 1]))
        ranking.add(study.tell(trial, [rng.choice([0, 1, 2, math.inf]) for _ in range(4)]))

        if front := {trial.number for trial in study.best_trials}:
            assert set(ranking.numbers()) == front
    assert front
