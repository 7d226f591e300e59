"""Seconds for one trial of 24 two-second epochs among five of one epoch, on 4 slots.

long_tail.py [GROW_TO]
"""

import sys
import tempfile
import time

import optuna

import optuna_mn


def objective(trial, comm):
    done = trial.checkpoint_dir / "epochs"
    first = len(done.read_text()) if done.exists() else 0
    for epoch in range(first, 1 if trial.number else 24):
        time.sleep(2 / comm.size)
        if comm.rank == 0:
            with done.open("a") as file:
                file.write(".")
        trial.report(0, epoch)
        trial.should_prune()
    return len(done.read_text())


began = time.perf_counter()
study = optuna_mn.create_study(
    comm=optuna_mn.Cluster("mpi", ranks=4),
    pruner=optuna.pruners.NopPruner(),
    ranks_per_trial=1,
    grow_to=int(sys.argv[1]) if sys.argv[1:] else None,
    checkpoint_dir=tempfile.mkdtemp(dir="."),
)
study.optimize(objective, 6)
assert [trial.value for trial in study.trials] == [24, 1, 1, 1, 1, 1], "An epoch ran twice."
print("result", time.perf_counter() - began)
