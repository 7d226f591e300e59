"""The check-in before every collective operation, and the two operations built on it."""

from __future__ import annotations

import functools
import hashlib
import pickle
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from optuna_mn._failure import Failure
from optuna_mn._log import by_rank
from optuna_mn._stack import place
from optuna_mn.exceptions import LockstepError

if TYPE_CHECKING:
    from optuna_mn._transport.base import Transport

T = TypeVar("T")

ABSENT = -(1 << 63)
"""In a lane: this rank has nothing to compare."""


def digest(data: bytes) -> int:
    """A number that fits a lane, also when negated."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest(), "little")


@functools.lru_cache(maxsize=4096)
def lanes_for(call: str) -> tuple[int, ...]:
    """A check-in: the call, a value, and two flags that any rank may raise.

    The call and the value each go in twice, once negated, so that a single maximum over the
    ranks tells whether all gave the same.
    """
    fingerprint = digest(call.encode(errors="backslashreplace"))
    return (fingerprint, -fingerprint, ABSENT, ABSENT, 0, 0)


def different_calls(who: str, calls: Iterable[tuple[int, str, str]]) -> LockstepError:
    sides = by_rank((rank, f"{call}   {where}") for rank, call, where in calls)
    return LockstepError(
        f"{who} made different calls.\n{sides}\n"
        "Every rank must make the same collective calls in the same order. "
        "Is the call inside `if rank == 0`?"
    )


class Gate:
    """Lets ranks into a collective operation only when all have come for the same one.

    This gate serves between trials. During a trial, `Lockstep` takes its place.
    """

    in_trial = False

    def __init__(self, transport: Transport) -> None:
        self.transport = transport

    def run(self, call: str, action: Callable[[], T], value: object = None, detail: str = "") -> T:
        """Check in for `call`, then do `action`.

        `value` is something that the ranks are expected to agree on. `detail` only labels the
        call in an error.
        """
        transport = self.transport
        met = transport.reduce_max(lanes_for(call))
        if met[0] != -met[1]:
            mine = pickle.dumps((transport.job_rank, call + detail, place()))
            raise different_calls("the ranks", map(pickle.loads, transport.allgather(mine)))
        return action()

    def from_first(
        self, call: str, compute: Callable[[], T], value: object = None, detail: str = ""
    ) -> T:
        """Run `compute` on rank 0; return its result, or raise its error, on every rank."""
        transport = self.transport

        def answer() -> Any:
            if transport.rank != 0:
                return _open(transport.broadcast())
            sealed, errors = _seal(call, compute, transport.job_rank)
            transport.broadcast(sealed)
            if errors:
                raise errors.pop()
            return _open(sealed)

        result: T = self.run(call, answer, value, detail)
        return result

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

        return self.run(call, exchange)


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
