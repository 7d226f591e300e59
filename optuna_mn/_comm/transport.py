"""What the rest of the package needs from MPI or torch.distributed."""

from __future__ import annotations

import abc
import contextlib
import itertools
import socket
from collections.abc import Iterator, Sequence

import numpy as np
import numpy.typing as npt

from optuna_mn._comm.check_in import CheckIn

Bytes = npt.NDArray[np.uint8]

# A broadcast sends this much at once, so that a short answer needs no second round for its length.
_FRAME = 512
_HEADER = 8


class PeerLost(ConnectionError):
    """The transport itself broke: a rank was killed, or its host is unreachable."""


class Mailbox(abc.ABC):
    """Small messages between ranks, for use by one thread while the main thread is busy."""

    @abc.abstractmethod
    def post(self, rank: int, message: bytes) -> None:
        """Send without waiting for the receiver."""

    @abc.abstractmethod
    def collect(self) -> list[bytes]:
        """Return what has arrived, in each sender's order."""

    @abc.abstractmethod
    def empty(self) -> None:
        """Collective: discard every message still on its way."""


class Transport(abc.ABC):
    """A private channel between the ranks of one communicator.

    Methods are collective unless they say otherwise. A waiting rank does not burn a core.
    """

    mailbox: Mailbox | None = None
    """None where a second thread may not communicate."""

    def __init__(self, rank: int, size: int, first_rank: int) -> None:
        self.rank = rank
        self.size = size
        self.first_rank = first_rank
        """The job-wide rank of this transport's rank 0."""
        self.check_in = CheckIn(self)
        self.hosts = [host.decode() for host in self.allgather(socket.gethostname().encode())]
        self._groups: dict[int, Transport] = {}

    @property
    def job_rank(self) -> int:
        return self.first_rank + self.rank

    @property
    def local_rank(self) -> int:
        return self.hosts[: self.rank].count(self.hosts[self.rank])

    @abc.abstractmethod
    def reduce_max(self, numbers: Sequence[int]) -> Sequence[int]:
        """The element-wise maximum of a few 64-bit integers."""

    @abc.abstractmethod
    def allgather_into(self, part: Bytes, whole: Bytes, sizes: Sequence[int]) -> None:
        """Fill `whole` with every rank's `part`, in rank order. There is no size limit."""

    @abc.abstractmethod
    def abort(self, exit_code: int) -> None:
        """Local, from any thread: ask the launcher to end the job, where there is a way to."""

    @abc.abstractmethod
    def _broadcast_into(self, buffer: memoryview) -> None: ...

    @abc.abstractmethod
    def _split(self, size: int) -> Transport: ...

    @contextlib.contextmanager
    def checking_in_with(self, check_in: CheckIn) -> Iterator[None]:
        """Local: have `check_in` admit this transport's collective calls for a while."""
        before, self.check_in = self.check_in, check_in
        try:
            yield
        finally:
            self.check_in = before

    def barrier(self) -> None:
        self.reduce_max((0,))

    def signature(self, data: bytes | memoryview) -> bytes:
        """Local: what shows the other ranks that `data` is from this one, where that is needed."""
        return b""

    def verify(self, data: bytes | memoryview, signature: bytes) -> None:  # noqa: B027
        """Local: raise unless one of the ranks has signed `data`."""

    def broadcast(self, data: bytes = b"") -> bytes:
        """Rank 0's `data`."""
        return data if self.size == 1 else self._broadcast(data)

    def _broadcast(self, data: bytes) -> bytes:
        room = _FRAME - _HEADER
        frame = bytearray((len(data).to_bytes(_HEADER, "little") + data[:room]).ljust(_FRAME))
        self._broadcast_into(memoryview(frame))
        length = int.from_bytes(frame[:_HEADER], "little")
        if length <= room:
            return bytes(frame[_HEADER : _HEADER + length])
        whole = bytearray(data if self.rank == 0 else length)
        self._broadcast_into(memoryview(whole))
        return bytes(whole)

    def allgather(self, data: bytes) -> list[bytes]:
        """Every rank's `data`, in rank order."""
        numbers = [0] * self.size
        numbers[self.rank] = len(data)
        sizes = self.reduce_max(numbers)
        whole = np.empty(sum(sizes), np.uint8)
        self.allgather_into(np.frombuffer(data, np.uint8), whole, sizes)
        return [part.tobytes() for part in cut(whole, sizes)]

    def group(self, size: int) -> Transport:
        """The transport of this rank's group of `size` consecutive ranks, made once."""
        if size == self.size:
            return self
        if size not in self._groups:
            self._groups[size] = self._split(size)
        return self._groups[size]


def cut(whole: Bytes, sizes: Sequence[int]) -> list[Bytes]:
    """Views of the consecutive parts of `whole`."""
    ends = itertools.accumulate(sizes)
    return [whole[end - size : end] for end, size in zip(ends, sizes, strict=True)]
