"""The Trainer arguments that confine it to one trial."""

from __future__ import annotations

import copyreg
import datetime
import weakref
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import BaseTrial, FrozenTrial, TrialState

from optuna_mn._comm.torch.groups import transports
from optuna_mn._compat import lightning as lightning_internals
from optuna_mn._storage.folders import study_folder
from optuna_mn._trial import MultiNodeTrial, context_of
from optuna_mn.lightning._packages import ClusterEnvironment
from optuna_mn.lightning._resuming import CheckpointFolders
from optuna_mn.lightning._saving import save_atomically

_folders: weakref.WeakKeyDictionary[MultiNodeTrial, CheckpointFolders] = weakref.WeakKeyDictionary()


# `save_hyperparameters` puts a module's trial into each checkpoint, as a `FrozenTrial`, and torch
# loads only the classes that it has been told are plain data.
torch.serialization.add_safe_globals([FrozenTrial, TrialState, datetime.datetime])
torch.serialization.add_safe_globals([CategoricalDistribution, FloatDistribution, IntDistribution])
# Some Pythons, such as Debian 12's 3.11.2, pickle an enum through `getattr`, which torch refuses.
copyreg.pickle(TrialState, lambda state: (TrialState, (state.value,)))


def trainer_kwargs(trial: BaseTrial) -> dict[str, Any]:
    """The ``Trainer`` arguments that run it on exactly the trial's ranks and devices.

    Local. The root folder is ``trial.checkpoint_dir``, or without one a folder of the trial's own
    under ``lightning_logs``, so no trial loads another's checkpoint. In a retried trial,
    ``fit(..., ckpt_path="last")`` resumes.

    With one of Optuna's own trials, such as ``study.best_trial``, it is collective, and the Trainer
    runs on all ranks of torch's default process group.

    >>> trainer = Trainer(**trainer_kwargs(trial), max_epochs=10)
    """
    trial = _on_the_default_group(trial)
    context = context_of(trial)
    context.leaves_cycles = True
    hosts, own = list(context.placement.hosts), dist.get_rank()
    neighbours = [rank for rank, host in enumerate(hosts) if host == hosts[own]]
    # Lightning knows only equal nodes of consecutive ranks. Otherwise each rank poses as a node.
    if hosts != [name for name in dict.fromkeys(hosts) for _ in neighbours]:
        neighbours = [own]
    devices: int | list[int] = len(neighbours)
    on_gpus = "nccl" in dist.get_backend()
    if on_gpus:
        local_ranks = [context.placement.devices[rank] for rank in neighbours]
        if max(local_ranks) >= torch.cuda.device_count():
            neighbours, local_ranks = [own], [torch.cuda.current_device()]
        devices = local_ranks
    folders = None
    if context.spec.checkpoint_dir is not None:
        folders = _folders.setdefault(trial, CheckpointFolders(trial.checkpoint_dir))
    return {
        "accelerator": "cuda" if on_gpus else "cpu",
        "devices": devices,
        "num_nodes": len(hosts) // len(neighbours),
        "strategy": "ddp",
        "plugins": [_TrialEnvironment(own, len(hosts), len(neighbours), folders)],
        "default_root_dir": _root_folder(trial),
    }


def _on_the_default_group(trial: BaseTrial) -> MultiNodeTrial:
    world = dist.group.WORLD
    if not isinstance(trial, BaseTrial):
        raise TypeError(f"`trainer_kwargs` takes the trial, not {type(trial).__name__}.")
    if not isinstance(trial, MultiNodeTrial):
        if world is None:
            raise ValueError(
                "Lightning trains on torch's default process group, and this process has none. "
                "Call `optuna_mn.torch.world()` first, or run the trial with `study.rerun`."
            )
        return MultiNodeTrial(trial, world)
    context = context_of(trial)
    if world is None or not (context.comm is world or context.transport is transports.get(world)):
        raise ValueError(
            "Lightning trains on torch's default process group, which must be the trial's ranks. "
            "Create the study, or the `MultiNodeTrial`, with `comm=optuna_mn.torch.world()`."
        )
    return trial


def _root_folder(trial: MultiNodeTrial) -> Path:
    if context_of(trial).spec.checkpoint_dir is not None:
        return trial.checkpoint_dir
    own = f"trial-{trial.number}-{trial.datetime_start or datetime.datetime.min:%Y%m%d-%H%M%S-%f}"
    if context_of(trial).lockstep is None:
        # Outside `optimize`, not every rank knows the study.
        return Path("lightning_logs", own).absolute()
    return Path("lightning_logs", study_folder(trial.study.study_name), own).absolute()


class _TrialEnvironment(ClusterEnvironment):
    """Shows Lightning the trial's ranks as the whole cluster, whatever launched the job."""

    def __init__(
        self, rank: int, size: int, ranks_per_node: int, folders: CheckpointFolders | None
    ) -> None:
        self.folders = folders
        self.resumes_from_last = False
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


def _environment_of(trainer: Any) -> _TrialEnvironment | None:
    found = getattr(trainer.strategy, "cluster_environment", None)
    return found if isinstance(found, _TrialEnvironment) else None


def resumes_from_last(trainer: Any) -> bool:
    """Whether its ``fit`` was given ``ckpt_path="last"``."""
    environment = _environment_of(trainer)
    return bool(environment and environment.resumes_from_last)


def _resume_from_the_trials_folder(trainer: Any, stage: str, ckpt_path: Any) -> None:
    environment = _environment_of(trainer)
    if environment and environment.folders and stage == "fit":
        environment.resumes_from_last = ckpt_path == "last"
        environment.folders.place(trainer, resumes=environment.resumes_from_last)


# Lightning has no hook for any of these, short of a strategy, which the user may replace.
lightning_internals.before_choosing_a_checkpoint(_resume_from_the_trials_folder)
# Its handler of SIGTERM starts a broadcast wherever it lands, and then exits with code 0.
lightning_internals.handle_signals_only_if(lambda trainer: _environment_of(trainer) is None)
lightning_internals.wrap_saving(save_atomically)
