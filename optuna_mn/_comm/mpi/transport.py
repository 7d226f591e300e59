"""The transport over MPI. Importing this module initialises MPI."""

from __future__ import annotations

import itertools
import math
import os
import time
from array import array
from collections.abc import Sequence
from typing import Any

from optuna_mn._comm import launcher, slow_join, uncaught
from optuna_mn._comm.transport import Bytes, Mailbox, Transport, cut

try:
    import mpi4py.run
    from mpi4py import MPI
except ModuleNotFoundError:
    raise ImportError(
        "This needs mpi4py, which has been removed. Run `pip install mpi4py`. With PyTorch you "
        "need no MPI: pass `comm=optuna_mn.torch.world()`."
    ) from None
except (ImportError, RuntimeError) as error:
    raise ImportError(
        "mpi4py found no MPI library. Load your cluster's MPI (such as `module load openmpi`), or "
        "install one with `pip install mpich`. With PyTorch you need none: pass "
        f"`comm=optuna_mn.torch.world()`. mpi4py said: {error}"
    ) from None

# Counts and offsets are C ints before MPI 4.
_MAX_COUNT = (1 << 31) - 1
_SPIN_SECONDS = 0.002
_LONGEST_NAP = 0.005
_EXIT_PATIENCE = 5.0


def wait(request: MPI.Request, patience: float = math.inf) -> bool:
    """Wait without burning a core, as ``Wait`` would, and let signal handlers run meanwhile."""
    if request.Test():
        return True
    start = time.monotonic()
    while not request.Test():
        waited = time.monotonic() - start
        if waited < _SPIN_SECONDS:
            os.sched_yield()
        elif waited < patience:
            time.sleep(min(waited / 64, _LONGEST_NAP))
        else:
            return False
    return True


def receive_all(comm: MPI.Intracomm) -> list[bytes]:
    """Take every message that has arrived on `comm`."""
    messages = []
    status = MPI.Status()
    # A probe may only make progress, and report the message the next time.
    while (found := comm.Improbe(status=status) or comm.Improbe(status=status)) is not None:
        buffer = bytearray(status.Get_count(MPI.BYTE))
        found.Recv([buffer, MPI.BYTE])
        messages.append(bytes(buffer))
    return messages


class _MpiMailbox(Mailbox):
    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = comm
        self._unconfirmed: list[MPI.Request] = []

    def post(self, rank: int, message: bytes) -> None:
        self._unconfirmed.append(self._comm.Issend([message, MPI.BYTE], rank))

    def collect(self) -> list[bytes]:
        self._unconfirmed = [request for request in self._unconfirmed if not request.Test()]
        return receive_all(self._comm)

    def empty(self) -> None:
        # A synchronous send completes only once it is received, so after this barrier none is left.
        while self._unconfirmed:
            self.collect()
            os.sched_yield()
        barrier = self._comm.Ibarrier()
        while not wait(barrier, _SPIN_SECONDS):
            self.collect()


class MpiTransport(Transport):
    def __init__(self, private: MPI.Intracomm, first_rank: int = 0) -> None:
        self._comm = private
        self._aside = private.Dup()
        self.for_objectives = private.Dup()
        self.chainermn_copies: dict[int, tuple[Any, Any]] = {}
        """This group's copy of each ChainerMN communicator, beside the original, by its id."""
        super().__init__(private.rank, private.size, first_rank)
        if not self.reduce_max((MPI.Query_thread() != MPI.THREAD_MULTIPLE,))[0]:
            self.mailbox = _MpiMailbox(self._aside)

    def reduce_max(self, numbers: Sequence[int]) -> Sequence[int]:
        buffer = array("q", numbers)
        wait(self._comm.Iallreduce(MPI.IN_PLACE, [buffer, MPI.INT64_T], MPI.MAX))
        return buffer

    def allgather_into(self, part: Bytes, whole: Bytes, sizes: Sequence[int]) -> None:
        if len(whole) <= _MAX_COUNT:
            offsets = [0, *itertools.accumulate(sizes[:-1])]
            self._comm.Allgatherv([part, MPI.BYTE], [whole, (list(sizes), offsets), MPI.BYTE])
            return
        for root, piece in enumerate(cut(whole, sizes)):
            if root == self.rank:
                piece[:] = part
            self._broadcast_into(piece.data, root)

    def _broadcast_into(self, buffer: memoryview, root: int = 0) -> None:
        for start in range(0, len(buffer), _MAX_COUNT):
            wait(self._comm.Ibcast([buffer[start : start + _MAX_COUNT], MPI.BYTE], root))

    def _split(self, size: int) -> Transport:
        first_rank = self.rank - self.rank % size
        return MpiTransport(MPI.Intracomm(self._comm.Split(first_rank, self.rank)), first_rank)

    def renew_objectives_comm(self) -> None:
        self.for_objectives = self._comm.Dup()

    def abort(self, exit_code: int) -> None:
        # This breaks the rule of a lower thread level, at no cost to a process that is ending. A
        # plain exit is not enough: MPICH's launcher often misses it, and leaves the other ranks.
        if MPI.COMM_WORLD.size > 1:
            MPI.COMM_WORLD.Abort(exit_code)

    def leave_after_error(self) -> None:
        """End the job at exit, unless every rank turns out to be leaving as well.

        Otherwise this rank would wait in ``MPI_Finalize`` for ranks that are waiting for it.
        """
        if MPI.Is_finalized():
            return
        spans_job = self._aside and self.size == MPI.COMM_WORLD.size
        if not (spans_job and wait(self._aside.Ibarrier(), _EXIT_PATIENCE)):
            mpi4py.run.set_abort_status(1)

    def free(self) -> None:
        for group in self._groups.values():
            assert isinstance(group, MpiTransport)
            group.free()
        for comm in (self._comm, self._aside, self.for_objectives):
            MPI.Intracomm(comm).free()
        self._aside = MPI.Intracomm()


# As an attribute of the user's communicator, a transport is made once and is freed along with it.
_KEY = MPI.Comm.Create_keyval(delete_fn=lambda comm, key, transport: transport.free())


def checked(comm: object) -> MPI.Intracomm:
    """`comm` itself, or the whole job for None."""
    if comm is None:
        comm = MPI.COMM_WORLD
    if not isinstance(comm, MPI.Intracomm) or not comm:
        raise TypeError(
            f"`comm` must be an MPI intracommunicator that this rank is in, not {comm!r}."
        )
    if MPI.COMM_WORLD.size == 1 and comm != MPI.COMM_SELF:
        launcher.refuse_worlds_of_one()
    return comm


def transport_for(comm: object) -> MpiTransport:
    handle = checked(comm)
    found = getattr(handle, "_transport", None) or handle.Get_attr(_KEY)
    if isinstance(found, MpiTransport):
        return found
    duplicate, request = MPI.Intracomm(handle).Idup()
    hint = "Does every rank of `comm` make this call?"
    with slow_join.logged(handle.rank, f"all {handle.size} ranks", hint):
        wait(request)
    transport = MpiTransport(duplicate)
    handle.Set_attr(_KEY, transport)
    if MPI.COMM_WORLD.size > 1:
        uncaught.install(MPI.COMM_WORLD.rank, transport.leave_after_error)
    return transport
