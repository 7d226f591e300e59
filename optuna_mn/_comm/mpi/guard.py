"""The objective's ``comm`` under MPI, which checks in before each blocking collective.

That way no rank enters a collective that a failed rank will never join.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from optuna_mn._comm.environment import ExportingComm
from optuna_mn._comm.mpi.transport import MpiTransport, receive_all

_ON_OBJECTS = "barrier bcast gather scatter allgather alltoall reduce allreduce scan exscan"
_ON_BUFFERS = (
    "Barrier Bcast Gather Gatherv Scatter Scatterv Allgather Allgatherv Alltoall Alltoallv "
    "Alltoallw Reduce Allreduce Reduce_scatter Reduce_scatter_block Scan Exscan"
)
_CONSTRUCTORS = (
    "Clone Dup Dup_with_info Split Split_type Create Create_cart Create_graph Create_dist_graph "
    "Create_dist_graph_adjacent"
)

# These do not check in. A call of one still shows that the ranks talk to each other.
_UNGUARDED = (
    "send Send isend Isend ssend Ssend issend Issend recv Recv irecv Irecv sendrecv Sendrecv "
    "Sendrecv_replace Send_init Recv_init Idup py2f"
)
# `pure_nccl` does these without MPI, so guarding its `mpi_comm` is not enough. Double buffering
# and batch normalisation call the last two directly.
_CHAINERMN_COLLECTIVES = (
    "bcast_data",
    "multi_node_mean_grad",
    "_multi_node_mean_grad_async",
    "_multi_node_mean_nccl",
)
# ChainerMN makes these on first use, for the ranks of its `mpi_comm`.
_CHAINERMN_LAZY = ("nccl_comm", "inter_mpi_comm", "intra_nccl_comm")


class GuardedComm(MPI.Intracomm):
    _transport: MpiTransport | None = None
    was_used = False
    """Whether this rank has made a call on it that does not check in."""
    _begun = 0
    """How many non-blocking collectives this rank has started."""

    def Free(self) -> None:
        if self._transport is not None:
            raise RuntimeError("The objective's `comm` serves later trials too: do not free it.")
        super().Free()

    free = Free


def _checking_in(name: str) -> Callable[..., Any]:
    method = getattr(MPI.Intracomm, name)
    # The two spellings of a barrier are one MPI call, so ranks may mix them.
    call = "comm.Barrier" if name == "barrier" else f"comm.{name}"

    @functools.wraps(method)
    def guarded(self: GuardedComm, *args: Any, **kwargs: Any) -> Any:
        transport = self._transport
        if transport is None or not transport.check_in.in_optimize:
            return method(self, *args, **kwargs)
        return transport.check_in.run(call, functools.partial(method, self, *args, **kwargs))

    return guarded


def _noting(name: str, *, is_collective: bool) -> Callable[..., Any]:
    method = getattr(MPI.Intracomm, name)

    @functools.wraps(method)
    def noted(self: GuardedComm, *args: Any, **kwargs: Any) -> Any:
        self.was_used = True
        self._begun += is_collective
        return method(self, *args, **kwargs)

    return noted


for _name in f"{_ON_OBJECTS} {_ON_BUFFERS} {_CONSTRUCTORS}".split():
    setattr(GuardedComm, _name, _checking_in(_name))
for _name in _ON_BUFFERS.split():
    setattr(GuardedComm, f"I{_name.lower()}", _noting(f"I{_name.lower()}", is_collective=True))
for _name in _UNGUARDED.split():
    setattr(GuardedComm, _name, _noting(_name, is_collective=False))


class MpiTrialComm(ExportingComm):
    def __init__(self, group: MpiTransport, *, is_whole_job: bool) -> None:
        self._group = group
        if not isinstance(group.for_objectives, GuardedComm):
            # mpi4py duplicates a communicator at its first reduction of objects, and holds the GIL
            # meanwhile. If a peer were lost at that moment of a trial, no watchdog could run.
            # The barrier waits for late ranks without the GIL.
            group.barrier()
            group.for_objectives.allreduce(0)
        super().__init__(self._guarded(), group, is_whole_job=is_whole_job)

    def _guarded(self) -> GuardedComm:
        group = self._group
        if not isinstance(group.for_objectives, GuardedComm):
            guarded = GuardedComm(group.for_objectives)
            guarded._transport = group
            group.for_objectives = guarded
        return group.for_objectives

    def _use(self, guarded: GuardedComm) -> None:
        self._comm = guarded

    def rebuild(self) -> None:
        super().rebuild()
        guarded = self._guarded()
        # The next trial must not receive what was sent to a rank that failed.
        receive_all(guarded)
        most, least = self._group.reduce_max((guarded._begun, -guarded._begun))
        if most != -least:
            # A collective that only some ranks began cannot be withdrawn, so leave it behind.
            self._group.renew_objectives_comm()
            self._use(self._guarded())


class ChainerMNTrialComm(MpiTrialComm):
    """Guards a ChainerMN communicator in place, so that it keeps its class, settings and NCCL."""

    def __init__(self, comm: Any, group: MpiTransport, *, is_whole_job: bool) -> None:
        super().__init__(group, is_whole_job=is_whole_job)
        guarded = self._comm
        self._comm = comm if is_whole_job else self._for_group(comm)
        self._undo = contextlib.ExitStack()
        # Any object with `mpi_comm` will do. One that cannot be changed stays unguarded.
        with contextlib.suppress(AttributeError):
            self._replace("mpi_comm", guarded)
            for name in _CHAINERMN_COLLECTIVES:
                if hasattr(comm, name):
                    self._replace(name, self._checking_in(name, getattr(self._comm, name)))

    def _for_group(self, comm: Any) -> Any:
        """Made once, since NCCL starts lazily and slowly."""
        if id(comm) not in self._group.chainermn_copies:
            part = copy.copy(comm)
            part.mpi_comm = self._guarded()
            for name in _CHAINERMN_LAZY:
                if hasattr(part, name):
                    setattr(part, name, None)
            if hasattr(part, "_init_ranks"):
                part._init_ranks()
                # It chooses the GPU, so it must differ between groups on one host.
                part._intra_rank = comm.intra_rank
            self._group.chainermn_copies[id(comm)] = (comm, part)
        return self._group.chainermn_copies[id(comm)][1]

    def _checking_in(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(*args: Any, **kwargs: Any) -> Any:
            check_in, action = self._group.check_in, functools.partial(method, *args, **kwargs)
            return check_in.run(f"comm.{name}", action) if check_in.in_optimize else action()

        return guarded

    def _replace(self, name: str, value: object) -> None:
        comm, old = self._comm, getattr(self._comm, name)
        is_method = name != "mpi_comm" and name not in getattr(comm, "__dict__", ())
        setattr(comm, name, value)
        if is_method:
            self._undo.callback(delattr, comm, name)
        else:
            self._undo.callback(setattr, comm, name, old)

    def _use(self, guarded: GuardedComm) -> None:
        with contextlib.suppress(AttributeError):
            self._comm.mpi_comm = guarded

    def close(self) -> None:
        self._undo.close()
