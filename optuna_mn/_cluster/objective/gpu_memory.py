"""Keeping a torch worker within its share of a GPU's memory."""

from __future__ import annotations

# A process's context takes memory on the GPU too, and torch's allocator does not count that.
_CONTEXT_BYTES = 1 << 30


def limit(trials_per_gpu: int, local_rank: int) -> None:
    """A greedy trial then runs out of memory itself, and its neighbours do not."""
    import torch

    for devices in (torch.cuda, torch.xpu):
        if devices.is_available():
            # Only this rank's own GPU is limited, since that may open a context on it.
            index = local_rank % devices.device_count()
            total = devices.get_device_properties(index).total_memory
            devices.set_per_process_memory_fraction(fraction_of(total, trials_per_gpu), index)


def fraction_of(total: int, trials_per_gpu: int) -> float:
    fraction = 1 / trials_per_gpu - _CONTEXT_BYTES / total
    if fraction <= 0:
        raise ValueError(
            f"`trials_per_gpu` is {trials_per_gpu}, which leaves a trial nothing on a GPU of "
            f"{total / (1 << 30):.0f} GB, since each process needs 1 GB for itself. Lower it to "
            f"{max(1, total // (2 * _CONTEXT_BYTES))} or less, which leaves a trial 1 GB."
        )
    return fraction
