"""Finding the other ranks of a torch job, with no address set by hand."""

from __future__ import annotations

import os
import re
import socket

import torch.distributed as dist

from optuna_mn._transport import launcher
from optuna_mn._transport.torch import CONNECT_TIMEOUT

_LOOPBACK = "127.0.0.1"


def join() -> tuple[dist.Store, int, int]:
    """Collective: a store that all ranks share, this rank, and the job's size."""
    launch = launcher.detect()
    if launch is None or launch.size == 1:
        return dist.HashStore(), 0, 1
    store: dist.Store
    if launch.launcher == "torchrun":
        store, _, _ = next(dist.rendezvous("env://", timeout=CONNECT_TIMEOUT))
        # torchrun keeps its store when it restarts the ranks.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = dist.PrefixStore(f"optuna_mn/{attempt}", store)
    elif launch.launcher == "srun":
        store = _through_slurm(launch.rank)
    else:
        store = _through_mpi()
    return store, launch.rank, launch.size


def _through_mpi() -> dist.Store:
    from optuna_mn._transport import mpi

    job = mpi.transport_for(None)
    one_host = len(set(job.hosts)) == 1
    host = os.environ.get("MASTER_ADDR") or (_LOOPBACK if one_host else job.hosts[0])
    if job.rank != 0:
        return _connect(host, int(job.broadcast()))
    store = _serve(host, 0)
    job.broadcast(str(store.port).encode())
    return store


def _through_slurm(rank: int) -> dist.Store:
    env = os.environ
    one_host = env.get("SLURM_STEP_NUM_NODES") == "1"
    host = env.get("MASTER_ADDR") or (
        _LOOPBACK if one_host else first_host(env["SLURM_STEP_NODELIST"])
    )
    # Steps that share a host need different ports. These lie below Linux's ephemeral range.
    step = int(env["SLURM_JOB_ID"]) * 37 + int(env.get("SLURM_STEP_ID", "0"))
    port = int(env.get("MASTER_PORT") or 20_000 + step % 9_000)
    return _serve(host, port) if rank == 0 else _connect(host, port)


def first_host(node_list: str) -> str:
    """The first name in a Slurm host list such as ``gpu[07-09,12],cpu3``."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _serve(host: str, port: int) -> dist.TCPStore:
    # Left to itself, the store listens on every interface, even for a job on one host.
    listener = socket.create_server((host, port)) if host == _LOOPBACK else None
    return dist.TCPStore(
        host,
        listener.getsockname()[1] if listener else port,
        is_master=True,
        timeout=CONNECT_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach() if listener else None,
    )


def _connect(host: str, port: int) -> dist.TCPStore:
    return dist.TCPStore(host, port, timeout=CONNECT_TIMEOUT)
