"""Tune a linear model that all ranks train together.

mpiexec -n 2 python -m mpi4py examples/quickstart.py
"""

import numpy as np
import optuna

import optuna_mn

rng = np.random.default_rng(0)
x = rng.normal(size=(1000, 8))
data = np.column_stack([x, x @ rng.normal(size=8) + rng.normal(scale=0.1, size=1000)])
train, validation = data[:800], data[800:]


def objective(trial, comm):  # runs on every rank
    lr = trial.suggest_float("lr", 1e-3, 0.5, log=True)  # the same value everywhere
    mine = np.asarray(optuna_mn.shard(train, comm))
    held_out = np.asarray(optuna_mn.shard(validation, comm))
    weights = np.zeros(8)
    for epoch in range(20):
        gradient = mine[:, :-1].T @ (mine[:, :-1] @ weights - mine[:, -1])
        weights -= lr * comm.allreduce(gradient) / len(train)
        errors = held_out[:, :-1] @ weights - held_out[:, -1]
        loss = optuna_mn.mean(np.mean(errors**2), comm, weight=len(held_out))
        trial.report(loss, epoch)
        if trial.should_prune():
            raise optuna.TrialPruned
    return loss


study = optuna_mn.create_study(
    study_name="quickstart",
    storage="sqlite:///quickstart.db",
    sampler=optuna_mn.CurveSampler(seed=0),
    load_if_exists=True,
)
study.optimize(objective, n_trials=20)
if study.rank == 0:
    print(f"Best loss {study.best_value:.4f} with {study.best_params}")
