"""Asking the ranks of a trial where they are."""

from __future__ import annotations

import dataclasses
import math
import sys
import threading
import time
from collections.abc import Callable

from optuna_mn import _stack
from optuna_mn._comm import TrialComm
from optuna_mn._comm.messenger import Messenger
from optuna_mn._lockstep.lockstep import Lockstep
from optuna_mn._lockstep.phases import Finished, Rebuilding, Running
from optuna_mn._lockstep.signals import Signals
from optuna_mn._lockstep.watchdog import escalation
from optuna_mn._log import by_rank, logger, name_ranks

LONG_WAIT = 60.0
_FIRST_DEADLOCK_CHECK = 1.0
_IDLE_SHARE_OF_A_CORE = 0.1
# Between trials, a rank that is in one of these folders is waiting for the other ranks.
_PARTS_THAT_WAIT = ("_comm", "_ranks", "_launched")

_SILENT = "no answer: it holds the GIL, is unreachable, or has no watchdog messages"


@dataclasses.dataclass(frozen=True)
class Whereabouts:
    waiting: bool = False
    place: str = _SILENT
    stack: str = f"  {_SILENT}"
    is_calling: bool = False
    """This rank is asking too, to log a long wait."""
    operations: int | None = None
    in_collective: bool = False
    cpu_time: float = 0.0
    time: float = 0.0

    def is_stuck(self, earlier: Whereabouts, operations_joined: int) -> bool:
        """Idle since `earlier`, in a collective that a rank with fewer operations has not begun."""
        is_idle = self.cpu_time - earlier.cpu_time < _IDLE_SHARE_OF_A_CORE * (
            self.time - earlier.time
        )
        has_not_moved = (self.stack, self.operations) == (earlier.stack, earlier.operations)
        is_ahead = (self.operations or 0) > operations_joined
        return self.in_collective and is_ahead and has_not_moved and is_idle


@dataclasses.dataclass
class _Wait:
    """This rank's wait at one check-in."""

    check_in: tuple[int, int]
    since: float
    next_check: float
    called_at: float | None = None
    is_long: bool = False
    earlier: dict[int, Whereabouts] | None = None


@dataclasses.dataclass(frozen=True)
class WhereAreYou:
    caller: int
    place: str | None
    """Where the caller has waited for long. No rank logs that place again."""


@dataclasses.dataclass(frozen=True)
class Present:
    rank: int
    whereabouts: Whereabouts


