"""An exception in a form that can travel between ranks and be stored on a trial."""

from __future__ import annotations

import contextlib
import dataclasses
import pickle
import signal
import socket
import traceback
from typing import Any

from optuna_mn._passwords import scrub
from optuna_mn._stack import from_callee
from optuna_mn.exceptions import RemoteError

FAILURE_ATTR = "optuna_mn:failure"

Catch = tuple[type[BaseException], ...]

_MAX_MESSAGE = 4_000
_MAX_TRACEBACK = 16_000
_MAX_PICKLE = 1 << 20
_ORIGIN = "_optuna_mn_origin"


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
        if (origin := origin_of(error)) is not None:
            return dataclasses.replace(origin, caught=caught)
        try:
            message = str(error)
        except Exception:
            message = "<str() failed>"
        lines = traceback.format_exception(type(error), error, from_callee(error.__traceback__))
        return cls(
            rank=rank,
            host=socket.gethostname(),
            type=type(error).__name__,
            message=_tidy(message, _MAX_MESSAGE),
            traceback=_tidy("".join(lines), _MAX_TRACEBACK),
            interrupted=interrupted or isinstance(error, KeyboardInterrupt),
            caught=caught,
            pickled=_pickle(error),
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
