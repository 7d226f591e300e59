"""What the check-in adds to a collective, and what a waiting rank burns."""

import statistics
import time

import numpy as np
import optuna
from mpi4py import MPI

import optuna_mn


def microseconds(comm, data, repeats):
    out = np.empty_like(data)
    start = time.perf_counter()
    for _ in range(repeats):
        comm.Allreduce(data, out)
    return 1e6 * (time.perf_counter() - start) / repeats


def objective(trial, comm):
    bare = MPI.Intracomm(comm)
    for label, size, repeats in (("8 bytes", 1, 2000), ("4 MB", 500_000, 30)):
        data = np.ones(size)
        pairs = [[microseconds(c, data, repeats) for c in (bare, comm)] for _ in range(31)]
        added = statistics.median(guarded - plain for plain, guarded in pairs)
        plain = statistics.median(plain for plain, _ in pairs)
        if comm.rank == 0:
            print(
                f"Allreduce of {label}: {plain:.1f} µs bare, {added:+.1f} µs ({added / plain:+.1%})"
            )

    wall, cpu = time.perf_counter(), time.process_time()
    time.sleep(5 * (comm.rank == 0))
    trial.should_prune()
    if comm.rank == 1:
        share = (time.process_time() - cpu) / (time.perf_counter() - wall)
        print(f"A rank waiting at a step, with its threads: {share:.1%} of a core")
    return 0


optuna.logging.set_verbosity(optuna.logging.WARNING)
optuna_mn.create_study().optimize(objective, 1)
