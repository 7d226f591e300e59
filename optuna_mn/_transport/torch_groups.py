"""The process groups that objectives train on: the default group of `world`, or the user's own."""

from __future__ import annotations

import atexit
import contextlib
import datetime
import itertools
import sys
import threading
import weakref
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from optuna_mn._transport import torch_join, uncaught
from optuna_mn._transport.base import Loan, Transport
from optuna_mn._transport.torch import TorchTransport

_UNUSED_TAG = 0x6F6D6E
_COLLECTIVE_MODULES = ("torch.distributed", "torch.autograd", "torch.nn.parallel")

_transports: weakref.WeakKeyDictionary[dist.ProcessGroup, TorchTransport]
_transports = weakref.WeakKeyDictionary()
_subgroups: weakref.WeakKeyDictionary[Transport, dist.ProcessGroup] = weakref.WeakKeyDictionary()
_world: World | None = None


class World:
    """All processes of the job, as a ``comm``. It owns torch's default process group."""

    def __init__(self, backend: str | None) -> None:
        store, rank, size = torch_join.join()
        self._job = TorchTransport(store, rank, size)
        self._generations = {self._job: itertools.count()}
        self.rank = rank
        self.size = size
        self.local_rank = self._job.local_rank
        has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
        self.backend = backend or ("nccl" if has_nccl else "gloo")
        if "nccl" in self.backend:
            self._job.gate.from_all("world", self._choose_gpu)
        self._make_default(self._job)
        atexit.register(_drop_default)
        uncaught.install(rank)

    def _choose_gpu(self) -> None:
        if not torch.cuda.is_available():
            raise ValueError(f"NCCL needs a GPU, and rank {self.rank} has none. Use gloo.")
        # With one GPU per task, as Slurm can arrange, every rank sees its own as device 0.
        torch.cuda.set_device(self.local_rank % torch.cuda.device_count())

    def _make_default(self, ranks: TorchTransport) -> None:
        _drop_default()
        generation = next(self._generations.setdefault(ranks, itertools.count()))
        store = dist.PrefixStore(f"default/{generation}", ranks.store)
        # torch wraps the hook anew at each start, so rebuilt groups would pile wrappers up.
        hook = sys.excepthook
        dist.init_process_group(self.backend, store=store, rank=ranks.rank, world_size=ranks.size)
        sys.excepthook = hook
        assert dist.group.WORLD is not None
        _transports[dist.group.WORLD] = ranks
        # A rank that broke the new group at once would strand those still connecting to it.
        ranks.barrier()


def _drop_default() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def world(backend: str | None) -> World:
    global _world
    if _world is None:
        if dist.is_initialized():
            raise RuntimeError(
                "`world()` makes torch's default process group, but there is one already. Remove "
                "your `init_process_group` call, or pass `comm=torch.distributed.group.WORLD`."
            )
        _world = World(backend)
    elif backend not in (None, _world.backend):
        raise ValueError(
            f"This job has joined with backend {_world.backend!r}, so it cannot use {backend!r}. "
            "Pass the same backend to every `world()` call."
        )
    return _world


class _DefaultGroupLoan(Loan):
    def __init__(self, owner: World, group: TorchTransport) -> None:
        self._owner = owner
        self._group = group
        self._lock = threading.Lock()
        if group is not owner._job or group.reduce_max((self.spoiled,))[0]:
            owner._make_default(group)

    @property
    def comm(self) -> Any:
        return dist.group.WORLD

    @property
    def spoiled(self) -> bool:
        return dist.group.WORLD is None or dist.group.WORLD not in _transports

    def operations_begun(self) -> int | None:
        with self._lock:
            count = getattr(dist.group.WORLD, "_get_sequence_number_for_group", None)
            return count() if count and self._owner.backend == "gloo" else None

    def is_in_collective(self, innermost: FrameType) -> bool:
        module = innermost.f_globals.get("__name__", "")
        is_point_to_point = innermost.f_code.co_name in ("send", "recv")
        return module.startswith(_COLLECTIVE_MODULES) and not is_point_to_point

    def free_peers(self) -> None:
        # Destroying the group frees nobody while a DDP model refers to it. A receive that times
        # out makes gloo close the connection, which fails every operation on both of its ends.
        with self._lock:
            group: Any = dist.group.WORLD
            if group is None or "gloo" not in self._owner.backend:
                return
            for peer in set(range(group.size())) - {group.rank()}:
                with contextlib.suppress(RuntimeError):
                    receive = group.recv([torch.zeros(1, device="cpu")], peer, _UNUSED_TAG)
                    receive.wait(datetime.timedelta(milliseconds=1))

    def is_echo(self, error: BaseException) -> bool:
        signs = ("gloo", "pair closure", "connection closed by peer")
        return any(
            isinstance(link, RuntimeError) and any(sign in str(link).lower() for sign in signs)
            for link in (error, error.__cause__, error.__context__)
        )

    def recover(self) -> None:
        # Destroying a group waits for its unfinished operations, so fail them first.
        self.free_peers()
        with self._lock:
            self._owner._make_default(self._group)

    def close(self) -> None:
        if self._group is not self._owner._job:
            self._owner._make_default(self._owner._job)


def transport_for(comm: World | dist.ProcessGroup) -> TorchTransport:
    if isinstance(comm, World):
        return comm._job
    if comm not in _transports:
        rank, size = rank_and_size(comm)
        store = comm.get_group_store()
        # A group made after another was destroyed may get the same store and name.
        generation = store.add(f"optuna_mn/generation/{rank}", 1)
        store = dist.PrefixStore(f"optuna_mn/{generation}", store)
        _transports[comm] = TorchTransport(store, rank, size)
        uncaught.install(dist.get_rank())
    return _transports[comm]


def rank_and_size(comm: World | dist.ProcessGroup) -> tuple[int, int]:
    return (comm.rank, comm.size) if isinstance(comm, World) else (comm.rank(), comm.size())


def lend(comm: World | dist.ProcessGroup, job: Transport, group: Transport) -> Loan:
    assert isinstance(group, TorchTransport)
    if _world is not None and job is _world._job:
        return _DefaultGroupLoan(_world, group)
    assert isinstance(comm, dist.ProcessGroup)
    if group is job:
        return Loan(comm)
    if group not in _subgroups:
        ranks = dist.get_process_group_ranks(comm)[group.first_rank :][: group.size]
        _subgroups[group] = dist.new_group(
            ranks, backend=dist.get_backend(comm), use_local_synchronization=True
        )
        _transports[_subgroups[group]] = group
    return Loan(_subgroups[group])
