"""5,000 trials of which half fail, then 3,000 calls of `optimize`. Exits non-zero on a leak.

The study itself grows with its trials, so it is replaced every 100.
"""

import gc
import tempfile
import threading

import optuna
import psutil
from mpi4py import MPI

import optuna_mn

ALLOWED_GROWTH_MB = 5
world = MPI.COMM_WORLD


def objective(trial, comm):
    model = bytearray(b"x") * 1_000_000
    x = trial.suggest_float("x", 0, 1)
    if trial.number % 2 and trial.number // 2 % comm.size == comm.rank:
        raise MemoryError(len(model))
    return comm.allreduce(x)


def census():
    gc.collect()
    process, spare = psutil.Process(), [world.Dup() for _ in range(64)]
    # A leaked communicator takes a handle, so new ones get higher numbers.
    handle = max(comm.py2f() for comm in spare)
    for comm in spare:
        comm.Free()
    threads = max(threading.active_count(), process.num_threads())
    return process.memory_info().rss / 1e6, threads, process.num_fds(), handle


def soak(label, studies, calls, trials):
    counts = []
    for _ in range(studies):
        with tempfile.TemporaryDirectory() as folder:
            storage = f"sqlite:///{folder}/soak.db"
            study = optuna_mn.create_study(storage=storage, sampler=optuna.samplers.RandomSampler())
            for _ in range(calls):
                study.optimize(objective, trials, catch=MemoryError)
            assert [t.state.name for t in study.trials] == ["COMPLETE", "FAIL"] * 50
            del study
            counts.append(census())
    # The first fifth warms caches up.
    (memory, *before), (last_memory, *after) = counts[studies // 5], counts[-1]
    print(
        f"{label}, rank {world.rank}: {memory:.0f} -> {last_memory:.0f} MB; threads, descriptors "
        f"and highest communicator {before} -> {after}",
        flush=True,
    )
    assert last_memory - memory < ALLOWED_GROWTH_MB
    assert after == before


optuna.logging.set_verbosity(optuna.logging.ERROR)
# Spares the collection after each failure a walk over the imported modules.
gc.freeze()
soak("5,000 trials", studies=50, calls=1, trials=100)
soak("3,000 calls", studies=30, calls=100, trials=1)
