"""What the environment says about the program that started this process."""

from __future__ import annotations

import os
from typing import NamedTuple


class Launch(NamedTuple):
    launcher: str
    rank: int
    size: int


# Innermost first: srun may start torchrun or mpiexec's helpers, whose ranks inherit its variables.
# SLURM_NTASKS is of no use here, since a script run alone in an allocation sees it too.
_SIGNS = (
    ("torchrun", "MASTER_ADDR", "RANK", "WORLD_SIZE"),
    ("mpiexec", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("mpiexec", "MPI_LOCALRANKID", "PMI_RANK", "PMI_SIZE"),
    ("srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("mpiexec", "PMI_SIZE", "PMI_RANK", "PMI_SIZE"),
)


def detect() -> Launch | None:
    """The launcher, or None for a process that was started alone."""
    for launcher, sign, rank, size in _SIGNS:
        if all(name in os.environ for name in (sign, rank, size)):
            return Launch(launcher, int(os.environ[rank]), int(os.environ[size]))
    return None


def refuse_worlds_of_one() -> None:
    """Raise if this process, which MPI says is alone, is one of several."""
    launch = detect()
    if launch is None or launch.size == 1:
        return
    fix = {
        "torchrun": "torchrun does not start MPI: pass `comm=optuna_mn.torch.world()`.",
        "mpiexec": "That mpiexec belongs to another MPI than the one mpi4py loaded. Use the "
        "matching mpiexec; `python -m mpi4py --mpi-lib-version` names the library.",
        "srun": "Pass `--mpi=pmi2` or `--mpi=pmix` to srun; `srun --mpi=list` shows the choices.",
    }[launch.launcher]
    raise RuntimeError(
        f"{launch.launcher} started {launch.size} processes, but MPI shows each a world of one, "
        f"so each would run a search of its own. {fix}"
    )
