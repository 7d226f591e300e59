"""`gather` of an array against a bare `Allgatherv` into a new array."""

import statistics
import time
import tracemalloc

import numpy as np
from mpi4py import MPI

import optuna_mn

comm = MPI.COMM_WORLD


def bare(part):
    whole = np.empty(comm.size * len(part))
    comm.Allgatherv(part, [whole, [len(part)] * comm.size])


def ours(part):
    optuna_mn.gather(part, comm)


def milliseconds(function, part):
    comm.Barrier()
    start = time.perf_counter()
    function(part)
    return 1000 * (time.perf_counter() - start)


for megabytes in (10, 30, 100):
    part = np.ones(megabytes * 10**6 // 8 // comm.size)
    pairs = [(milliseconds(bare, part), milliseconds(ours, part)) for _ in range(21)]
    plain, gathered = map(statistics.median, zip(*pairs, strict=True))
    tracemalloc.start()
    ours(part)
    peak = tracemalloc.get_traced_memory()[1] / 10**6
    tracemalloc.stop()
    if comm.rank == 0:
        ratio = gathered / plain
        print(
            f"gather of {megabytes} MB: {gathered:.1f} ms, {ratio:.2f} x bare, peak {peak:.1f} MB"
        )
