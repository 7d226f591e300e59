"""The only code that moves bytes between ranks. This module picks the back end for a ``comm``.

The back ends are imported on first use, since importing them initialises MPI or loads torch.
"""

from __future__ import annotations

import sys
from typing import Any

from optuna_mn._comm.transport import Mailbox, PeerLost, Transport
from optuna_mn._comm.trial_comm import TrialComm
from optuna_mn._placement import Placement

__all__ = [
    "Mailbox",
    "PeerLost",
    "Transport",
    "TrialComm",
    "is_a",
    "or_default",
    "placement_of",
    "rank_and_size",
    "transport_for",
    "trial_comm_for",
]


def transport_for(comm: Any) -> Transport:
    """The transport of `comm`. Collective the first time that `comm` is seen."""
    if _is_torch(comm):
        from optuna_mn._comm.torch import groups as torch_groups

        return torch_groups.transport_for(comm)
    from optuna_mn._comm.mpi import transport as mpi

    return mpi.transport_for(getattr(comm, "mpi_comm", comm))


def or_default(comm: Any) -> Any:
    """`comm`, or what None stands for."""
    if comm is not None:
        return comm
    from optuna_mn._comm.mpi import transport as mpi

    return mpi.checked(None)


def rank_and_size(comm: Any) -> tuple[int, int]:
    """Local."""
    if _is_torch(comm):
        from optuna_mn._comm.torch import groups as torch_groups

        return torch_groups.rank_and_size(comm)
    from optuna_mn._comm.mpi import transport as mpi

    handle = mpi.checked(getattr(comm, "mpi_comm", comm))
    return handle.rank, handle.size


def trial_comm_for(comm: Any, job: Transport, group: Transport) -> TrialComm:
    """Collective: a communicator of `comm`'s kind that spans `group`."""
    if _is_torch(comm):
        from optuna_mn._comm.torch import trial_comms

        return trial_comms.trial_comm_for(comm, job, group)
    from optuna_mn._comm.mpi import guard as mpi_guard
    from optuna_mn._comm.mpi import transport as mpi

    assert isinstance(group, mpi.MpiTransport)
    if hasattr(comm, "mpi_comm"):
        return mpi_guard.ChainerMNTrialComm(comm, group, is_whole_job=group is job)
    return mpi_guard.MpiTrialComm(group, is_whole_job=group is job)


def placement_of(job: Transport, group: Transport) -> Placement:
    """Local: where the trials of `group` run."""
    ranks = range(group.first_rank - job.first_rank, group.first_rank - job.first_rank + group.size)
    devices = (job.hosts[:rank].count(job.hosts[rank]) for rank in ranks)
    return Placement(tuple(ranks), tuple(group.hosts), tuple(devices))


def _is_torch(comm: object) -> bool:
    """Tell torch's kinds from MPI's, and refuse anything else, without importing either."""
    if is_a(comm, "torch.distributed", "ProcessGroup"):
        return True
    if is_a(comm, "optuna_mn._comm.torch.groups", "World"):
        return True
    if comm is None or is_a(getattr(comm, "mpi_comm", comm), "mpi4py.MPI", "Comm"):
        return False
    raise TypeError(
        "`comm` must be an mpi4py intracommunicator, a ChainerMN communicator, a torch process "
        f"group or `optuna_mn.torch.world()`, not {type(comm).__name__}."
    )


def is_a(value: object, module: str, name: str) -> bool:
    """``isinstance``, for a class whose module need not be imported or even installed."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