class RollCall:
    def __init__(
        self,
        messenger: Messenger,
        rank: int,
        ranks: range,
        trial_comm: TrialComm,
        signals: Signals,
        trial: Callable[[], Lockstep | None],
    ) -> None:
        self._messenger = messenger
        self._rank = rank
        self._ranks = ranks
        self._trial_comm = trial_comm
        self._signals = signals
        self._trial = trial
        self._main = threading.get_ident()
        self._answers: dict[int, Whereabouts] = {}
        self._reported: set[str] = set()
        self._wait: _Wait | None = None
        messenger.subscribe(WhereAreYou, self._answer)
        messenger.subscribe(Present, lambda at: self._answers.update({at.rank: at.whereabouts}))

    def is_in_users_code(self) -> bool:
        return _stack.busy_part(sys._current_frames()[self._main]) is None

    def main_stack(self) -> list[_stack.Position]:
        return _stack.positions(sys._current_frames()[self._main])

    def call(self, place: str | None = None) -> None:
        self._answers.clear()
        for rank in self._ranks:
            self._messenger.send(rank, WhereAreYou(self._rank, place))

    @property
    def answers(self) -> dict[int, Whereabouts]:
        return {rank: self._answers.get(rank, Whereabouts()) for rank in self._ranks}

    @property
    def first_to_answer(self) -> int:
        return min([self._rank, *self._answers])

    def missing(self) -> str:
        """The ranks that were not at a check-in, each with its place; empty if there were none."""
        return by_rank((rank, at.place) for rank, at in self.answers.items() if not at.waiting)

    def watch(self, trial: Lockstep, now: float) -> None:
        """While this rank waits at a check-in: break a deadlock, and log who is missing."""
        wait, waiting_at = self._wait, trial.waiting_at
        if waiting_at is None:
            self._wait = None
        elif wait is None or wait.check_in != (trial.number, waiting_at):
            can_break = self._trial_comm.operations_begun() is not None
            next_check = now + _FIRST_DEADLOCK_CHECK if can_break else math.inf
            self._wait = _Wait((trial.number, waiting_at), now, next_check)
        elif wait.called_at is None:
            place = self._place(trial) if now - wait.since >= LONG_WAIT else None
            wait.is_long = place is not None and place not in self._reported
            if wait.is_long or now >= wait.next_check:
                wait.called_at = now
                self.call(place if wait.is_long else None)
        elif now - wait.called_at >= escalation.ANSWER_SECONDS:
            wait.called_at = None
            if wait.is_long:
                self._log_missing(trial)
            if now >= wait.next_check:
                self._check_for_deadlock(trial, wait, now)

    def _log_missing(self, trial: Lockstep) -> None:
        callers = [rank for rank, at in self.answers.items() if at.is_calling]
        if min(callers, default=self._rank) == self._rank and (missing := self.missing()):
            waiting = name_ranks(rank for rank, at in self.answers.items() if at.waiting)
            logger.warning(
                f"Trial {trial.number}: {waiting} waited {LONG_WAIT:g} s at "
                f"{self._place(trial)} for:\n{missing}\n"
                "That is fine if the work is slow. If it is stuck, `trial_timeout` ends it."
            )

    def _check_for_deadlock(self, trial: Lockstep, wait: _Wait, now: float) -> None:
        """Torch's collectives do not check in, so a rank that skips one is only seen this way."""
        answers, earlier = self.answers, wait.earlier
        missing = [rank for rank, at in answers.items() if not at.waiting]
        joined = answers[self._rank].operations or 0
        if earlier and missing and all(answers[r].is_stuck(earlier[r], joined) for r in missing):
            trial.orders.found_deadlock = True
            trial.free_peers()
        wait.earlier = answers
        wait.next_check = now + min((now - wait.since) / 2, LONG_WAIT)

    def _place(self, trial: Lockstep) -> str:
        is_running = isinstance(trial.phase, Running)
        return _stack.place(self.main_stack()) if is_running else "the objective's end"

    def _answer(self, asked: WhereAreYou) -> None:
        trial, wait, stack = self._trial(), self._wait, self.main_stack()
        if asked.place is not None:
            self._reported.add(asked.place)
        if wait and asked.caller < self._rank:
            # One rank looking for a deadlock is enough.
            wait.next_check = math.inf
        part = _stack.busy_part(stack[-1][0])
        if trial and not isinstance(trial.phase, Finished):
            is_waiting = trial.waiting_at is not None
        else:
            is_waiting = part in _PARTS_THAT_WAIT
        timeout = trial.orders.timeout if trial else None
        mine = Whereabouts(
            waiting=is_waiting,
            place=_stack.place(stack) + self._activity(trial, part),
            stack=timeout[1] if timeout else _stack.describe(stack),
            is_calling=bool(wait and wait.is_long and wait.called_at),
            operations=self._trial_comm.operations_begun() if trial else None,
            in_collective=self._trial_comm.is_in_collective(stack[-1][0]),
            cpu_time=time.process_time(),
            time=time.monotonic(),
        )
        self._messenger.send(asked.caller, Present(self._rank, mine))

    def _activity(self, trial: Lockstep | None, part: str | None) -> str:
        """What the main thread has been seen to do, worded to follow its place."""
        if part == "_storage":
            return ", waiting for the database"
        if trial and isinstance(trial.phase, Rebuilding):
            return ", rebuilding the objective's `comm`"
        return ", blocked in C code" if self._signals.is_blocked_in_c else ""
