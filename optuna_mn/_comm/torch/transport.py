"""The transport over torch.distributed: a private gloo group and a store, never the GPU."""

from __future__ import annotations

import atexit
import datetime
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from optuna_mn._comm.transport import Bytes, Mailbox, PeerLost, Transport, cut

CONNECT_TIMEOUT = datetime.timedelta(minutes=30)
# Ranks may be any time apart. Bounding a wait is the watchdog's job.
_FOR_EVER = datetime.timedelta(days=3650)
_CHUNK = 1 << 30
_TAG = 0x6F6D6F

_open: weakref.WeakSet[TorchTransport] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """End gloo's threads while Python is still whole."""
    for transport in _open:
        del transport._gloo


class _StoreMailbox(Mailbox):
    def __init__(self, store: dist.Store, transport: Transport) -> None:
        # A connection of its own: the main thread's waits on the store hold the shared one.
        self._store = dist.PrefixStore("mail", store.clone())  # type: ignore[attr-defined]
        self._transport = transport
        self._counted = 0
        self._awaited: list[int] = []
        """The slots that senders have taken, and that have not been read."""

    def post(self, rank: int, message: bytes) -> None:
        slot = self._store.add(f"{rank}/count", 1)
        self._store.set(f"{rank}/{slot}", message)  # type: ignore[arg-type]

    def collect(self) -> list[bytes]:
        """It never waits for a slot to be filled, since its sender may have frozen in `post`."""
        rank = self._transport.rank
        before, self._counted = self._counted, self._store.add(f"{rank}/count", 0)
        self._awaited += range(before + 1, self._counted + 1)
        # Asking for the last first keeps one sender's messages in their order.
        filled = [slot for slot in reversed(self._awaited) if self._store.check([f"{rank}/{slot}"])]
        messages = []
        for slot in reversed(filled):
            messages.append(self._store.get(f"{rank}/{slot}"))
            self._store.delete_key(f"{rank}/{slot}")
            self._awaited.remove(slot)
        return messages

    def empty(self) -> None:
        self._transport.barrier()
        self.collect()
        # The store may live in rank 0, which must not exit while another rank still reads.
        self._transport.barrier()


class TorchTransport(Transport):
    """Collectives run on a binomial tree of point-to-point messages.

    Gloo's own collectives hand each operation to a worker thread, and need parts of equal size.
    """

    def __init__(
        self, store: dist.Store, rank: int, size: int, first_rank: int = 0, borrowed: object = None
    ) -> None:
        """`borrowed` is the gloo backend of an objective's group, to use instead of a new one."""
        self.store = store
        self._is_borrowed = borrowed is not None
        # Not registered with torch, so that `destroy_process_group()` leaves it alone.
        self._gloo: Any = borrowed or dist.ProcessGroupGloo(
            dist.PrefixStore("control", store), rank, size, CONNECT_TIMEOUT
        )
        _open.add(self)
        lowest_bit = rank & -rank or size
        self._parent = rank - lowest_bit if rank else None
        reach = [1 << bit for bit in range(size.bit_length())]
        self._children = [rank + step for step in reach if step < min(lowest_bit, size - rank)]
        super().__init__(rank, size, first_rank)
        self.mailbox = _StoreMailbox(store, self)

    def reduce_max(self, numbers: Sequence[int]) -> Sequence[int]:
        mine = np.array(numbers, np.int64)
        theirs = np.empty_like(mine)
        for child in self._children:
            self._move(self._gloo.recv, theirs.data, child)
            np.maximum(mine, theirs, out=mine)
        if self._parent is not None:
            self._move(self._gloo.send, mine.data, self._parent)
        self._broadcast_into(mine.data)
        result: list[int] = mine.tolist()
        return result

    def allgather_into(self, part: Bytes, whole: Bytes, sizes: Sequence[int]) -> None:
        cut(whole, sizes)[self.rank][:] = part

        def subtree(root: int) -> memoryview:
            return whole[sum(sizes[:root]) : sum(sizes[: root + (root & -root)])].data

        for child in self._children:
            self._move(self._gloo.recv, subtree(child), child)
        if self._parent is not None:
            self._move(self._gloo.send, subtree(self.rank), self._parent)
        self._broadcast_into(whole.data)

    def _broadcast_into(self, buffer: memoryview) -> None:
        if self._parent is not None:
            self._move(self._gloo.recv, buffer, self._parent)
        for child in reversed(self._children):
            self._move(self._gloo.send, buffer, child)

    def _move(self, operation: Any, buffer: memoryview, peer: int) -> None:
        for start in range(0, buffer.nbytes, _CHUNK):
            tensor = torch.frombuffer(buffer.cast("B")[start : start + _CHUNK], dtype=torch.uint8)
            try:
                operation([tensor], peer, _TAG).wait(_FOR_EVER)
            except RuntimeError as error:
                if self._is_borrowed:
                    raise
                raise PeerLost(
                    f"rank {self.job_rank} lost its connection to rank {self.first_rank + peer}, "
                    f"which has exited or is unreachable ({error})"
                ) from None

    def _split(self, size: int) -> Transport:
        first_rank = self.rank - self.rank % size
        store = dist.PrefixStore(f"group/{size}/{first_rank}", self.store)
        return TorchTransport(store, self.rank - first_rank, size, first_rank)

    def abort(self, exit_code: int) -> None:
        """There is no call for it: launchers end the job when a rank exits non-zero."""
