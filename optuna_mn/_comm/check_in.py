"""The check-in before every collective operation, and the two operations built on it."""

from __future__ import annotations

import functools
import hashlib
import pickle
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

from optuna_mn._failure import Failure
from optuna_mn._log import by_rank
from optuna_mn._stack import call_out, place
from optuna_mn.exceptions import LockstepError

T = TypeVar("T")

ABSENT = -(1 << 63)
"""Stands for a rank that has no value to compare."""


@functools.lru_cache(maxsize=4096)
def fingerprint_of(call: str) -> tuple[int, int]:
    """A number and its negative, so that one maximum over the ranks tells whether all agree."""
    # Seven bytes fit a 64-bit integer, also when negated.
    digest = hashlib.blake2b(call.encode(errors="backslashreplace"), digest_size=7).digest()
    fingerprint = int.from_bytes(digest, "little")
    return fingerprint, -fingerprint


def different_calls(who: str, calls: Iterable[tuple[int, str, str]]) -> LockstepError:
    sides = by_rank((rank, f"{call}   {where}") for rank, call, where in calls)
    return LockstepError(
        f"{who} made different calls.\n{sides}\n"
        "Every rank must make the same collective calls in the same order. "
        "Is the call inside `if rank == 0`?"
    )


class Channel(Protocol):
    """What a check-in needs of a transport."""

    rank: int
    size: int

    @property
    def job_rank(self) -> int: ...
    def reduce_max(self, numbers: Sequence[int]) -> Sequence[int]: ...
    def broadcast(self, data: bytes = b"") -> bytes: ...
    def allgather(self, data: bytes) -> list[bytes]: ...


class CheckIn:
    """Lets ranks into a collective operation only when all have come for the same one.

    This one serves outside ``optimize``. During a trial, `Lockstep` takes its place.
    """

    in_optimize = False

    def __init__(self, transport: Channel) -> None:
        self.transport = transport
        self._one_call = threading.RLock()
        self._latest_call = ""
        self._forbids_nesting = False

    def run(
        self,
        call: str,
        action: Callable[[], T],
        value: object = None,
        detail: str = "",
        *,
        may_nest: bool = True,
    ) -> T:
        """Check in for `call`, then do `action`.

        Args:
            value: Something that the ranks are expected to agree on.
            detail: Only labels the call in an error.
            may_nest: `action` does the same on all ranks, so it may make collective calls itself.
        """
        self._enter(call)
        before, self._latest_call = (self._latest_call, self._forbids_nesting), call
        try:
            self._forbids_nesting = True
            self._check_in(call, value, detail)
            self._forbids_nesting = not may_nest
            return action()
        finally:
            self._latest_call, self._forbids_nesting = before
            self._one_call.release()

    def from_first(self, call: str, compute: Callable[[], T]) -> T:
        """Run `compute` on rank 0; return its result, or raise its error, on every rank."""
        return self.run(call, lambda: self._share(call, compute), may_nest=False)

    def from_all(self, call: str, compute: Callable[[], T]) -> list[T]:
        """Run `compute` on each rank; return all results, or raise the first error, on all."""
        transport = self.transport

        def exchange() -> list[Any]:
            sealed, errors = _seal(call, compute, transport.job_rank)
            results = []
            for rank, part in enumerate(transport.allgather(sealed)):
                if errors and rank == transport.rank:
                    raise errors.pop()
                results.append(_open(part))
            return results

        return self.run(call, exchange, may_nest=False)

    def _enter(self, call: str) -> None:
        """Take the lock, or refuse a call that the ranks could not all make in one order."""
        # One rank has no order to keep, so its threads just take turns.
        is_alone = self.transport.size == 1
        if not self._one_call.acquire(blocking=is_alone):
            error = LockstepError(
                f"rank {self.transport.job_rank} called `{call}` at {place()} while another of its "
                f"threads was in `{self._latest_call or 'a call'}`. Collective calls must come "
                "from one thread at a time, in the same order on every rank. Make them all from "
                "one thread."
            )
            self._on_overlap(call, error)
            raise error
        if self._forbids_nesting and not is_alone:
            self._one_call.release()
            raise LockstepError(
                f"rank {self.transport.job_rank} called `{call}` at {place()} inside "
                f"`{self._latest_call}`, while the other ranks were waiting for that to end. Every "
                f"rank must make a collective call, so move it after `{self._latest_call}`."
            )

    def _on_overlap(self, call: str, error: LockstepError) -> None:
        """Called before `error` is raised in the second of two threads."""

    def _check_in(self, call: str, value: object, detail: str) -> None:
        transport = self.transport
        met = transport.reduce_max(fingerprint_of(call))
        if met[0] != -met[1]:
            mine = pickle.dumps((transport.job_rank, call + detail, place()))
            raise different_calls("the ranks", map(pickle.loads, transport.allgather(mine)))

    def _share(self, call: str, compute: Callable[[], T]) -> T:
        transport = self.transport
        if transport.rank == 0:
            sealed, errors = _seal(call, lambda: call_out(compute), transport.job_rank)
            transport.broadcast(sealed)
            if errors:
                raise errors.pop()
        else:
            sealed = transport.broadcast()
        result: T = _open(sealed)
        return result


class BetweenTrials(CheckIn):
    """Refuses collective calls during ``optimize`` that are not part of a trial."""

    in_optimize = True

    def _check_in(self, call: str, value: object, detail: str) -> None:
        raise LockstepError(
            f"rank {self.transport.job_rank} called `{call}` at {place()} between two trials, "
            "where the other ranks cannot join in. Callbacks and samplers run on one rank. Make "
            "the call in the objective, and join any thread that the objective starts."
        )


def _seal(call: str, compute: Callable[[], object], rank: int) -> tuple[bytes, list[BaseException]]:
    """Encode first: an error inside the exchange would leave the other ranks waiting.

    The error comes in a list to be popped, so that no frame of its own traceback refers to it.
    """
    try:
        result = compute()
        try:
            return pickle.dumps((result, None)), []
        except Exception as error:
            raise TypeError(
                f"{call}: rank {rank} cannot send a value to the other ranks, because it cannot "
                f"be pickled ({error}). Use plain data, such as numbers, text, lists and dicts."
            ) from None
    except BaseException as error:
        return pickle.dumps((None, Failure.of(error, rank))), [error]


def _open(sealed: bytes) -> Any:
    result, failure = pickle.loads(sealed)
    if failure is not None:
        raise failure.rebuild()
    return result
