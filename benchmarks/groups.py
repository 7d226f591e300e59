"""Trials per second with groups of two ranks, on trials that sleep for about two seconds.

groups.py STORAGE TRIALS
"""

import sys
import time

import optuna

import optuna_mn


def objective(trial, comm):
    x = trial.suggest_float("x", 0, 1)
    for epoch in range(10):
        time.sleep(0.2)
        trial.report(x, epoch)
        trial.should_prune()
    return x


optuna.logging.set_verbosity(optuna.logging.WARNING)
study = optuna_mn.create_study(storage=sys.argv[1], ranks_per_trial=2)
start = time.perf_counter()
study.optimize(objective, int(sys.argv[2]))
if study.rank == 0:
    print("result", len(study.trials) / (time.perf_counter() - start))
