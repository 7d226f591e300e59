"""The driver's side of one trial of a `Command`: reporting its metric, and judging its end."""

from __future__ import annotations

import dataclasses
import re
import signal

from optuna_mn._cluster.command import containers, inheritance, launchers
from optuna_mn._cluster.command.mistakes import MetricNotFoundError, OtherMpiError, metric_not_found
from optuna_mn._cluster.command.reporting import Reporter
from optuna_mn._cluster.command.result_checks import Findings, ResultChecks
from optuna_mn._cluster.driver import states
from optuna_mn._cluster.driver.attempt import Assignment, BaseAttempt, describe_exit
from optuna_mn._cluster.driver.results import AttemptResult, CommandFailed, Finished
from optuna_mn._cluster.wire import messages
from optuna_mn._failure import Catch, Failure
from optuna_mn._log import logger
from optuna_mn._metrics import Reading, Watch, advice, curve, quote, shown
from optuna_mn._options import Limits
from optuna_mn._outcome import Completed, Failed, Outcome
from optuna_mn.exceptions import TrialTimeoutError

_JOINING_A_GROUP = re.compile(r"init_process_group|distributed_c10d")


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
    may_be_copies: bool
    is_retry: bool


@dataclasses.dataclass
class _Preview:
    """What has arrived, whether or not the driver has got round to it."""

    reports: dict[int, float] = dataclasses.field(default_factory=dict)
    output: messages.Output | None = None
    peers: dict[int, messages.Peers] = dataclasses.field(default_factory=dict)
    finished: set[int] = dataclasses.field(default_factory=set)
    """The ranks that have exited with code 0, with no signal."""
    is_refused: bool = False


