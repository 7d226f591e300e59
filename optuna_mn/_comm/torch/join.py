"""Finding the other ranks of a torch job, with no address set by hand."""

from __future__ import annotations

import datetime
import os
import socket
import time

import torch.distributed as dist

from optuna_mn import _host_names
from optuna_mn._comm import launcher, signing, slow_join
from optuna_mn._comm.environment import LOOPBACK, loopback_settings, says_one_host
from optuna_mn._comm.torch.transport import CONNECT_TIMEOUT, TorchTransport
from optuna_mn._compat import torch as torch_internals

_POLL_SECONDS = 0.005
_QUICK_TRIES = 400
_HINTS = {
    "torchrun": "RANK, WORLD_SIZE and MASTER_ADDR say so. To run alone, unset them.",
    "srun": "SLURM_STEP_NUM_TASKS says so. To run alone, unset it.",
}


def join(timeout: datetime.timedelta) -> TorchTransport:
    """Collective: the transport of the whole job."""
    launch = launcher.detect()
    if launch is None or (launch.size == 1 and launch.launcher != launcher.UNKNOWN):
        return TorchTransport(dist.HashStore(), 0, 1)
    rank, size = launch.rank, launch.size
    whom = "the other ranks" if launch.launcher == launcher.UNKNOWN else f"all {size} ranks"
    hint = _HINTS.get(launch.launcher, "They are asked for through MPI.")
    with slow_join.logged(rank, whom, f"{hint} Does every rank call `world()`?"):
        if launch.launcher == "torchrun":
            store = _through_environment(rank, timeout)
        elif launch.launcher == "srun":
            store = _through_slurm(rank, timeout)
        else:
            store, rank, size = _through_mpi(launch, timeout)
        store = _meet(store, rank, size, timeout)
        store.set_timeout(CONNECT_TIMEOUT)
        return TorchTransport(store, rank, size)


def _meet(store: dist.Store, rank: int, size: int, timeout: datetime.timedelta) -> dist.Store:
    """Wait for all ranks, and agree on a part of `store` that has never been used.

    torchrun keeps its store when it restarts the ranks, and each of its agents counts the restarts
    differently. So each rank draws a ticket, and rank 0 answers every ticket with its own.
    """
    store = dist.PrefixStore("optuna_mn", store)
    ticket = store.add("tickets", 1)
    if rank != 0:
        fresh = dist.PrefixStore(store.get(f"answer/{ticket}").decode(), store)
        fresh.add("joined", 1)
        return fresh
    fresh = dist.PrefixStore(str(ticket), store)
    answered, deadline = 0, time.monotonic() + timeout.total_seconds()
    while (joined := 1 + fresh.add("joined", 0)) < size:
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"Only {joined} of {size} ranks called `world()` within {timeout}. Look for the "
                "others' errors in their output, or pass a longer `timeout`."
            )
        drawn = store.add("tickets", 0)
        for number in range(answered + 1, drawn + 1):
            store.set(f"answer/{number}", str(ticket))
        answered = drawn
        time.sleep(_POLL_SECONDS)
    return fresh


def _through_environment(rank: int, timeout: datetime.timedelta) -> dist.Store:
    env = os.environ
    if "MASTER_PORT" not in env:
        raise ValueError(
            "RANK, WORLD_SIZE and MASTER_ADDR are set, but MASTER_PORT is not. Set it to a port "
            "that is free on rank 0's host, the same on every rank."
        )
    host, port = env["MASTER_ADDR"], int(env["MASTER_PORT"])
    own_host = LOOPBACK if host == "localhost" else host
    if says_one_host():
        own_host = _keep_to_loopback()
    if env.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return _connect(host, port, timeout)
    return _serve(own_host, port, timeout) if rank == 0 else _connect(own_host, port, timeout)


def _through_mpi(
    launch: launcher.Launch, timeout: datetime.timedelta
) -> tuple[dist.Store, int, int]:
    try:
        from optuna_mn._comm.mpi import transport as mpi
    except ImportError as error:
        raise ImportError(
            f"{launch.launcher} started this process, and only MPI can say where the other ranks "
            "are, but mpi4py is missing or found no MPI library. Load that launcher's MPI, or use "
            "torchrun, or set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT for each process."
        ) from error

    job = mpi.transport_for(None)
    os.environ[signing.SECRET_VARIABLE] = job.broadcast(signing.new_secret().encode()).decode()
    one_host = len(set(job.hosts)) == 1
    host = _keep_to_loopback() if one_host else os.environ.get("MASTER_ADDR") or job.hosts[0]
    if job.rank != 0:
        return _connect(host, int(job.broadcast()), timeout), job.rank, job.size
    store = _serve(host, 0, timeout)
    job.broadcast(str(store.port).encode())
    return store, job.rank, job.size


def _through_slurm(rank: int, timeout: datetime.timedelta) -> dist.Store:
    env = os.environ
    if env.get("SLURM_STEP_NUM_NODES") == "1":
        host = _keep_to_loopback()
    else:
        host = env.get("MASTER_ADDR") or _host_names.expand(env["SLURM_STEP_NODELIST"])[0]
    # Steps that share a host need different ports. These lie below Linux's ephemeral range.
    step = int(env["SLURM_JOB_ID"]) * 37 + int(env.get("SLURM_STEP_ID", "0"))
    port = int(env.get("MASTER_PORT") or 20_000 + step % 9_000)
    return _serve(host, port, timeout) if rank == 0 else _connect(host, port, timeout)


def _keep_to_loopback() -> str:
    """For a job on one host: have all its groups listen there, and return the store's address."""
    os.environ.update(loopback_settings())
    return LOOPBACK


def _serve(host: str, port: int, timeout: datetime.timedelta) -> dist.TCPStore:
    # Left to itself, the store listens on every interface, even for a job on one host.
    listener = socket.create_server((host, port)) if host == LOOPBACK else None
    return torch_internals.serving_store(host, port, timeout, listener)


def _connect(host: str, port: int, timeout: datetime.timedelta) -> dist.TCPStore:
    # If rank 0 is not listening yet, torch waits half a second or more before it tries again.
    for _ in range(_QUICK_TRIES):
        try:
            socket.create_connection((host, port), timeout=1).close()
        except ConnectionRefusedError:
            time.sleep(_POLL_SECONDS)
            continue
        except OSError:
            pass
        break
    return dist.TCPStore(host, port, timeout=timeout)
