"""A `Cluster` together with what it turned out to have, checked before a study is opened."""

from __future__ import annotations

import dataclasses
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from optuna_mn._cluster.cluster import Cluster
from optuna_mn._cluster.driver.slots import SlotPool
from optuna_mn._cluster.objective.script import COPY_VARIABLE
from optuna_mn._cluster.sites import choice
from optuna_mn._cluster.sites.allocation import Allocation
from optuna_mn._cluster.sites.launchers.launcher import Launcher
from optuna_mn._comm.launcher import detect
from optuna_mn._log import logger
from optuna_mn._options import check_number
from optuna_mn._search.rerun.reruns import Rerun
from optuna_mn._search.usage import placements


@dataclasses.dataclass(frozen=True)
class ClusterConfig:
    cluster: Cluster
    allocation: Allocation
    launcher: Launcher
    log_dir: Path
    ranks_per_trial: int | Callable[[Any], int]
    grow_to: int | None = None
    may_exist: bool = True
    """Whether the script opens its study in a way that also loads an existing one."""
    has_default_size: bool = False
    """No `ranks_per_trial` was given, so the study's earlier trials have a say in it."""

    @property
    def has_agents(self) -> bool:
        """Whether an agent on each host starts the ranks. MPI needs a launch for each group."""
        return self.cluster.framework == "torch" and not self.launcher.is_told_about_tasks


def configure(cluster: Cluster, ranks_per_trial: Any) -> ClusterConfig:
    launch = detect()
    if launch is not None and launch.size > 1:
        if COPY_VARIABLE in os.environ:
            raise RuntimeError(
                "A study is being opened on a `Cluster` inside a worker of another `Cluster`. Open "
                "it once, in the script, outside the objective. In a module that the workers "
                'import, put it under `if __name__ == "__main__":`.'
            )
        raise RuntimeError(
            f"A script with a `Cluster` starts its workers itself, but {launch.launcher} has "
            f"started this one as {launch.size} ranks. Run it once, with plain `python`, or "
            "leave the `Cluster` out to run the search in this job."
        )
    found, size = slots_for(cluster, ranks_per_trial)
    launcher, is_default = choice.launcher_for(cluster, found), ranks_per_trial is None
    return ClusterConfig(
        cluster, found, launcher, _log_dir(cluster), size, has_default_size=is_default
    )


def slots_for(cluster: Cluster, ranks_per_trial: Any) -> tuple[Allocation, Any]:
    """The cluster's slots, and how many of them a trial takes."""
    found = choice.discover(cluster)
    size = ranks_per_trial if callable(ranks_per_trial) else _fixed_size(found, ranks_per_trial)
    return found, size


def _fixed_size(found: Allocation, ranks_per_trial: Any) -> int:
    check_number("ranks_per_trial", ranks_per_trial, whole=True, above_zero=True)
    pool = SlotPool(found.slots, found.gpus)
    size = int(ranks_per_trial or sum(found.gpus.values()))
    if not pool.could_fit(size):
        raise ValueError(does_not_fit(size, pool))
    return size


def with_growth(config: ClusterConfig, grow_to: Any, *, has_checkpoints: bool) -> ClusterConfig:
    if grow_to is None:
        return config
    check_number("grow_to", grow_to, whole=True, above_zero=True)
    size = config.ranks_per_trial
    if not callable(size) and grow_to < size:
        raise ValueError(
            f"grow_to={grow_to} is below the {size} rank(s) with which a trial starts. Raise it, "
            "or lower `ranks_per_trial`, which is all slots by default."
        )
    if not has_checkpoints:
        raise ValueError(
            "A trial grows by resuming from its checkpoint, so `grow_to` needs `checkpoint_dir`."
        )
    return dataclasses.replace(config, grow_to=int(grow_to))


def with_size_of_study(config: ClusterConfig, size: int) -> ClusterConfig:
    """For a job with no `ranks_per_trial`. Results of different sizes cannot be compared."""
    if size == config.ranks_per_trial:
        return config
    pool = SlotPool(config.allocation.slots, config.allocation.gpus)
    if not pool.could_fit(size):
        raise ValueError(
            f"This job is too small for its study, whose trials have {size} ranks, or its slots "
            f"cannot be split like that. {config.allocation.describe()} Give it {size} GPUs or "
            f"slots, or name a new study. To rank trials of two sizes together all the same, pass "
            f"`ranks_per_trial={config.ranks_per_trial}`."
        )
    logger.info(f"Each trial takes {size} rank(s), as the study's other trials do.")
    return dataclasses.replace(config, ranks_per_trial=size)


def config_for_rerun(rerun: Rerun, config: ClusterConfig, ranks: int | None) -> ClusterConfig:
    size = ranks or placements.size_of(rerun.trial) or config.ranks_per_trial
    pool = SlotPool(config.allocation.slots, config.allocation.gpus)
    if not callable(size) and not pool.could_fit(size := int(size)):
        raise ValueError(does_not_fit(size, pool, "ranks"))
    rerun.announce(None if callable(size) else size)
    # The original trial's logs stay as they are.
    log_dir = config.log_dir / "reruns"
    return dataclasses.replace(
        config, ranks_per_trial=size, grow_to=None, log_dir=log_dir, has_default_size=False
    )


def does_not_fit(size: int, pool: SlotPool, argument: str = "ranks_per_trial") -> str:
    sizes = pool.sizes_that_fit()
    shown = ", ".join(map(str, sizes if len(sizes) <= 24 else [*sizes[:16], "...", *sizes[-6:]]))
    needs = "another GPU for each rank, and " * pool.is_shared
    return (
        f"A trial of {size} rank(s) does not fit the slots, since it needs {needs}the same number "
        f"on each of its hosts. `{argument}` can be {shown or 'nothing, as no slot is left'}."
    )


def _log_dir(cluster: Cluster) -> Path:
    folder = Path(cluster.log_dir).expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise type(error)(
            f"`log_dir` must be a folder that you may write, but {folder} is not: {error.strerror}."
        ) from None
    return folder
