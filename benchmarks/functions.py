"""Objectives that report nothing, under `CurveSampler` and under Optuna's TPE.

Each function's optimum is moved to a random place, which is the same for both samplers.
"""

import itertools
import math
import multiprocessing
import statistics

import numpy as np
import optuna

import optuna_mn

SEEDS, PARAMETERS, TRIALS = range(6), (2, 5, 10, 20), (20, 50, 100, 400)
SAMPLERS = (optuna.samplers.TPESampler, optuna_mn.CurveSampler)
# A value below this is as good as the optimum, so that more digits win nothing.
SOLVED = 1e-3


def bowl(x):
    return (x**2).sum()


def narrow_bowl(x):
    return (np.logspace(0, -3, len(x)) * x**2).sum()


def rosenbrock(x):
    x = x / 2.5 + 1
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def rastrigin(x):
    return (x**2 + 10 - 10 * np.cos(2 * np.pi * x)).sum()


def ackley(x):
    x = 6 * x
    ripples = np.exp(np.cos(2 * np.pi * x).mean())
    return 20 + np.e - 20 * np.exp(-0.2 * np.sqrt((x**2).mean())) - ripples


def stairs(x):
    return (np.abs(np.rint(x)) + np.sin(3 * x) ** 2).sum()


FUNCTIONS = {"smooth": (bowl, narrow_bowl, rosenbrock), "rugged": (rastrigin, ackley, stairs)}


def best_values(sampler, function, parameters, seed):
    optimum = np.random.default_rng([seed, parameters]).uniform(-4, 4, parameters)

    def objective(trial):
        x = np.array([trial.suggest_float(f"x{index}", -5, 5) for index in range(parameters)])
        return float(function(x - optimum))

    study = optuna.create_study(sampler=sampler(seed=seed))
    study.optimize(objective, max(TRIALS))
    values = [trial.value for trial in study.get_trials(deepcopy=False)]
    return [max(SOLVED, min(values[:count])) for count in TRIALS]


def hypervolume(sampler, parameters, seed, trials=100):
    """The area that the front of ZDT1, with its optimum inside the ranges, takes of a box."""
    optimum = np.random.default_rng([seed, parameters]).uniform(0.1, 0.9, parameters - 1)

    def objective(trial):
        first, *rest = (trial.suggest_float(f"x{index}", 0, 1) for index in range(parameters))
        distance = 1 + 9 * np.abs(rest - optimum).mean()
        return first, distance * (1 - math.sqrt(first / distance))

    study = optuna.create_study(directions=["minimize"] * 2, sampler=sampler(seed=seed))
    study.optimize(objective, trials)
    front = [*sorted(trial.values for trial in study.best_trials), [1, 0]]
    return sum((b[0] - a[0]) * max(0, 2 - a[1]) for a, b in itertools.pairwise(front))


def failed_share(sampler, objectives, seed):
    """Of 100 late trials. A third of this space fails, and the best values lie beside that part."""

    def objective(trial):
        width = trial.suggest_int("width", 64, 4096, log=True)
        batch = trial.suggest_int("batch", 8, 512, log=True)
        lr = trial.suggest_float("lr", 1e-5, 1, log=True)
        if width * batch > 200_000 or lr > 0.1:
            raise MemoryError
        loss = 0.1 * (math.log10(lr) + 1.5) ** 2 + 5 / math.sqrt(width) + 0.5 / math.sqrt(batch)
        return [loss, 1 / batch][:objectives]

    study = optuna.create_study(directions=["minimize"] * objectives, sampler=sampler(seed=seed))
    study.optimize(objective, 150, catch=MemoryError)
    return statistics.fmean(trial.state.name == "FAIL" for trial in study.trials[50:])


def main(pool):
    def means(measure, sampler, *cases, mean=np.mean):
        return mean(pool.starmap(measure, itertools.product([sampler], *cases, SEEDS)))

    def geometric_means(rows):
        return np.exp(np.log(rows).mean(axis=0))

    print(f"| TPE's best value ÷ ours | {' | '.join(f'{count} trials' for count in TRIALS)} |")
    print("|---|" + "--:|" * len(TRIALS))
    for (kind, functions), count in itertools.product(FUNCTIONS.items(), PARAMETERS):
        theirs, ours = (
            means(best_values, each, functions, [count], mean=geometric_means) for each in SAMPLERS
        )
        cells = " | ".join(f"{ratio:.2f}" for ratio in theirs / ours)
        print(f"| {kind.capitalize()}, {count} parameters | {cells} |", flush=True)
    for count in PARAMETERS:
        theirs, ours = (means(hypervolume, each, [count]) for each in SAMPLERS)
        print(f"Two objectives, {count} parameters: {ours / theirs:.2f} times TPE's hypervolume")
    for count in (1, 2):
        samplers = (optuna.samplers.RandomSampler, *SAMPLERS)
        shares = [means(failed_share, each, [count]) for each in samplers]
        print(
            "Failed, {} objective(s): random {:.0%}, TPE {:.0%}, ours {:.0%}".format(count, *shares)
        )


if __name__ == "__main__":
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with multiprocessing.Pool() as pool:
        main(pool)
