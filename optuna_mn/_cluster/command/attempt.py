"""The driver's side of one trial of a `Command`: reporting its metric, and judging its end."""

from __future__ import annotations

import dataclasses
import signal
from collections.abc import Callable

from optuna_mn._cluster.command import launchers
from optuna_mn._cluster.command.mistakes import MetricNotFoundError, OtherMpiError, metric_not_found
from optuna_mn._cluster.driver import states
from optuna_mn._cluster.driver.attempt import Assignment, BaseAttempt, describe_exit
from optuna_mn._cluster.driver.results import AttemptResult, CommandFailed, Finished
from optuna_mn._cluster.wire import messages
from optuna_mn._failure import Catch, Failure
from optuna_mn._log import logger
from optuna_mn._metrics import Reading, Watch, quote, shown
from optuna_mn._options import Limits
from optuna_mn._outcome import Completed, Failed, Outcome, Pruned
from optuna_mn._trial_spec import TrialCall
from optuna_mn.exceptions import TrialTimeoutError


@dataclasses.dataclass(frozen=True)
class Plan:
    """What an attempt must know of how its command was started."""

    watch: Watch
    hosts: int | None
    """The number of the trial's hosts, if the command runs once on each."""
    runners: range
    """The ranks that run the command."""
    reader: int
    """The rank whose metrics are read."""
    mpi_family: str | None
    """The MPI whose ranks the launcher starts, if that is known."""
    earlier_reports: dict[int, float]
    """Those of the trial's earlier attempts, if one of them may be its value."""


@dataclasses.dataclass
class _Preview:
    """What has arrived, whether or not the driver has got round to it."""

    reports: dict[int, float] = dataclasses.field(default_factory=dict)
    output: messages.Output | None = None
    finished: set[int] = dataclasses.field(default_factory=set)
    """The ranks that have exited with code 0, with no signal."""
    is_refused: bool = False


