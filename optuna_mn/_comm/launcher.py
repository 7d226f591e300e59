"""What the environment says about the program that started this process."""

from __future__ import annotations

import os
from typing import NamedTuple

UNKNOWN = "A process manager"


class Launch(NamedTuple):
    """Under an `UNKNOWN` launcher, only MPI knows the rank and size. These are lower bounds."""

    launcher: str
    rank: int
    size: int


# Variables that hold a rank, and a number of ranks, under process managers that speak to MPI:
# Hydra with `-pmi-port`, PMIx, PALS, ALPS, jsrun, Flux and MVAPICH's own.
_RANKS_INSIDE_SRUN = ("MPI_LOCALRANKID", "PMI_ID", "JSM_NAMESPACE_RANK", "FLUX_TASK_RANK")
_RANKS = (*_RANKS_INSIDE_SRUN, "PMI_RANK", "PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE", "MPIRUN_RANK")
_SIZES = ("MPI_LOCALNRANKS", "JSM_NAMESPACE_SIZE", "FLUX_JOB_SIZE", "PALS_LOCAL_SIZE")
_OTHER_SIGNS = ("PMI_FD", "PMI_PORT", "PMIX_NAMESPACE", "PALS_APID", "MV2_COMM_WORLD_RANK")


def detect() -> Launch | None:
    """The launcher, or None for a process that was started alone."""
    # Innermost first: srun may start torchrun or mpiexec's helpers, whose ranks inherit its
    # variables. SLURM_NTASKS is of no use, since a script run alone in an allocation sees it too.
    inner = (
        _known("torchrun", "RANK", "WORLD_SIZE", "MASTER_ADDR")
        or _known("mpiexec", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
        or _known("mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID")
        or _unknown(_RANKS_INSIDE_SRUN)
    )
    # The other signs may be srun's own, and then they describe the shell.
    if inner or _was_typed_into_a_shell_under_srun():
        return inner
    return (
        _known("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
        or _known("mpiexec", "PMI_RANK", "PMI_SIZE")
        or _unknown((*_RANKS, *_OTHER_SIGNS))
    )


def _known(launcher: str, rank: str, size: str, *signs: str) -> Launch | None:
    if not all(name in os.environ for name in (rank, size, *signs)):
        return None
    return Launch(launcher, int(os.environ[rank]), int(os.environ[size]))


def _unknown(signs: tuple[str, ...]) -> Launch | None:
    if not any(name in os.environ for name in signs):
        return None
    rank = _largest(_RANKS)
    return Launch(UNKNOWN, rank, max(rank + 1, _largest(_SIZES)))


def _largest(names: tuple[str, ...]) -> int:
    values = (os.environ.get(name, "") for name in names)
    return max((int(value) for value in values if value.isdigit()), default=0)


def _was_typed_into_a_shell_under_srun() -> bool:
    """Whether the step's variables are those of ``srun --pty bash``, with no other rank behind."""
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_PROCID") != "0":
        return False
    if "SLURM_TASK_PID" not in os.environ:
        return True
    # A step that is started from that shell inherits SLURM_PTY_PORT, but its tasks have no
    # terminal. And only an interactive shell gives its commands process groups of their own.
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    try:
        return os.getpgid(int(os.environ["SLURM_TASK_PID"])) != os.getpgrp()
    except ProcessLookupError:
        return True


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
        UNKNOWN: "Load the MPI that belongs to that launcher; `python -m mpi4py --mpi-lib-version` "
        "names the one in use. With torch, you can instead set RANK, WORLD_SIZE, MASTER_ADDR and "
        "MASTER_PORT for each process.",
    }[launch.launcher]
    count = f"at least {launch.size}" if launch.launcher == UNKNOWN else launch.size
    raise RuntimeError(
        f"{launch.launcher} started {count} processes, but MPI shows each a world of one, "
        f"so each would run a search of its own. {fix}"
    )
