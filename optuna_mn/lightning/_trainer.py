"""The Trainer arguments that confine it to one trial."""

from __future__ import annotations

import signal
import threading
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import rank_zero_only

from optuna_mn._storage.checkpoints import study_folder
from optuna_mn._trial import MultiNodeTrial


def trainer_kwargs(trial: MultiNodeTrial) -> dict[str, Any]:
    """The ``Trainer`` arguments that run it on exactly the trial's ranks and devices.

    Local. The root folder is ``trial.checkpoint_dir``, or without one a folder of the trial's own
    under ``lightning_logs``, so no trial loads another's checkpoint.

    >>> trainer = Trainer(**trainer_kwargs(trial), max_epochs=10)
    """
    if not (isinstance(trial, MultiNodeTrial) and trial._comm is dist.group.WORLD is not None):
        raise ValueError(
            "Lightning trains on torch's default process group, which must be the trial's ranks. "
            "Create the study with `comm=optuna_mn.torch.world()`."
        )
    trial._leaves_cycles = True
    group, job_hosts = trial._transport, trial.study._parts.job.hosts
    host = group.hosts[group.rank]
    neighbours = [rank for rank, other in enumerate(group.hosts) if other == host]
    each = len(neighbours)
    # Lightning knows only equal nodes of consecutive ranks. Otherwise each rank poses as a node.
    if group.hosts != [name for name in dict.fromkeys(group.hosts) for _ in range(each)]:
        neighbours = [group.rank]
    devices: int | list[int] = len(neighbours)
    on_gpus = "nccl" in dist.get_backend()
    if on_gpus:
        local_ranks = [job_hosts[: group.first_rank + rank].count(host) for rank in neighbours]
        if max(local_ranks) >= torch.cuda.device_count():
            neighbours, local_ranks = [group.rank], [torch.cuda.current_device()]
        devices = local_ranks
    # Loggers and callbacks that are made before the Trainer read this too.
    rank_zero_only.rank = group.rank  # type: ignore[attr-defined]
    return {
        "accelerator": "cuda" if on_gpus else "cpu",
        "devices": devices,
        "num_nodes": group.size // len(neighbours),
        "strategy": _TrialStrategy(),
        "plugins": [_TrialEnvironment(group.rank, group.size, len(neighbours))],
        "default_root_dir": _root_folder(trial),
    }


def _root_folder(trial: MultiNodeTrial) -> Path:
    if trial._view.checkpoint_dir is not None:
        return trial.checkpoint_dir
    own = f"trial-{trial.number}-{trial.datetime_start:%Y%m%d-%H%M%S-%f}"
    return Path("lightning_logs", study_folder(trial.study.study_name), own).absolute()


class _TrialEnvironment(ClusterEnvironment):
    """Shows Lightning the trial's ranks as the whole cluster, whatever launched the job."""

    def __init__(self, rank: int, size: int, ranks_per_node: int) -> None:
        self._rank = rank
        self._size = size
        self._ranks_per_node = ranks_per_node

    @property
    def creates_processes_externally(self) -> bool:
        return True

    # Lightning asks for an address only to make a process group, and there is one already.
    @property
    def main_address(self) -> str:
        return "127.0.0.1"

    @property
    def main_port(self) -> int:
        return 0

    @staticmethod
    def detect() -> bool:
        return False

    def world_size(self) -> int:
        return self._size

    def global_rank(self) -> int:
        return self._rank

    def local_rank(self) -> int:
        return self._rank % self._ranks_per_node

    def node_rank(self) -> int:
        return self._rank // self._ranks_per_node

    def set_world_size(self, size: int) -> None:
        if size != self._size:
            raise ValueError(
                f"The Trainer is set up for {size} processes, but the trial has {self._size}. "
                "Keep the `devices` and `num_nodes` that `trainer_kwargs` gave."
            )

    def set_global_rank(self, rank: int) -> None:
        pass


class _TrialStrategy(DDPStrategy):
    """Takes SIGTERM back from Lightning, whose handler starts a broadcast wherever it lands."""

    def setup(self, trainer: Trainer) -> None:
        self._on_sigterm = signal.getsignal(signal.SIGTERM)
        super().setup(trainer)

    def on_train_start(self) -> None:
        if threading.current_thread() is threading.main_thread() and self._on_sigterm is not None:
            signal.signal(signal.SIGTERM, self._on_sigterm)

    on_validation_start = on_test_start = on_predict_start = on_train_start
