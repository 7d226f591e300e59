"""Choosing the default group's backend, and each rank's GPU."""

from __future__ import annotations

import os

import torch
import torch.distributed as dist

from optuna_mn._comm.transport import Transport
from optuna_mn._log import by_rank, name_ranks


def choose(job: Transport, asked: str | None) -> tuple[str, torch.device | None]:
    """Collective: the backend, and under NCCL this rank's GPU, which becomes the current one."""
    has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
    # Plain "nccl" would refuse CPU tensors.
    backend = asked or ("cpu:gloo,cuda:nccl" if has_nccl else "gloo")
    backends = job.check_in.from_all("world", lambda: backend)
    if len(set(backends)) > 1:
        raise ValueError(
            f"The ranks would use different backends.\n{by_rank(enumerate(backends))}\n"
            "Give every rank a GPU, or pass the same backend to `world()` on all."
        )
    if "nccl" not in backend:
        return backend, None
    _refuse_shared(job, job.check_in.from_all("world (GPUs)", lambda: _take_gpu(job)))
    return backend, torch.device("cuda", torch.cuda.current_device())


def _take_gpu(job: Transport) -> tuple[str, str | None]:
    """What NCCL tells GPUs apart by."""
    if not torch.cuda.is_available():
        raise ValueError(f"NCCL needs a GPU, and rank {job.rank} has none. Use gloo.")
    # With one GPU per task, as Slurm can arrange, every rank sees its own as device 0.
    index = job.local_rank % torch.cuda.device_count()
    torch.cuda.set_device(index)
    return str(torch.cuda.get_device_properties(index).uuid), os.environ.get("NCCL_HOSTID")


def _refuse_shared(job: Transport, gpus: list[tuple[str, str | None]]) -> None:
    users: dict[tuple[str, str | None], list[int]] = {}
    for rank, gpu in enumerate(gpus):
        users.setdefault(gpu, []).append(rank)
    for (uuid, _), ranks in users.items():
        if len(ranks) > 1:
            raise ValueError(
                f"NCCL needs a GPU for each rank, but {name_ranks(ranks)} on {job.hosts[ranks[0]]} "
                f"share GPU {uuid}. Start no more ranks on a host than it has GPUs, or share them "
                'with `optuna_mn.torch.world("gloo")`.'
            )
