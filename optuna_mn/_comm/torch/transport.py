"""The transport over torch.distributed: a private gloo group and a store, never the GPU."""

from __future__ import annotations

import atexit
import datetime
import os
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from optuna_mn._comm import environment, signing
from optuna_mn._comm.torch import interface
from optuna_mn._comm.transport import Bytes, Mailbox, PeerLost, Transport, cut
from optuna_mn._compat import torch as torch_internals
from optuna_mn._log import logger

CONNECT_TIMEOUT = datetime.timedelta(minutes=30)
# Ranks may be any time apart. Bounding a wait is the watchdog's job.
_FOR_EVER = datetime.timedelta(days=3650)
_CHUNK = 1 << 30
_PREFIX_BYTES = 8
_TAG = 0x6F6D6F

_open: weakref.WeakSet[TorchTransport] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """End gloo's threads while Python is still whole."""
    for transport in _open:
        del transport._gloo


class _StoreMailbox(Mailbox):
    def __init__(self, store: dist.Store, transport: Transport, signer: signing.Signer) -> None:
        self._store = store
        self._transport = transport
        self._signer = signer
        self._has_warned = False
        self._counted = 0
        self._awaited: list[int] = []
        """The slots that senders have taken, and that have not been read."""

    def post(self, rank: int, message: bytes) -> None:
        slot = self._store.add(f"{rank}/count", 1)
        signed = self._signer.signature(message, f"{rank}/{slot}") + message
        self._store.set(f"{rank}/{slot}", signed)  # type: ignore[arg-type]

    def collect(self) -> list[bytes]:
        """It never waits for a slot to be filled, since its sender may have frozen in `post`."""
        rank = self._transport.rank
        before, self._counted = self._counted, self._store.add(f"{rank}/count", 0)
        self._awaited += range(before + 1, self._counted + 1)
        # Asking for the last first keeps one sender's messages in their order.
        filled = [slot for slot in reversed(self._awaited) if self._store.check([f"{rank}/{slot}"])]
        messages = []
        for slot in reversed(filled):
            signature, message = _apart(self._store.get(f"{rank}/{slot}"))
            self._store.delete_key(f"{rank}/{slot}")
            self._awaited.remove(slot)
            if self._signer.is_signed(message, signature, f"{rank}/{slot}"):
                messages.append(message)
            elif not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "A message in torch's store is from no rank of this job, and is dropped "
                    "unread. Another program is writing to the port of that store."
                )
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
        # The mailbox needs its own connection, since a wait on the store holds the shared one.
        root = torch_internals.connect_again(store, CONNECT_TIMEOUT)
        is_on_one_host = size == 1 or environment.says_one_host()
        if not (is_on_one_host or self._is_borrowed):
            interface.choose(store, rank, size, getattr(root, "host", None))
        # Not registered with torch, so that `destroy_process_group()` leaves it alone.
        with environment.on_loopback_if(is_on_one_host):
            self._gloo: Any = borrowed or dist.ProcessGroupGloo(
                dist.PrefixStore("control", store), rank, size, CONNECT_TIMEOUT
            )
        _open.add(self)
        lowest_bit = rank & -rank or size
        self._parent = rank - lowest_bit if rank else None
        reach = [1 << bit for bit in range(size.bit_length())]
        self._children = [rank + step for step in reach if step < min(lowest_bit, size - rank)]
        drawn = bytearray(os.urandom(signing.SIZE + _PREFIX_BYTES))
        self._broadcast_into(memoryview(drawn))
        self._signer = signing.Signer(bytes(drawn[: signing.SIZE]))
        super().__init__(rank, size, first_rank)
        mail = dist.PrefixStore(f"optuna_mn/mail/{drawn[signing.SIZE :].hex()}", root)
        self.mailbox = _StoreMailbox(mail, self, self._signer)

    def signature(self, data: bytes | memoryview) -> bytes:
        return self._signer.signature(data)

    def verify(self, data: bytes | memoryview, signature: bytes) -> None:
        # Gloo's addresses are in the store, so whoever writes there could pose as a rank.
        if not self._signer.is_signed(data, signature):
            raise PeerLost(
                f"rank {self.job_rank} has received a message that no rank of its job has signed. "
                f"Give {signing.SECRET_VARIABLE} the same value on every rank, or on none. If it "
                "has, another program has posed as a rank."
            )

    def allgather(self, data: bytes) -> list[bytes]:
        return list(map(self._verified, super().allgather(self.signature(data) + data)))

    def _broadcast(self, data: bytes) -> bytes:
        if self.rank != 0:
            return self._verified(super()._broadcast(b""))
        super()._broadcast(self.signature(data) + data)
        return data

    def _verified(self, signed: bytes) -> bytes:
        signature, data = _apart(signed)
        self.verify(data, signature)
        return data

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


def _apart(signed: bytes) -> tuple[bytes, bytes]:
    return signed[: signing.SIZE], signed[signing.SIZE :]
