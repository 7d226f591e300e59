"""What a restart costs a trial of two ranks that trains with DDP and AdamW, in seconds.

recovery.py cold|crash|growth|fresh|ray|ray-reuse. The first is the time from the call of `optimize`
to the first step, with nothing preloaded. The others are medians of the time from one set of
workers to the next one's first step. Ray must be run in a network namespace with only loopback.
"""

import os
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 5
case, folder = sys.argv[1], Path(tempfile.mkdtemp(dir=".")).absolute()


def note(event):
    (folder / f"{event}-{os.getpid()}").write_text(str(time.time()))


def times(event):
    return [float(path.read_text()) for path in folder.glob(f"{event}-*")]


def first_step(number):
    import torch

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(32, 64)).square().mean().backward()
    optimizer.step()
    note(f"step-{number}")


def crashing(number, rank):
    first_step(number)
    time.sleep(0.5)
    if number < ROUNDS and rank == 1:
        note(f"end-{number}")
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(600 * (number < ROUNDS))
    return 0


def restarting(trial, comm):
    # A search would give up after five crashes, if no trial had ever reported.
    trial.report(0, 0)
    if case == "crash":
        return crashing(trial.number, comm.rank())
    first_step(trial.number)
    time.sleep(0.5)
    note(f"end-{trial.number}")
    return 0


def growing(trial, comm):
    """It starts on one rank. Its time runs from the call that tells it to grow."""
    first_step(comm.size() - 1)
    for epoch in range(100 * (comm.size() == 1)):
        time.sleep(1)
        trial.report(0, epoch)
        for earlier in folder.glob("end-0-*"):
            earlier.unlink()
        note("end-0")
        trial.should_prune()
    return 0


def search(objective, trials, reuse_workers=True, **options):
    import optuna_mn

    preload = case != "cold"
    cluster = optuna_mn.Cluster("torch", ranks=2, reuse_workers=reuse_workers, preload=preload)
    study = optuna_mn.create_study(comm=cluster, max_retries=0, **options)
    began = time.time()
    study.optimize(objective, trials)
    return max(times("step-0")) - began


def gap(number):
    """From the end of one trial, or size, until every rank of the next has made its step."""
    steps = times(f"step-{number + 1}")
    assert len(steps) == 2, steps
    return max(steps) - max(times(f"end-{number}"))


def with_growth():
    """A search grows its last trial once, so each round is a search."""
    for _ in range(ROUNDS):
        search(growing, 1, ranks_per_trial=1, grow_to=2, checkpoint_dir=".")
        yield gap(0)
        for path in folder.iterdir():
            path.unlink()


def with_ray(reuse_actors):
    """Ray Tune runs a trial of several ranks as a Ray Train run inside a trainable."""
    os.environ["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = "0.01"
    import ray
    import ray.train
    import ray.tune
    from ray.train.torch import TorchTrainer

    def on_each_rank(config):
        crashing(config["number"], ray.train.get_context().get_world_rank())

    def trainable(config):
        TorchTrainer(
            on_each_rank,
            train_loop_config=config,
            scaling_config=ray.train.ScalingConfig(num_workers=2),
            run_config=ray.train.RunConfig(str(config["number"]), str(folder / "train")),
        ).fit()

    ray.init(num_cpus=4, include_dashboard=False, _node_ip_address="127.0.0.1")
    ray.tune.Tuner(
        trainable,
        param_space={"number": ray.tune.grid_search(list(range(ROUNDS + 1)))},
        tune_config=ray.tune.TuneConfig(max_concurrent_trials=1, reuse_actors=reuse_actors),
        run_config=ray.tune.RunConfig(storage_path=str(folder / "tune"), verbose=0),
    ).fit()
    ray.shutdown()


def measure():
    if case == "cold":
        return [search(restarting, 1)]
    if case == "growth":
        return with_growth()
    if case.startswith("ray"):
        with_ray(case == "ray-reuse")
    else:
        search(restarting, ROUNDS + 1, reuse_workers=case == "crash")
    return [gap(number) for number in range(ROUNDS)]


print("result", statistics.median(measure()))
