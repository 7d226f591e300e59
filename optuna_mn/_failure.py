"""An exception in a form that can travel between ranks and be stored on a trial."""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import pickle
import re
import signal
import socket
import traceback
from typing import Any

from optuna_mn._compat.probing import VersionError
from optuna_mn._passwords import scrub
from optuna_mn._stack import from_callee
from optuna_mn.exceptions import RemoteError

LAPSED = "HeartbeatLapsed"
"""The `type` of a trial's failure if its job has gone without a word."""

Catch = tuple[type[BaseException], ...]

_MAX_MESSAGE = 4_000
_MAX_TRACEBACK = 16_000
_MAX_PICKLE = 1 << 20
_ORIGIN = "_optuna_mn_origin"
_GPU_CLASSES = ("AcceleratorError", "CUDARuntimeError", "CUDADriverError")
# What torch reports from cuBLAS and from extensions has no class of its own.
_GPU_WORDS = re.compile("CUDA error|device-side assert")


class RemoteTraceback(Exception):
    """The ``__cause__`` of an exception that was first raised on another rank."""


@dataclasses.dataclass(frozen=True)
class Failure:
    rank: int | None
    host: str | None
    type: str
    message: str
    traceback: str = ""
    interrupted: bool = False
    """Lost to a signal or a crash, rather than through a fault of its own."""
    caught: bool = False
    """Whether ``catch`` applies, as judged by the rank that raised."""
    pickled: bytes | None = None
    signum: int | None = None
    """The signal, if this stands for Ctrl-C or SIGTERM."""
    classes: frozenset[str] = frozenset()
    """The full names of the exception's class and its bases, which travel even if it cannot."""
    is_of_a_gpu: bool = False
    """The exception, or one that led to it, came from a GPU's runtime."""

    @classmethod
    def of(
        cls,
        error: BaseException,
        rank: int | None,
        *,
        catch: Catch = (),
        interrupted: bool = False,
    ) -> Failure:
        caught = isinstance(error, Exception) and isinstance(error, catch)
        # Every trial would fail alike.
        caught = caught and not isinstance(error, VersionError)
        if (origin := origin_of(error)) is not None:
            return dataclasses.replace(origin, caught=caught)
        lines = traceback.format_exception(type(error), error, from_callee(error.__traceback__))
        return cls(
            rank=rank,
            host=socket.gethostname(),
            type=type(error).__name__,
            message=_tidy(_message(error), _MAX_MESSAGE),
            traceback=_tidy("".join(lines), _MAX_TRACEBACK),
            interrupted=interrupted or isinstance(error, KeyboardInterrupt),
            caught=caught,
            pickled=_pickle(error),
            classes=frozenset(map(_full_name, type(error).__mro__)),
            is_of_a_gpu=any(map(_is_of_a_gpu, _chain(error))),
        )

    @classmethod
    def of_signal(cls, signum: int, rank: int | None, stack: str = "") -> Failure:
        """Ctrl-C or SIGTERM, as the exception that it usually amounts to."""
        error = KeyboardInterrupt() if signum == signal.SIGINT else SystemExit(128 + signum)
        message = f"Stopped by {signal.Signals(signum).name}."
        failure = cls.of(error, rank, interrupted=True)
        text = f"{stack}\n{message}"
        return dataclasses.replace(failure, message=message, traceback=text, signum=signum)

    @property
    def where(self) -> str:
        who = "the driver" if self.rank is None else f"rank {self.rank}"
        return f"{who} (host {self.host})"

    def is_a(self, *kinds: builtins.type[BaseException] | str) -> bool:
        """As ``isinstance``. A class that must not be imported here is given by its full name."""
        return any(
            (kind if isinstance(kind, str) else _full_name(kind)) in self.classes for kind in kinds
        )

    def record(self) -> dict[str, Any]:
        """The value of the failed trial's user attribute."""
        fields = ("rank", "host", "type", "message", "traceback", "interrupted")
        record = {field: getattr(self, field) for field in fields}
        return record | {"message": scrub(self.message), "traceback": scrub(self.traceback)}

    def rebuild(self) -> BaseException:
        """A copy of the exception, with the first rank's traceback as its cause."""
        error = _unpickle(self.pickled)
        if error is None:
            error = RemoteError(f"{self.type} on {self.where}: {self.message}")
        # Through `object`, because a frozen dataclass can be an exception too.
        cause = RemoteTraceback(f"on {self.where}\n{self.traceback.rstrip()}")
        object.__setattr__(error, "__cause__", cause)
        vars(error)[_ORIGIN] = self
        return error


def origin_of(error: BaseException) -> Failure | None:
    """The failure that `error` was rebuilt from, if it is a copy."""
    origin: Failure | None = vars(error).get(_ORIGIN)
    return origin


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _chain(error: BaseException) -> list[BaseException]:
    """The error and those that led to it, as a traceback shows them."""
    chain: dict[int, BaseException] = {}
    link: BaseException | None = error
    while link is not None and id(link) not in chain:
        chain[id(link)] = link
        hides_context = link.__cause__ is not None or link.__suppress_context__
        link = link.__cause__ if hides_context else link.__context__
    return list(chain.values())


def _is_of_a_gpu(error: BaseException) -> bool:
    has_its_class = any(kind.__name__ in _GPU_CLASSES for kind in type(error).__mro__)
    return has_its_class or bool(_GPU_WORDS.search(_message(error)))


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<str() failed>"


def _tidy(text: str, limit: int) -> str:
    # This comes first, since a URL that has been cut can no longer be recognised.
    text = scrub(text)
    if len(text) > limit:
        text = f"{text[: limit // 2]}\n[...]\n{text[-limit // 2 :]}"
    return text


def _pickle(error: BaseException) -> bytes | None:
    with contextlib.suppress(Exception):
        pickled = pickle.dumps((error, error.args))
        if len(pickled) <= _MAX_PICKLE and type(_unpickle(pickled)) is type(error):
            return pickled
    return None


def _unpickle(pickled: bytes | None) -> BaseException | None:
    if pickled is not None:
        with contextlib.suppress(Exception):
            error, args = pickle.loads(pickled)
            if isinstance(error, BaseException):
                # An `__init__` that formats its argument has now formatted it twice.
                object.__setattr__(error, "args", args)
                return error
    return None
