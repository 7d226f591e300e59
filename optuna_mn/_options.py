"""The arguments of ``optimize``, checked before any trial starts."""

from __future__ import annotations

import dataclasses
import inspect
import math
import numbers
import os
from collections.abc import Callable, Iterable
from typing import Any

import optuna
from optuna.trial import FrozenTrial

from optuna_mn._failure import Catch

Objective = Callable[[Any, Any], Any]
Callback = Callable[[optuna.Study, FrozenTrial], None]
NO_TRIAL_CALL = "made no trial call"


@dataclasses.dataclass(frozen=True)
class Limits:
    """The arguments of which rank 0's count for the whole job."""

    n_trials: int | None = None
    timeout: float | None = None
    total_trials: int | None = None
    trial_timeout: float | None = None
    failure_timeout: float = 30.0
    gc_after_trial: bool = False
    show_progress_bar: bool = False
    stall_timeout: float | None = None

    @property
    def shortest_timeout(self) -> tuple[str, float] | None:
        """The name and the seconds of the shorter of a trial's two limits."""
        limits = [("trial_timeout", self.trial_timeout), ("stall_timeout", self.stall_timeout)]
        given = [(name, seconds) for name, seconds in limits if seconds is not None]
        return min(given, key=lambda limit: limit[1], default=None)

    def passed_limit(
        self,
        began: float,
        quiet_since: float | None,
        now: float,
        silence: str = NO_TRIAL_CALL,
        *,
        earlier: float = 0.0,
    ) -> str | None:
        """Which limit a trial has passed, worded to follow its number.

        `quiet_since` is when its last trial call was answered, or None during one.
        `silence` says what the trial has done since then.
        `earlier` is how long the attempts ran from which it has resumed.
        """
        whole, stall = self.trial_timeout, self.stall_timeout
        if whole is not None and now - began + earlier >= whole:
            counting = f", with {earlier:.0f} s before it was interrupted" if earlier else ""
            return f"outlasted trial_timeout={whole:g} s{counting}"
        if stall is not None and quiet_since is not None and now - quiet_since >= stall:
            return f"{silence} for stall_timeout={stall:g} s"
        return None

    def check(self) -> Limits:
        for name in ("n_trials", "total_trials"):
            check_number(name, getattr(self, name), whole=True)
        if not isinstance(self.timeout, numbers.Real):
            # As in Optuna, a time that has run out is no error.
            check_number("timeout", self.timeout)
        for name in ("trial_timeout", "stall_timeout"):
            check_number(name, getattr(self, name), above_zero=True)
        check_number("failure_timeout", self.failure_timeout, optional=False)
        return self


@dataclasses.dataclass(frozen=True)
class Work:
    """The arguments that each rank has its own of."""

    objective: Objective
    catch: Catch
    callbacks: list[Callback]

    @classmethod
    def checked(cls, objective: Any, catch: Any, callbacks: Any) -> Work:
        _check_objective(objective)
        kinds = tuple(catch) if isinstance(catch, Iterable) else (catch,)
        if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
            raise TypeError(
                f"`catch` must hold exception classes, such as `(MemoryError,)`, not {catch!r}."
            )
        listed = list(callbacks) if isinstance(callbacks, Iterable) else []
        if not all(map(callable, listed)) or not isinstance(callbacks, Iterable | None):
            raise TypeError("`callbacks` must be a list of functions that take (study, trial).")
        return cls(objective, kinds, listed)

    @property
    def definition(self) -> str:
        code = getattr(self.objective, "__code__", None)
        return f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}" if code else ""


def check_number(
    name: str, value: Any, *, whole: bool = False, above_zero: bool = False, optional: bool = True
) -> None:
    if value is None and optional:
        return
    wanted = "a whole number" if whole else "a number of seconds"
    wanted += ", above 0" if above_zero else ", 0 or more"
    message = f"`{name}` must be {wanted}{', or None' if optional else ''}; got {value!r}."
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(message)
    number = float(value)
    if not (number > 0 if above_zero else number >= 0) or (whole and not number.is_integer()):
        raise ValueError(message)


def check_count(name: str, value: Any, least: int, most: float = math.inf, *, advice: str) -> int:
    limits = f"{least} or more" if most == math.inf else f"from {least} to {most}"
    message = f"`{name}` must be a whole number, {limits}; got {value!r}. {advice}"
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(message)
    number: Any = value
    if not least <= number <= most or number % 1 != 0:
        raise ValueError(message)
    return int(number)


def _check_objective(objective: Any) -> None:
    fix = "Write `def objective(trial, comm):`, where `comm` spans the trial's ranks."
    if not callable(objective):
        raise TypeError(f"The objective must be a function, not {type(objective).__name__}. {fix}")
    try:
        # A decorator may supply arguments, so only the outermost signature counts.
        signature = inspect.signature(objective, follow_wrapped=False)
    except ValueError:
        return
    try:
        signature.bind(None, None)
    except TypeError:
        raise TypeError(
            f"The objective is called with (trial, comm), but it takes {signature}. {fix}"
        ) from None
