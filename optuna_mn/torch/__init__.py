"""PyTorch: joining the job, and collecting validation outputs."""

from __future__ import annotations

from optuna_mn._transport import torch_groups
from optuna_mn.torch._outputs import EpochOutputs, distributed_all_gather

__all__ = ["EpochOutputs", "distributed_all_gather", "world"]


def world(backend: str | None = None) -> torch_groups.World:
    """Join the job under torchrun, mpiexec or srun, or alone, and return it as a ``comm``.

    Collective the first time; later calls return the same object, which has ``rank``, ``size``
    and ``local_rank``. Inside an objective, torch's default process group is the trial's ranks.
    Outside ``optimize`` it is the whole job.

    Args:
        backend: For the default group. By default NCCL where there are GPUs, with the device set
            from ``local_rank``, and otherwise gloo.
    """
    return torch_groups.world(backend)