class CommandAttempt(BaseAttempt):
    """One run of a command. `is_first` tells whether no other trial has logged a topic."""

    ranks_exit_alone = True
    _SILENCE = "printed nothing"

    def __init__(
        self,
        assignment: Assignment,
        limits: Limits,
        catch: Catch,
        plan: Plan,
        is_first: Callable[[str], bool],
    ) -> None:
        super().__init__(assignment, limits)
        self._catch = catch
        self._plan = plan
        self._is_first = is_first
        self._outputs: dict[int, messages.Output] = {}
        self._preview = _Preview()
        self._may_prune = True
        self._problem: str | None = None
        """Why the metric file cannot be read, if that has ended the trial."""

    def on_arrival(self, rank: int, message: object) -> None:
        preview = self._preview
        match message:
            case messages.Reports(reports):
                preview.reports.update(reports)
            case messages.Output() if rank == self._plan.reader:
                preview.output = message
            case messages.LoadedMpi(libraries):
                preview.is_refused |= self._plan.mpi_family not in libraries
            case messages.Unreadable():
                preview.is_refused = True
            case messages.Exited(0, is_unprompted=True) if not preview.is_refused:
                preview.finished.add(rank)
                is_whole = len(preview.finished) == len(self._group.ranks)
                if is_whole and preview.output and None not in preview.output.values:
                    self._keep(_completed(self._values(preview.output)), dict(preview.reports))

    def on_message(self, rank: int, message: object) -> None:
        match message:
            case messages.Printed():
                self._quiet_since = self._clock()
            case messages.Reports(reports):
                self._quiet_since = self._clock()
                self._group.notify(states.Reported())
                self._report(reports)
            case messages.TooLateToPrune():
                self._may_prune = False
            case messages.Warn(topic, text) if self._is_first(topic):
                logger.warning(f"In trial {self.number}, {text}")
            case messages.StartedLauncher(name):
                problem = launchers.problem_with(name, self._plan.hosts)
                if problem and self._is_first("launcher"):
                    logger.warning(
                        f"In trial {self.number}, the command has started a launcher: {problem}"
                    )
            case messages.Output():
                self._outputs[rank] = message
            case messages.LoadedMpi(libraries) if self._plan.mpi_family not in libraries:
                self._refuse_mpi(*next(iter(libraries.items())))
            case messages.Unreadable(problem) if not self._group.is_leaving:
                self._problem = f"in trial {self.number}, the metric file {problem}"
                self._end(Failed(Failure.of(MetricNotFoundError(self._problem), None)))
            case messages.Exited(status) if status != 0 and not self._group.is_leaving:
                self._group.ask_to_exit(signal.SIGTERM)

    def _result_of_cause(self, cause: Outcome) -> AttemptResult:
        if self._problem:
            return CommandFailed(self._on_first_rank(MetricNotFoundError(self._problem)), None)
        return Finished(cause)

    def _timeout_failure(self, limit: str) -> Failure:
        message = f"trial {self.number} {limit}. Raise it if the work is just slow."
        return self._with_output(TrialTimeoutError(message))

    def _result_of_exits(self) -> AttemptResult:
        exits = self._group.exits
        failed = [rank for rank, status in exits.statuses.items() if status != 0]
        failed += [rank for rank in range(len(self._group.ranks)) if rank not in exits.statuses]
        if failed or self._plan.reader not in self._outputs:
            rank = exits.culprit_among(failed)
            return self._exit_of(rank, exits.statuses.get(rank) or None)
        return self._result(self._outputs[self._plan.reader])

    def _time_out(self, limit: str, now: float) -> None:
        self._group.signal(signal.SIGTERM)

    def _refuse_mpi(self, family: str, path: str) -> None:
        error = OtherMpiError(
            f"The command has loaded {family} ({path}), but its launcher starts the ranks of "
            f"{self._plan.mpi_family}, so each rank would run the whole program alone. Pass "
            f"{family}'s own mpiexec as --launcher (`launcher` in Python); `which -a mpiexec` "
            "lists those that you have. For srun, you can instead name a plugin, as in "
            "--launcher-arg=--mpi=pmix."
        )
        self._end(Failed(Failure.of(error, None)))

    def _end(self, cause: Outcome) -> None:
        super()._end(cause)
        self._group.signal(signal.SIGTERM)

    def _report(self, reports: list[tuple[int, float]]) -> None:
        exits = self._group.exits
        # Once the command has been signalled, it may print the metric of half an epoch.
        if exits.signal or exits.has_failure:
            return
        try:
            for step, value in reports:
                self._running.answer(TrialCall("report", (value, step)))
                # Some pruners note a trial's progress when they are asked.
                if self._running.answer(TrialCall("should_prune")).result and self._may_prune:
                    return self._end(Pruned(f"Its metric was {value:g} at step {step}."))
        except BaseException as error:
            self._end(Failed(Failure.of(error, None, catch=self._catch)))

    def _exit_of(self, rank: int, status: int | None) -> AttemptResult:
        if status is None or status < 0:
            return self._death(rank, status)
        failure = self._lost(rank, f"{describe_exit(status)}.", with_log=True)
        not_retried = dataclasses.replace(failure, interrupted=False)
        return CommandFailed(not_retried, self._group.slots[rank].host)

    def _result(self, output: messages.Output) -> AttemptResult:
        plan = self._plan
        if None in output.values:
            error = metric_not_found(
                self.number, plan.watch, self._outputs, plan.reader, plan.runners
            )
            return CommandFailed(self._with_output(error), None)
        values = self._values(output)
        self._explain(values)
        return Finished(_completed(values))

    def _values(self, output: messages.Output) -> list[Reading]:
        """A retry that has resumed does not print again what may have been its best step."""
        values = [reading for reading in output.values if reading]
        for step, value in self._plan.earlier_reports.items():
            is_replaced = step in self._preview.reports
            if not is_replaced and self._plan.watch.prefers(value, values[0].value):
                values = [Reading(0, value, step, f"(step {step} of an earlier attempt)")]
        return values

    def _explain(self, values: list[Reading]) -> None:
        if self._is_first("line"):
            for metric, reading in zip(self._plan.watch.metrics, values, strict=True):
                logger.info(
                    f"Trial {self.number} took {reading.value!r} for {quote(metric)} from this "
                    f"line: {shown(reading.line)}"
                )

    def _with_output(self, error: Exception) -> Failure:
        reader = self._plan.reader
        rank = self._group.ranks[reader]
        tail = rank.last_words.tail if rank.last_words else ""
        who = f"Rank {reader}" if reader else "The first rank"
        output = f"{who}'s log, {rank.log}, ends:\n{tail}" if tail else f"{who} printed nothing."
        return self._on_first_rank(type(error)(f"{error} {output}"))


def _completed(readings: list[Reading]) -> Completed:
    values = [reading.value for reading in readings]
    return Completed(values if len(values) > 1 else values[0])
