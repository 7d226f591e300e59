"""Asking the ranks of a trial where they are."""

from __future__ import annotations

import dataclasses
import sys
import threading
from collections.abc import Callable

from optuna_mn import _stack
from optuna_mn._lockstep import Lockstep
from optuna_mn._log import by_rank, logger, name_ranks
from optuna_mn._watchdog.post import Post

LONG_WAIT = 60.0
ANSWER_TIME = 1.5

_SILENT = "no answer: it holds the GIL, is unreachable, or has no watchdog messages"


@dataclasses.dataclass(frozen=True)
class Whereabouts:
    waiting: bool = False
    place: str = _SILENT
    stack: str = f"  {_SILENT}"
    is_calling: bool = False


class RollCall:
    def __init__(
        self, post: Post, rank: int, ranks: range, trial: Callable[[], Lockstep | None]
    ) -> None:
        self.answer_time = ANSWER_TIME
        self._post = post
        self._rank = rank
        self._ranks = ranks
        self._trial = trial
        self._main = threading.get_ident()
        self._answers: dict[int, Whereabouts] = {}
        self._reported: set[str] = set()
        self._step: tuple[int, int] | None = None
        self._waiting_since = 0.0
        self._called_at: float | None = None
        post.handlers.update(roll_call=self._answer, present=self._answers.__setitem__)

    def main_stack(self) -> list[_stack.Position]:
        return _stack.positions(sys._current_frames()[self._main])

    def call(self, place: str | None = None) -> None:
        self._answers.clear()
        for rank in self._ranks:
            self._post.send(rank, "roll_call", self._rank, place)

    @property
    def answers(self) -> dict[int, Whereabouts]:
        return {rank: self._answers.get(rank, Whereabouts()) for rank in self._ranks}

    @property
    def first_to_answer(self) -> int:
        return min([self._rank, *self._answers])

    def missing(self) -> str:
        """The ranks that were not at a step, each with its place; empty if there were none."""
        return by_rank((rank, at.place) for rank, at in self.answers.items() if not at.waiting)

    def watch(self, trial: Lockstep, now: float) -> None:
        """Log who is missing once this rank has waited long at a step, once for each place."""
        step = (trial.number, trial.steps) if trial.waiting else None
        if step is None or step != self._step:
            self._step, self._waiting_since, self._called_at = step, now, None
        elif self._called_at is None:
            if now - self._waiting_since >= LONG_WAIT:
                place = self._place(trial)
                if place not in self._reported:
                    self._called_at = now
                    self.call(place)
        elif now - self._called_at >= self.answer_time:
            self._called_at = None
            callers = [rank for rank, at in self.answers.items() if at.is_calling]
            if min(callers) == self._rank and (missing := self.missing()):
                waiting = name_ranks(rank for rank, at in self.answers.items() if at.waiting)
                logger.warning(
                    f"Trial {trial.number}: {waiting} waited {LONG_WAIT:g} s at "
                    f"{self._place(trial)} for:\n{missing}\n"
                    "That is fine if the work is slow. If it is stuck, `trial_timeout` ends it."
                )

    def _place(self, trial: Lockstep) -> str:
        return _stack.place(self.main_stack()) if trial.in_objective else "the objective's end"

    def _answer(self, caller: int, place: str | None) -> None:
        if place is not None:
            self._reported.add(place)
        trial = self._trial()
        stack = self.main_stack()
        mine = Whereabouts(
            waiting=bool(trial and trial.waiting),
            place=_stack.place(stack),
            stack=(trial and trial.stack_at_timeout) or _stack.describe(stack),
            is_calling=self._called_at is not None,
        )
        self._post.send(caller, "present", self._rank, mine)
