"""One run of the reference trial. Rank 0 prints its idle milliseconds per trial.

reference_trial.py CONTENDER STORAGE TRIALS EPOCHS PRIOR_TRIALS
"""

import gc
import os
import random
import runpy
import sys
import time
import uuid
from pathlib import Path

import optuna

EPOCH = 0.02
NAMES = [f"x{index}" for index in range(10)]

contender, url = sys.argv[1:3]
trials, epochs, prior_trials = map(int, sys.argv[3:])
trained = 0.0


def objective(trial, comm=None):
    global trained
    loss = sum(trial.suggest_float(name, -1, 1) ** 2 for name in NAMES)
    for epoch in range(epochs):
        start = time.perf_counter()
        time.sleep(EPOCH)
        trained += time.perf_counter() - start
        trial.report(loss + 1 / (epoch + 1), epoch)
        # The answer is ignored, so that every trial does the same work.
        trial.should_prune()
    return loss


def in_a_worker(trial, comm):
    """The first rank measures from its first trial's start to the start of one more."""
    global began
    if trial.number == 0:
        gc.collect()
        began = time.perf_counter()
    if trial.number == trials:
        trial.set_user_attr("idle", 1000 * (time.perf_counter() - began - trained) / trials)
    return objective(trial)


class Broadcasting:
    """The least that two ranks can do: plain Optuna on rank 0, and two collectives a call."""

    def __init__(self, comm, trial=None):
        self._comm, self._trial = comm, trial

    def __getattr__(self, method):
        def call(*args):
            self._comm.Barrier()
            return self._comm.bcast(self._trial and getattr(self._trial, method)(*args))

        return call


def plain_study(name):
    storage = url
    if url == "memory":
        storage = None
    elif url.endswith(".log"):
        storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(url))
    sampler, pruner = optuna.samplers.TPESampler(seed=0), optuna.pruners.MedianPruner()
    arguments = {"study_name": name, "storage": storage, "sampler": sampler, "pruner": pruner}
    return arguments | {"load_if_exists": True}


def fill(study):
    rng = random.Random(0)
    space = dict.fromkeys(NAMES, optuna.distributions.FloatDistribution(-1, 1))
    for _ in range(prior_trials):
        params = {name: rng.uniform(-1, 1) for name in NAMES}
        loss = sum(x**2 for x in params.values())
        reports = {epoch: loss + 1 / (epoch + 1) for epoch in range(epochs)}
        trial = {"params": params, "distributions": space, "intermediate_values": reports}
        study.add_trial(optuna.create_trial(value=loss, **trial))


def prepare():
    """This process's rank, and the call to be timed."""
    name = str(uuid.uuid4())
    if contender == "plain":
        study = optuna.create_study(**plain_study(name))
        fill(study)
        return 0, lambda: study.optimize(objective, trials)

    if contender == "bare":
        from mpi4py.MPI import COMM_WORLD

        def shared(trial):
            return objective(Broadcasting(COMM_WORLD, trial))

        if COMM_WORLD.rank != 0:
            return 1, lambda: [shared(None) for _ in range(trials)]
        study = optuna.create_study(**plain_study(name))
        return 0, lambda: study.optimize(shared, trials)

    if contender == "old":
        # Only the bridge that lets Chainer import: this environment has no optuna-mn.
        runpy.run_path(f"{Path(__file__).parents[1]}/optuna_mn/chainer/_compat.py")
        import chainermn
        from optuna_integration import ChainerMNStudy

        comm = chainermn.create_communicator("naive")
        if comm.rank == 0:
            fill(optuna.create_study(**plain_study(name)))
        study = ChainerMNStudy(optuna.create_study(**plain_study(comm.mpi_comm.bcast(name))), comm)
        return comm.rank, lambda: study.optimize(objective, trials)

    if contender == "TorchDistributedTrial":
        import torch.distributed as dist
        from optuna_integration import TorchDistributedTrial

        def shared(trial):
            return objective(TorchDistributedTrial(trial))

        dist.init_process_group("gloo")
        if dist.get_rank() != 0:
            return 1, lambda: [shared(None) for _ in range(trials)]
        study = optuna.create_study(**plain_study(name))
        return 0, lambda: study.optimize(shared, trials)

    import optuna_mn

    if contender == "cluster":
        study = optuna_mn.create_study(**plain_study(name), comm=optuna_mn.Cluster("mpi", ranks=2))
        gc.collect()
        study.optimize(in_a_worker, trials + 1)
        print("result", study.trials[-1].user_attrs["idle"])
        sys.exit()

    comm = None
    if contender == "ours-torch":
        import optuna_mn.torch

        comm = optuna_mn.torch.world()
    study = optuna_mn.create_study(**plain_study(name), comm=comm)
    fill(study)
    return study.rank, lambda: study.optimize(objective, trials)


optuna.logging.set_verbosity(optuna.logging.WARNING)
rank, search = prepare()
# The imports leave a full collection due, which would otherwise land in some runs and not others.
gc.collect()
began = time.perf_counter()
search()
if rank == 0:
    print("result", 1000 * (time.perf_counter() - began - trained) / trials)
if contender == "TorchDistributedTrial":
    # It keeps a group of its own, whose threads sometimes abort an ordinary exit.
    sys.stdout.flush()
    sys.modules["torch.distributed"].barrier()
    os._exit(0)
