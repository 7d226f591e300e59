"""Run several two-rank trials at once. More jobs may join the same study at any time.

export STORAGE=postgresql://user:password@host/optuna
mpiexec -n 4 python -m mpi4py examples/postgresql_groups.py
"""

import os

import numpy as np

import optuna_mn

rng = np.random.default_rng(0)
x = rng.normal(size=(300, 100))
data = np.column_stack([x, x @ rng.normal(size=100) + rng.normal(scale=5, size=300)])
train, validation = data[:150], data[150:]


def objective(trial, comm):  # `comm` spans this trial's two ranks
    penalty = trial.suggest_float("penalty", 1e-2, 1e3, log=True)
    mine = np.asarray(optuna_mn.shard(train, comm))
    moments = comm.allreduce(mine[:, :-1].T @ mine)
    weights = np.linalg.solve(moments[:, :-1] + penalty * np.eye(100), moments[:, -1])
    held_out = np.asarray(optuna_mn.shard(validation, comm))
    errors = held_out[:, :-1] @ weights - held_out[:, -1]
    return optuna_mn.mean(np.mean(errors**2), comm, weight=len(held_out))


study = optuna_mn.create_study(
    study_name="ridge", storage=os.environ["STORAGE"], load_if_exists=True, ranks_per_trial=2
)
study.optimize(objective, n_trials=40, show_progress_bar=True)  # 40 for the job as a whole
if study.rank == 0:
    print(f"Best loss {study.best_value:.2f} with {study.best_params}")
