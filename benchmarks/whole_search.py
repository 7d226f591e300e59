"""One whole search on 8 slots. An epoch is one step of a small torch model, and then a sleep.

whole_search.py job|cluster|growth|ray SEED EPOCH_SECONDS asynchronous|synchronous torch|mpi, in an
empty folder. With mpi there is no model. Every contender gets the same 50 trials, in the same
order, and prunes them at the same epochs. Each epoch adds a line to the file `epochs`.
"""

import math
import os
import random
import signal
import sys
import time
from pathlib import Path

SLOTS, TRIALS, EPOCHS, RUNGS = 8, 50, 27, (1, 3, 9)
EFFICIENCY = 0.85

contender, seed, epoch_seconds = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
framework = sys.argv[5]
rng, folder = random.Random(seed), Path().absolute()
QUALITY = [rng.random() for _ in range(TRIALS)]
CRASHING = rng.sample(range(TRIALS), 3)


def last_epochs(is_asynchronous):
    """Where successive halving ends each trial. At each rung, the best third go on.

    Asynchronous halving, as in Optuna's pruner, knows only the trials so far. It is worked out
    beforehand, since otherwise the contenders' timing changes their work by up to a half.
    """
    last, alive = [EPOCHS] * TRIALS, list(range(TRIALS))
    for rung in RUNGS:
        for place, index in enumerate(alive):
            known = alive[: place + 1] if is_asynchronous else alive
            if sum(QUALITY[other] < QUALITY[index] for other in known) >= max(1, len(known) // 3):
                last[index] = rung
        alive = [index for index in alive if last[index] > rung]
    return last


LAST_EPOCH = last_epochs(sys.argv[4] == "asynchronous")


def epochs_done(index):
    checkpoint = folder / f"checkpoint-{index}"
    return int(checkpoint.read_text()) if checkpoint.exists() else 0


def make_step():
    import torch

    model = torch.nn.Linear(64, 1)
    # Ray gives a trial of one rank no process group.
    if torch.distributed.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        model(torch.randn(32, 64)).square().mean().backward()
        optimizer.step()

    return step


def train(index, ranks, rank):
    """Yield each epoch and its loss, from the trial's checkpoint on. Only the sleep counts."""
    step = make_step() if framework == "torch" else lambda: None
    checkpoint = folder / f"checkpoint-{index}"
    for epoch in range(epochs_done(index) + 1, LAST_EPOCH[index] + 1):
        step()
        seconds = epoch_seconds / ranks / EFFICIENCY ** math.log2(ranks)
        if index in CRASHING and not (folder / f"crashed-{index}").exists():
            time.sleep(seconds / 2)
            (folder / f"crashed-{index}").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(seconds)
        if rank == 0:
            checkpoint.with_suffix(".new").write_text(str(epoch))
            checkpoint.with_suffix(".new").replace(checkpoint)
            with open(folder / "epochs", "a") as file:
                print(index, ranks, seconds, time.time(), file=file)
        yield epoch, QUALITY[index] + 1 / epoch


def is_pruned(index, epoch):
    return epoch == LAST_EPOCH[index] < EPOCHS


def with_optuna_mn():
    import optuna

    import optuna_mn

    class Halving(optuna.pruners.BasePruner):
        def prune(self, study, trial):
            return is_pruned(trial.params["index"], trial.last_step)

    class InOrder(optuna.samplers.RandomSampler):
        def sample_independent(self, study, trial, name, distribution):
            earlier = study.get_trials(deepcopy=False)[: trial.number]
            return sum("retry_history" not in each.system_attrs for each in earlier)

    def objective(trial, comm):
        index = trial.suggest_int("index", 0, TRIALS - 1)
        place = (comm.size(), comm.rank()) if framework == "torch" else (comm.size, comm.rank)
        for epoch, loss in train(index, *place):
            trial.report(loss, epoch)
            if trial.should_prune():
                raise optuna.TrialPruned
        return QUALITY[index]

    if contender == "job":
        from optuna_mn.torch import world

    study = optuna_mn.create_study(
        study_name=contender,
        storage="sqlite:///search.db",
        load_if_exists=True,
        sampler=InOrder(),
        pruner=Halving(),
        comm=world() if contender == "job" else optuna_mn.Cluster(framework, ranks=SLOTS),
        ranks_per_trial=1,
        grow_to=SLOTS if contender == "growth" else None,
        checkpoint_dir="checkpoints",
        # A job that is submitted again then finds its lost trials after 5 s, not after 150.
        heartbeat_interval=1,
    )
    study.optimize(objective, total_trials=TRIALS)


def with_ray():
    import ray
    import ray.tune

    def trainable(config):
        for epoch, loss in train(config["index"], 1, 0):
            ray.tune.report({"loss": loss})
            if is_pruned(config["index"], epoch):
                return

    ray.init(num_cpus=SLOTS, include_dashboard=False, _node_ip_address="127.0.0.1")
    retry = ray.tune.FailureConfig(max_failures=1)
    ray.tune.Tuner(
        trainable,
        param_space={"index": ray.tune.grid_search(list(range(TRIALS)))},
        tune_config=ray.tune.TuneConfig(reuse_actors=True),
        run_config=ray.tune.RunConfig(storage_path=str(folder), failure_config=retry, verbose=0),
    ).fit()
    ray.shutdown()


with_ray() if contender == "ray" else with_optuna_mn()
