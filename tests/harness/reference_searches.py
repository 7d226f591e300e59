"""Seeded searches whose trials are compared with plain Optuna's."""

import optuna
from optuna import pruners, samplers

CHOICES = [None, True, 0.25, "größe-大"]


def mixed(trial, comm=None):
    x = trial.suggest_float("x", 1e-5, 1.0, log=True)
    huge = trial.suggest_int("huge", 0, 2**40)
    choice = trial.suggest_categorical("choice", CHOICES)
    if choice is None:
        x += trial.suggest_float("extra", 0, 1, step=0.25)
    trial.set_user_attr("types", [type(value).__name__ for value in (x, huge, choice)])
    for step in range(9):
        trial.report(x + huge / 2**40 / (step + 1), step)
        if trial.should_prune():
            raise optuna.TrialPruned
    return x + huge / 2**43


def on_a_grid(trial, comm=None):
    return trial.suggest_int("a", 0, 2) + len(str(trial.suggest_categorical("b", CHOICES)))


def two_objectives(trial, comm=None):
    x, y = trial.suggest_float("x", 0, 1), trial.suggest_float("y", 0, 1)
    trial.set_constraint("sum", x + y - 1.2)
    return x, (1 - x) * y


def tpe():
    return samplers.TPESampler(seed=1, n_startup_trials=4)


SEARCHES = {
    "tpe-median": (mixed, lambda: (tpe(), pruners.MedianPruner(2))),
    "random-halving": (
        mixed,
        lambda: (samplers.RandomSampler(2), pruners.SuccessiveHalvingPruner()),
    ),
    "tpe-hyperband": (mixed, lambda: (tpe(), pruners.HyperbandPruner(1, 9))),
    "grid": (on_a_grid, lambda: (samplers.GridSampler({"a": [0, 1, 2], "b": CHOICES}, 3), None)),
    "brute-force": (on_a_grid, lambda: (samplers.BruteForceSampler(seed=4), None)),
    "qmc": (two_objectives, lambda: (samplers.QMCSampler(scramble=True, seed=5), None)),
    "nsga2": (two_objectives, lambda: (samplers.NSGAIISampler(population_size=4, seed=6), None)),
    "tpe-constrained": (two_objectives, lambda: (tpe(), None)),
}
