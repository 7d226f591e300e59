"""One trial's run on one set of workers, as the driver sees it: its clocks and its outcome."""

from __future__ import annotations

import abc
import dataclasses
import signal
import time
from collections.abc import Callable

from optuna_mn._cluster.driver.group import WorkerGroup
from optuna_mn._cluster.driver.slots import hosts_of
from optuna_mn._cluster.wire.messages import Killing
from optuna_mn._failure import Failure
from optuna_mn._lockstep.first_cause import timeout_error
from optuna_mn._options import Limits
from optuna_mn._outcome import Failed, Outcome
from optuna_mn._search.search import RunningTrial
from optuna_mn._stack import PACKAGE_FOLDER
from optuna_mn.exceptions import WorkerLostError

_DUMP_HEADING = "Stack (most recent call first):"


@dataclasses.dataclass(frozen=True)
class AttemptResult:
    outcome: Outcome
    differing_call: str | None = None
    keeps_workers: bool = False
    suspects: list[str] | None = None
    """If the trial was lost, by a death, a timeout or a failed command: the hosts to blame."""
    is_death: bool = False
    """A process died, perhaps of the trial's parameters."""
    is_growth: bool = False
    """The trial has only left these workers, to go on with more."""


class Attempt(abc.ABC):
    def __init__(self, running: RunningTrial, group: WorkerGroup, limits: Limits) -> None:
        self.running = running
        self.group = group
        self.ended: AttemptResult | None = None
        """It is set if the trial ends while its workers are still there."""
        self.has_news = False
        """It has reported since the driver last cleared this."""
        self.stop_requested = False
        self.refusal: Failure | None = None
        """The driver was signalled, so every call gets this for an answer."""
        self.should_grow: Callable[[], bool] = lambda: False
        """It is asked whenever the trial is told not to prune."""
        self.began = time.monotonic()
        """For `trial_timeout`. It moves on by the time that the trial waits for the driver."""
        self._limits = limits
        self._quiet_since = self.began
        self._timeout: str | None = None

    @abc.abstractmethod
    def on_message(self, rank: int, message: object, waited: float) -> None:
        """The message may have `waited` this many seconds for the driver."""

    @abc.abstractmethod
    def after_workers(self) -> AttemptResult:
        """The trial's end, if it had none before its workers were gone."""

    @abc.abstractmethod
    def _time_out(self, limit: str, now: float) -> None: ...

    def tick(self, now: float) -> None:
        if self._timeout is None and not self.group.is_leaving:
            self._timeout = self._limits.passed_limit(self.began, self._quiet_since, now)
            if self._timeout:
                self._time_out(self._timeout, now)

    def _lost_host(self) -> AttemptResult | None:
        if not (lost := self.group.exits.lost):
            return None
        message = "is lost: its host has stopped answering."
        return AttemptResult(self._lost(lost[0], message, with_log=False), suspects=[])

    def _death(self, rank: int, status: int | None) -> AttemptResult:
        outcome = self._lost(rank, f"{describe_exit(status)}.", with_log=True)
        return AttemptResult(outcome, suspects=[self.group.slots[rank].host], is_death=True)

    def _timed_out(self) -> AttemptResult:
        """For workers that were killed after a timeout, with the stacks that they dumped."""
        assert self._timeout is not None
        stacks = enumerate(_dumped_stack(rank.last_words) for rank in self.group.ranks)
        error = timeout_error(self.running.spec.number, self._timeout, stacks)
        failure = Failure.of(error, 0, catch=(Exception,))
        failure = dataclasses.replace(failure, host=self.group.slots[0].host)
        return AttemptResult(self._with_log(failure), suspects=hosts_of(self.group.slots))

    def _lost(self, rank: int, what: str, *, with_log: bool) -> Failed:
        host, words = self.group.slots[rank].host, self.group.ranks[rank].last_words
        message = f"rank {rank} (host {host}) of trial {self.running.spec.number} {what}"
        if words and words.tail and with_log:
            message += f" Its log, {words.log}, ends:\n{words.tail}"
        else:
            message += f" Its log is {self.group.ranks[rank].log}."
        failure = Failure.of(WorkerLostError(message), rank, catch=(Exception,), interrupted=True)
        return Failed(dataclasses.replace(failure, host=host))

    def _with_log(self, failure: Failure) -> Failed:
        log = self.group.ranks[failure.rank or 0].log
        text = f"{failure.traceback.rstrip()}\nThat rank's log is {log}."
        return Failed(dataclasses.replace(failure, traceback=text))


def _dumped_stack(words: Killing | None) -> str:
    _, heading, dump = (words.tail if words else "").rpartition(_DUMP_HEADING)
    lines = (
        line
        for line in dump.splitlines()
        if line.startswith("  File") and PACKAGE_FOLDER not in line
    )
    return "\n".join(reversed(list(lines))) if heading else "  no answer"


def describe_exit(status: int | None) -> str:
    if status is None:
        return "was killed together with its supervisor, as by MPI_Abort or the launcher"
    if status >= 0:
        return f"exited with code {status}"
    name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
    return f"was killed by {name}" + " (is the host out of memory?)" * (status == -signal.SIGKILL)
