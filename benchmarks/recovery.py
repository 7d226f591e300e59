"""Seconds from one rank's crash to the next trial's start, for trials of two ranks.

recovery.py ours|ray|ray-reuse. Ray must be run in a network namespace that has only loopback.
"""

import os
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

CRASHES = 3
folder = Path(tempfile.mkdtemp(dir=".")).absolute()


def train(number, rank):
    (folder / f"start-{number}-{rank}").write_text(str(time.time()))
    time.sleep(0.5)
    if number < CRASHES and rank == 1:
        (folder / f"crash-{number}").write_text(str(time.time()))
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(600 * (number < CRASHES))
    return 0


def ours():
    import optuna_mn

    study = optuna_mn.create_study(comm=optuna_mn.Cluster("mpi", ranks=2), max_retries=0)
    began = time.time()
    study.optimize(lambda trial, comm: train(trial.number, comm.rank), CRASHES + 1)
    print("cold", started(0) - began)


def with_ray(reuse_actors):
    """Ray Tune runs a trial of several ranks as a Ray Train run inside a trainable."""
    os.environ["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = "0.01"
    import ray
    import ray.train
    import ray.tune
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    def on_each_rank(config):
        train(config["number"], ray.train.get_context().get_world_rank())

    def trainable(config):
        DataParallelTrainer(
            on_each_rank,
            train_loop_config=config,
            scaling_config=ray.train.ScalingConfig(num_workers=2),
            run_config=ray.train.RunConfig(str(config["number"]), str(folder / "train")),
        ).fit()

    ray.init(num_cpus=4, include_dashboard=False, _node_ip_address="127.0.0.1")
    ray.tune.Tuner(
        trainable,
        param_space={"number": ray.tune.grid_search(list(range(CRASHES + 1)))},
        tune_config=ray.tune.TuneConfig(max_concurrent_trials=1, reuse_actors=reuse_actors),
        run_config=ray.tune.RunConfig(storage_path=str(folder / "tune"), verbose=0),
    ).fit()
    ray.shutdown()


def started(number):
    return max(float(path.read_text()) for path in folder.glob(f"start-{number}-*"))


ours() if sys.argv[1] == "ours" else with_ray(sys.argv[1] == "ray-reuse")
gaps = [started(n + 1) - float((folder / f"crash-{n}").read_text()) for n in range(CRASHES)]
print("result", statistics.median(gaps))
