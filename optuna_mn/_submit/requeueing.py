"""When a submitted job stops for its time limit, and whether it is then queued again."""

from __future__ import annotations

import enum
from typing import NamedTuple

from optuna_mn._jobs.slurm import Times

MOST_RUNS_WITHOUT_PROGRESS = 3
_WARNING = 120.0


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


class Cause(enum.Enum):
    """Why a run has ended."""

    EXITED = "The line has ended"
    SIGNALLED = "This job has been told to end"
    """It was cancelled, or pre-empted at once. Slurm itself knows whether to queue it again."""
    PREEMPTED = "This job is being pre-empted"
    """Slurm would not queue it again if it exited within its grace time."""
    TIME_LIMIT = "This job's time is up"
    LOST = "This job has lost its hosts or its storage"


class Decision(NamedTuple):
    requeues: bool
    message: str = ""


def decide(cause: Cause, runs_without_progress: int, *, is_stopped: bool = False) -> Decision:
    if cause in (Cause.EXITED, Cause.SIGNALLED):
        return Decision(False)
    if is_stopped:
        return Decision(False, f"{cause.value}. Its search was stopped, so it is not queued again.")
    if runs_without_progress < MOST_RUNS_WITHOUT_PROGRESS:
        return Decision(True, f"{cause.value}. It is queued again.")
    fix = "A step must fit the time limit: raise --time, or save and report more often."
    return Decision(
        False,
        f"{cause.value}. It has run {runs_without_progress} times in a row with no finished trial "
        f"and no new step, so it is not queued again. "
        f"{'Mend the error above.' if cause is Cause.LOST else fix} Then submit the line again.",
    )