class CommandAttempt(BaseAttempt):
    """One run of a command."""

    ranks_exit_alone = True
    _SILENCE = "printed nothing"

    def __init__(
        self, assignment: Assignment, limits: Limits, catch: Catch, plan: Plan, findings: Findings
    ) -> None:
        super().__init__(assignment, limits)
        self._catch = catch
        self._plan = plan
        self._findings = findings
        self._trial = assignment.running.trial
        ranks = len(plan.runners) if plan.may_be_copies else 0
        self._checks = ResultChecks(findings, self._trial, plan.watch, ranks)
        self._outputs: dict[int, messages.Output] = {}
        self._reporter = Reporter(assignment.running, plan.watch, assignment.clock)
        self._stop_search = assignment.stop_search
        self._preview = _Preview()
        self._settled_by = findings.completed
        self._is_stopped = False
        self._problem: str | None = None
        """Why the metric file cannot be read, if that has ended the trial."""
        findings.running.add(self.number)

    def on_arrival(self, rank: int, message: object) -> None:
        preview, plan = self._preview, self._plan
        match message:
            case messages.Reports(reports):
                preview.reports.update((step, value) for step, value, _ in reports)
            case messages.Output() if rank == plan.reader:
                preview.output = message
                self._keep_if_whole()
            case messages.Peers():
                preview.peers[rank] = message
            case messages.LoadedMpi(libraries) if plan.mpi_family:
                preview.is_refused |= plan.mpi_family not in libraries
            case messages.Unreadable() | messages.Ambiguous():
                preview.is_refused = True
            case messages.Exited(0, is_unprompted=True):
                preview.finished.add(rank)
                self._keep_if_whole()

    def on_message(self, rank: int, message: object) -> None:
        # Once the command has been signalled, it may print the metric of half an epoch.
        is_training = not (self._group.exits.signal or self._group.exits.has_failure)
        try:
            if is_training:
                self._checks.on_message(rank, message)
                self._stop_if_unsure()
            self._act_on(rank, message, is_training and not self._is_stopped)
        except BaseException as error:
            self._end(Failed(Failure.of(error, None, catch=self._catch)))

    def tick(self, now: float) -> None:
        self._stop_if_unsure()
        if (pruned := self._reporter.pruning_due(now)) and not self._group.is_leaving:
            self._end(pruned)
        if self._settled_by == 0 < self._findings.completed:
            self._settled_by = self._findings.completed
            if supervisor := self._group.ranks[self._plan.reader].supervisor:
                supervisor.send(messages.Settle(self._findings.lines.settled(self._plan.watch)))
        super().tick(now)

    def result_once_gone(self) -> AttemptResult:
        result = super().result_once_gone()
        self._findings.running.discard(self.number)
        if isinstance(result, Finished) and not isinstance(result.outcome, Failed):
            self._stop_if_unsure()
            if not self._is_stopped:
                self._remember(
                    self._preview.output if isinstance(result.outcome, Completed) else None
                )
        return Finished(self._first_cause) if self._is_stopped and self._first_cause else result

    def _act_on(self, rank: int, message: object, is_training: bool) -> None:
        match message:
            case messages.Printed():
                self._quiet_since = self._clock()
            case messages.Reports(reports):
                self._quiet_since = self._clock()
                self._group.notify(states.Reported())
                self._reporter.report(reports if is_training else [])
            case messages.Latest(values, is_reported) if is_training:
                self._reporter.record(values, is_reported=is_reported)
            case messages.TooLateToPrune() if is_training:
                self._reporter.on_success()
            case messages.Warn(topic, text) if self._findings.is_first(topic):
                logger.warning(f"In trial {self.number}, {text}")
            case messages.StartedLauncher(name):
                problem = launchers.problem_with(name, self._plan.hosts)
                if problem and self._findings.is_first("launcher"):
                    logger.warning(
                        f"In trial {self.number}, the command has started a launcher: {problem}"
                    )
            case messages.Output():
                self._outputs[rank] = message
                if rank == self._plan.reader and is_training and not message.problem:
                    self._reporter.record(message.values)
            case messages.LoadedMpi(libraries) if self._plan.mpi_family not in (None, *libraries):
                self._refuse_mpi(*next(iter(libraries.items())))
            case messages.Unreadable(problem) if not self._group.is_leaving:
                self._problem = f"in trial {self.number}, the metric file {problem}"
                self._end(Failed(Failure.of(MetricNotFoundError(self._problem), None)))
            case messages.Exited(status) if status != 0 and not self._group.is_leaving:
                self._group.ask_to_exit(signal.SIGTERM)

    def _keep_if_whole(self) -> None:
        preview, watch = self._preview, self._plan.watch
        output = preview.output
        if len(preview.finished) < len(self._group.ranks) or preview.is_refused or not output:
            return
        is_doubted = output.problem or output.is_inherited or self._is_stopped
        if output.has_all(watch) and not (is_doubted or self._checks.may_be_copies(preview.peers)):
            self._keep(_completed(output.values[: len(watch.metrics)]), dict(preview.reports))

    def _stop_if_unsure(self) -> None:
        """Any trial's doubt ends all that are running, since they are read in the same way."""
        error = self._findings.stop
        is_spoilt = self._checks.has_a_problem or self._findings.spoils_results
        if error and not self._is_stopped and (is_spoilt or not self._arrived):
            self._is_stopped, self._problem = True, None
            # The whole message is shown once, when the search has ended.
            summary = str(error).partition("\n")[0].removesuffix(":")
            failed = Failed(dataclasses.replace(Failure.of(error, None), traceback=summary))
            self._keep(failed, {})
            self._stop_search(error)
            self._end(failed)

    def _remember(self, output: messages.Output | None) -> None:
        """The trial is complete with this output, or else pruned."""
        values, kinds = (output.values, output.kinds) if output else (self._reporter.latest, ())
        self._findings.lines.note(self._plan.watch, self.number, values, kinds)
        self._findings.completed += output is not None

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
        output = self._outputs[self._plan.reader]
        self._checks.on_success(output.values, output.problem)
        self._stop_if_unsure()
        return Finished(self._first_cause) if self._first_cause else self._result(output)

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

    def _exit_of(self, rank: int, status: int | None) -> AttemptResult:
        if status is None or status < 0:
            return self._death(rank, status)
        what, words = f"{describe_exit(status)}.", self._group.ranks[rank].last_words
        is_alone = len(self._group.ranks) == 1 and self._plan.hosts is None
        if self._plan.hosts is None and words and containers.lacks_its_rank(words.tail):
            what += f" It was given RANK, but has not found it. {containers.ADVICE}"
        elif is_alone and words and _JOINING_A_GROUP.search(words.tail):
            what += (
                " It has set up torch.distributed, as some programs do whenever RANK is set. To "
                "run it as a plain process, pass --per-host."
            )
        not_retried = dataclasses.replace(self._lost(rank, what, with_log=True), interrupted=False)
        return CommandFailed(not_retried, self._group.slots[rank].host)

    def _result(self, output: messages.Output) -> AttemptResult:
        plan, watch = self._plan, self._plan.watch
        values, is_inherited = output.values[: len(watch.metrics)], output.is_inherited
        earlier = inheritance.value_so_far(self._trial, watch) if plan.is_retry else None
        if values == [None] and earlier is not None:
            values, is_inherited = [curve.inherited(earlier)], True
        if None in values:
            error = metric_not_found(self.number, watch, self._outputs, plan.reader, plan.runners)
        elif is_inherited and not inheritance.is_trained(self._trial):
            error = MetricNotFoundError(
                f"trial {self.number} is a retry, and has exited with no new value. It has fewer "
                "reports than every complete trial, so its training is unfinished. Have the "
                "program resume it."
            )
        else:
            self._explain(list(filter(None, values)))
            return Finished(_completed(values))
        return CommandFailed(self._with_output(error), None)

    def _explain(self, values: list[Reading]) -> None:
        if self._findings.is_first("line"):
            for metric, reading in zip(self._plan.watch.metrics, values, strict=True):
                logger.info(
                    f"Trial {self.number} took {reading.value!r} for {quote(metric)} from this "
                    f"line: {shown(advice.excerpt(reading))}"
                )

    def _with_output(self, error: Exception) -> Failure:
        reader = self._plan.reader
        rank = self._group.ranks[reader]
        tail = rank.last_words.tail if rank.last_words else ""
        who = f"Rank {reader}" if reader else "The first rank"
        output = f"{who}'s log, {rank.log}, ends:\n{tail}" if tail else f"{who} printed nothing."
        return self._on_first_rank(type(error)(f"{error} {output}"))


def _completed(readings: list[Reading | None]) -> Completed:
    values = [reading.value for reading in readings if reading]
    return Completed(values if len(values) > 1 else values[0])
