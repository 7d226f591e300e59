"""`World`, which owns torch's default process group, and the transport behind each group."""

from __future__ import annotations

import datetime
import gc
import itertools
import os
import sys
import weakref

import torch
import torch.distributed as dist

from optuna_mn._comm import uncaught
from optuna_mn._comm.environment import Environment, on_loopback_if
from optuna_mn._comm.torch import devices, leaving
from optuna_mn._comm.torch.join import join
from optuna_mn._comm.torch.transport import TorchTransport
from optuna_mn._comm.transport import Transport
from optuna_mn._compat import accelerate, dtensor
from optuna_mn._compat import torch as torch_internals

_DEFAULT_TIMEOUT = datetime.timedelta(minutes=30)

transports: weakref.WeakKeyDictionary[dist.ProcessGroup, TorchTransport]
transports = weakref.WeakKeyDictionary()
_world: World | None = None


class World:
    """All processes of the job, as a ``comm``. It owns torch's default process group."""

    def __init__(self, backend: str | None, timeout: datetime.timedelta) -> None:
        self.job = join(timeout)
        rank, size = self.job.rank, self.job.size
        self._generations = {self.job: itertools.count()}
        self.rank = rank
        self.size = size
        self.local_rank = self.job.local_rank
        self._environment = Environment(self.job)
        if size > 1:
            # Under mpiexec or srun, Accelerate would otherwise train a copy of its own on each GPU.
            os.environ.update(self._environment.missing_variables(self.local_rank))
        self.timeout = timeout
        self.backend, self.gpu = devices.choose(self.job, backend)
        self.make_default(self.job)
        leaving.destroy_groups_at_exit()
        uncaught.install(rank)

    def destroy_groups(self) -> None:
        """Collective."""
        if dist.is_initialized():
            dist.destroy_process_group()
        dtensor.forget_meshes()
        dtensor.clear_caches()

    def make_default(self, ranks: TorchTransport) -> None:
        """Collective: destroy every process group, and make `ranks` the default one."""
        generation = next(self._generations.setdefault(ranks, itertools.count()))
        # Before the very first group there is nothing to destroy, and looking takes a while.
        if generation or ranks is not self.job:
            self.destroy_groups()
        if self.gpu is not None:
            # NCCL allocates outside torch's cache, which a trial may have filled.
            gc.collect()
            torch.cuda.empty_cache()
        store = dist.PrefixStore(f"default/{generation}", ranks.store)
        # torch wraps the hook anew at each start, so rebuilt groups would pile wrappers up.
        hook = sys.excepthook
        # A job of several ranks has chosen its interface for good as it joined.
        with on_loopback_if(self.size == 1):
            dist.init_process_group(
                self.backend,
                store=store,
                rank=ranks.rank,
                world_size=ranks.size,
                timeout=self.timeout,
                device_id=self.gpu,
            )
        sys.excepthook = hook
        assert dist.group.WORLD is not None
        torch_internals.make_safe_to_free(dist.group.WORLD)
        transports[dist.group.WORLD] = ranks
        accelerate.follow_default_group(ranks.rank, ranks.size)
        # A rank that broke the new group at once would strand those still connecting to it.
        ranks.barrier()


def owner_of(job: Transport) -> World | None:
    """The world, if `job` is its transport."""
    return _world if _world is not None and job is _world.job else None


def world(backend: str | None, timeout: datetime.timedelta | float | None = None) -> World:
    global _world
    if not isinstance(backend, str | None):
        raise TypeError(f'`backend` must be a name such as "gloo" or "nccl", not {backend!r}.')
    backend = backend and backend.lower()
    timeout = None if timeout is None else _as_duration(timeout)
    if _world is None:
        if dist.is_initialized():
            raise RuntimeError(
                "`world()` makes torch's default process group, but there is one already. Remove "
                "your `init_process_group` call, or pass `comm=torch.distributed.group.WORLD`."
            )
        _world = World(backend, timeout or _DEFAULT_TIMEOUT)
    elif backend not in (None, _world.backend, _world.backend.rpartition("cuda:")[2]):
        raise ValueError(
            f"This job has joined with backend {_world.backend!r}, so it cannot use {backend!r}. "
            "Pass the same backend to every `world()` call."
        )
    elif timeout not in (None, _world.timeout):
        raise ValueError(
            f"This job has joined with a timeout of {_world.timeout}, so it cannot use {timeout}. "
            "Pass `timeout` to the first `world()` call."
        )
    return _world


def _as_duration(timeout: object) -> datetime.timedelta:
    seconds = timeout.total_seconds() if isinstance(timeout, datetime.timedelta) else timeout
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 < seconds < 1e9:
        raise ValueError(
            f"`timeout` must be a positive, finite timedelta or number of seconds, not {timeout!r}."
        )
    return datetime.timedelta(seconds=seconds)


def transport_for(comm: World | dist.ProcessGroup) -> TorchTransport:
    if isinstance(comm, World):
        return comm.job
    if comm not in transports:
        rank, size = rank_and_size(comm)
        store = torch_internals.store_of(comm)
        # A group made after another was destroyed may get the same store and name.
        generation = store.add(f"optuna_mn/generation/{rank}", 1)
        store = dist.PrefixStore(f"optuna_mn/{generation}", store)
        transports[comm] = TorchTransport(store, rank, size, borrowed=_gloo_to_borrow(comm))
        uncaught.install(dist.get_rank())
    return transports[comm]


def _gloo_to_borrow(group: dist.ProcessGroup) -> object:
    """In a trial, talking over the group's own connections lets a failure break the talk too."""
    in_trial = any(transport.check_in.in_optimize for transport in transports.values())
    return torch_internals.gloo_of(group) if in_trial else None


def rank_and_size(comm: World | dist.ProcessGroup) -> tuple[int, int]:
    return (comm.rank, comm.size) if isinstance(comm, World) else (comm.rank(), comm.size())
