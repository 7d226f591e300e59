"""The most memory that a rank takes beside a study of long trials: rank_memory.py MODE TRIALS."""

import random
import sys

import optuna

import optuna_mn

REPORTS = 1000


def peak_megabytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def objective(trial, comm):
    peaks = comm.allgather(peak_megabytes())
    # In a job, rank 0 holds the study itself.
    return max(peaks if mode == "cluster" else peaks[1:])


def filled(trials):
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler())
    for _ in range(trials):
        curve = {step: random.random() for step in range(REPORTS)}
        study.add_trial(optuna.create_trial(value=0, intermediate_values=curve))
    return study


mode, trials = sys.argv[1], int(sys.argv[2])
if mode == "cluster":
    study = optuna_mn.MultiNodeStudy(filled(trials), optuna_mn.Cluster("mpi", ranks=2))
else:
    from mpi4py import MPI

    study = optuna_mn.MultiNodeStudy(filled(trials) if MPI.COMM_WORLD.rank == 0 else None)
study.optimize(objective, 2)
if study.rank == 0:
    print("result", study.delegate.get_trials(deepcopy=False)[-1].value)
