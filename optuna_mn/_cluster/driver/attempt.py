"""One run of a trial on one worker group: its clocks, and the first cause of its end."""

from __future__ import annotations

import abc
import dataclasses
import signal
from collections.abc import Callable, Mapping

from optuna_mn._cluster.driver.group import WorkerGroup
from optuna_mn._cluster.driver.results import (
    AttemptResult,
    Died,
    Finished,
    HostLost,
    NotStarted,
    TimedOut,
)
from optuna_mn._cluster.driver.slots import hosts_of
from optuna_mn._failure import Failure
from optuna_mn._options import NO_TRIAL_CALL, Limits
from optuna_mn._outcome import Failed, Outcome, Pruned
from optuna_mn._search.search import RunningTrial
from optuna_mn._search.trials import external_stop
from optuna_mn.exceptions import WorkerLostError

TIME_TO_STOP = 5.0
"""The seconds after which a trial that the user has stopped is killed."""


@dataclasses.dataclass(frozen=True)
class Assignment:
    """A trial for an idle group, with all that its attempt needs from the driver."""

    running: RunningTrial
    group: WorkerGroup
    may_use_mpi: bool
    clock: Callable[[], float]
    seconds_run: float
    """Seconds that the trial ran before it grew. They count towards `trial_timeout`."""
    should_grow: Callable[[], bool]
    """It is asked whenever the trial is told not to prune."""
    on_result: Callable[[Outcome, Mapping[int, float]], None]
    """Any thread may tell it of a result that has arrived, and of the reports before that."""
    stop_search: Callable[[Exception], None]
    """No trial starts any more, and the search raises this error, whatever `catch` is."""
    record_code: Callable[[dict[str, str]], None]
    """It is given the checksums of the trial's files, again whenever more are known."""


class BaseAttempt(abc.ABC):
    """What the attempts of objectives and of commands share. `states.Attempt` is the interface."""

    ranks_exit_alone = False
    _SILENCE = NO_TRIAL_CALL
    """What the trial did to pass `stall_timeout`."""

    def __init__(self, assignment: Assignment, limits: Limits) -> None:
        self.number = assignment.running.spec.number
        self._running = assignment.running
        self._group = assignment.group
        self._may_use_mpi = assignment.may_use_mpi
        self._clock = assignment.clock
        self._limits = limits
        self._seconds_run = assignment.seconds_run
        """What counts towards `trial_timeout`, up to `_resumed_at`."""
        self._resumed_at = self._quiet_since = self._clock()
        """When the trial began, or its last wait for the driver ended."""
        self._timeout: str | None = None
        self._first_cause: Outcome | None = None
        """What ended the trial before any of its processes did."""
        self._on_result = assignment.on_result
        self._arrived: Outcome | None = None
        self._kill_at: float | None = None
        """It is set once the trial has been ended from outside."""

    @abc.abstractmethod
    def _time_out(self, limit: str, now: float) -> None:
        """Start ending a trial that has passed a limit."""

    @abc.abstractmethod
    def _result_of_cause(self, cause: Outcome) -> AttemptResult | None:
        """The result that `_first_cause` leads to, or None if it is not to decide."""

    @abc.abstractmethod
    def _timeout_failure(self, limit: str) -> Failure: ...

    @abc.abstractmethod
    def _result_of_exits(self) -> AttemptResult:
        """The result if there is nothing to go by but how the processes exited."""

    def seconds_run(self) -> float:
        return self._seconds_run + self._clock() - self._resumed_at

    def interrupt(self, failure: Failure, signum: int) -> None:
        self._group.signal(signum)

    def tick(self, now: float) -> None:
        if self._kill_at is None and (stored := self._running.ended_elsewhere()):
            # After any other end a retry may be using the folder, so there is no time to save.
            note = external_stop.stop_note(stored)
            self._kill_at = now + (TIME_TO_STOP if note else 0.0)
            if note:
                self._end(Pruned(note))
        if self._kill_at is not None and now >= self._kill_at:
            self._group.kill()
        if self._timeout is None and not self._group.is_leaving:
            began = min(now, self._resumed_at) - self._seconds_run
            limit = self._limits.passed_limit(
                began, self._quiet_since, now, self._SILENCE, earlier=self._running.earlier_seconds
            )
            if limit:
                self._timeout = limit
                self._time_out(limit, now)

    def result_once_gone(self) -> AttemptResult:
        result = self._result_of_first_event()
        is_decided = isinstance(result, Finished) and not is_interruption(result.outcome)
        # Nothing that happens to the processes afterwards costs a result that has arrived.
        return Finished(self._arrived) if self._arrived and not is_decided else result

    def _end(self, cause: Outcome) -> None:
        """The driver has decided the trial's end. An objective hears of it at its next call."""
        self._first_cause = cause

    def _keep(self, outcome: Outcome, reports: Mapping[int, float]) -> None:
        self._arrived = outcome
        self._on_result(outcome, reports)

    def _result_of_first_event(self) -> AttemptResult:
        """Each of these may bring about those after it, so the first one that happened decides."""
        exits = self._group.exits
        if self._first_cause and (result := self._result_of_cause(self._first_cause)):
            return result
        if exits.problem:
            return NotStarted()
        if exits.lost:
            rank, message = exits.lost[0], f"is lost: its host {exits.how_lost}."
            return HostLost(self._lost(rank, message, with_log=False), self._group.slots[rank].host)
        if self._timeout:
            return TimedOut(self._timeout_failure(self._timeout), hosts_of(self._group.slots))
        if exits.signal:
            # Whatever the rank then exited with, its training was cut short.
            return self._death(exits.signal[0], -exits.signal[1])
        return self._result_of_exits()

    def _death(self, rank: int, status: int | None) -> Died:
        how = describe_exit(status, may_use_mpi=self._may_use_mpi)
        failure = self._lost(rank, f"{how}.", with_log=True)
        return Died(failure, self._group.slots[rank].host)

    def _on_first_rank(self, error: Exception) -> Failure:
        """An error of the driver's making, which `catch` need not cover."""
        failure = Failure.of(error, 0, catch=(Exception,))
        return dataclasses.replace(failure, host=self._group.slots[0].host)

    def _lost(self, rank: int, what: str, *, with_log: bool) -> Failure:
        host, words = self._group.slots[rank].host, self._group.ranks[rank].last_words
        message = f"rank {rank} (host {host}) of trial {self.number} {what}"
        if words and with_log:
            tail = f"Its log, {words.log}, ends:\n{words.tail}"
            message += f" {tail if words.tail else 'It printed nothing.'}"
        else:
            message += f" Its log is {self._group.ranks[rank].log}."
        failure = Failure.of(WorkerLostError(message), rank, catch=(Exception,), interrupted=True)
        return dataclasses.replace(failure, host=host)


def is_interruption(outcome: Outcome) -> bool:
    return isinstance(outcome, Failed) and outcome.failure.interrupted


def describe_exit(status: int | None, *, may_use_mpi: bool = False) -> str:
    if status is None:
        likely = ", as by MPI_Abort or the launcher" if may_use_mpi else ""
        return f"was killed together with its supervisor{likely}"
    if status >= 0:
        return f"exited with code {status}"
    name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
    return f"was killed by {name}" + " (is the host out of memory?)" * (status == -signal.SIGKILL)
