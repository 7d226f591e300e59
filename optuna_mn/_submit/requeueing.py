"""When a submitted job asks for its time limit, when it stops, and whether it is queued again."""

from __future__ import annotations

import dataclasses
import enum
import math
from typing import NamedTuple

from optuna_mn._jobs.slurm import Times

MOST_RUNS_WITHOUT_PROGRESS = 3
MOST_GIVEN_UP = 3
_WARNING = 120.0
# An administrator may change the limit. Some sites allow a user only two requests a second, for all
# of their jobs and their own commands together.
_ASK_EVERY = 20 * 60.0
_FIRST_PAUSE = 5.0
_MOST_ASKS_AT_SIGNALS = 3


class Deadline(NamedTuple):
    """Two times on the runner's own clock."""

    stop: float
    """The line gets SIGTERM."""
    requeue: float
    """The job is queued again, even if the line is still running."""

    @classmethod
    def of(cls, times: Times, now: float) -> Deadline:
        end, warning = now + times.limit - times.used, min(_WARNING, times.limit / 10)
        return cls(end - warning, end - warning / 3)


@dataclasses.dataclass
class Polling:
    """When to ask Slurm for the job's times: at first, a few times an hour, and at the deadline."""

    _due: float = -math.inf
    _pause: float = _FIRST_PAUSE
    _asks_at_signals: int = 0

    def is_due(self, now: float, deadline: Deadline, *, was_signalled: bool) -> bool:
        """Pre-emption with a grace time signals only the workers, whose driver then says so."""
        if now >= self._due:
            self._asks_at_signals = 0
            return True
        self._asks_at_signals += was_signalled
        # A suspension, or an administrator, may have moved the end.
        is_over = now >= deadline.stop
        return is_over or (was_signalled and self._asks_at_signals <= _MOST_ASKS_AT_SIGNALS)

    def note_request(self, now: float, *, was_answered: bool) -> None:
        self._due = now + (_ASK_EVERY if was_answered else self._pause)
        self._pause = _FIRST_PAUSE if was_answered else min(2 * self._pause, _ASK_EVERY)


class Cause(enum.Enum):
    """Why a run has ended."""

    EXITED = "The line has ended"
    SIGNALLED = "This job has been told to end"
    """It was cancelled, or pre-empted at once. Slurm itself knows whether to queue it again."""
    PREEMPTED = "This job is being pre-empted"
    """Slurm would not queue it again if it exited within its grace time."""
    TIME_LIMIT = "This job's time is up"
    LOST = "This job has lost its hosts or its storage"


class History(NamedTuple):
    """What the job, and the other jobs of its submission, have got done."""

    runs_without_progress: int = 0
    given_up: int = 0
    """How many trials have been given up at time limits."""
    has_completed: bool = False
    is_stopped: bool = False


class RequeueDecision(NamedTuple):
    requeues: bool
    message: str = ""


def decide(cause: Cause, history: History) -> RequeueDecision:
    if cause in (Cause.EXITED, Cause.SIGNALLED):
        return RequeueDecision(False)
    if history.is_stopped:
        return RequeueDecision(
            False, f"{cause.value}. Its search was stopped, so it is not queued again."
        )
    if history.runs_without_progress >= MOST_RUNS_WITHOUT_PROGRESS:
        why = (
            f"It has run {history.runs_without_progress} times in a row with no finished trial and "
            "no new step"
        )
        fix = (
            "A step must fit the time limit, and a trial must resume from its checkpoint and "
            "report its steps, which for a command needs --step. Mend that, or raise --time."
        )
        fix = "Mend the error above." if cause is Cause.LOST else fix
    elif history.given_up >= MOST_GIVEN_UP and not history.has_completed:
        why = f"{history.given_up} trials have been given up at time limits, and none has completed"
        fix = "Raise --time, or have the trials resume from their checkpoints."
    else:
        return RequeueDecision(True, f"{cause.value}. It is queued again.")
    return RequeueDecision(
        False, f"{cause.value}. {why}, so it is not queued again. {fix} Then submit the line again."
    )
