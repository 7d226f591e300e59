"""PyTorch: joining the job, and collecting validation outputs."""

from __future__ import annotations

import datetime

from optuna_mn._comm.torch import groups as torch_groups
from optuna_mn.torch._outputs import EpochOutputs, distributed_all_gather

__all__ = ["EpochOutputs", "distributed_all_gather", "world"]


def world(
    backend: str | None = None, *, timeout: datetime.timedelta | float | None = None
) -> torch_groups.World:
    """Join the job under torchrun, mpiexec or srun, or alone, and return it as a ``comm``.

    Collective the first time; later calls return the same object, which has ``rank``, ``size``
    and ``local_rank``. Inside an objective, torch's default process group is the trial's ranks.
    Outside ``optimize`` it is the whole job.

    Args:
        backend: For the default group. By default gloo, and where there are GPUs NCCL for their
            tensors, with the device set from ``local_rank``.
        timeout: How long the join, and each collective of the default group, may wait: a timedelta
            or seconds. By default 30 minutes.
    """
    return torch_groups.world(backend, timeout)
