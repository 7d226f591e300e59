"""The driver's side of workers that run a `Command`: starting each trial's ranks."""

from __future__ import annotations

import dataclasses
import os
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

import optuna

from optuna_mn._attributes import HISTORY_ATTR, RUN_ATTR
from optuna_mn._cluster.command import Command, inheritance, paths
from optuna_mn._cluster.command.arguments import to_argv
from optuna_mn._cluster.command.attempt import CommandAttempt, Plan
from optuna_mn._cluster.command.metric_lines import MetricLines
from optuna_mn._cluster.command.mistakes import CommandError
from optuna_mn._cluster.command.result_checks import Findings
from optuna_mn._cluster.command.shared_files import MetricFileLock, shared_metric_file
from optuna_mn._cluster.driver.attempt import Assignment
from optuna_mn._cluster.driver.config import ClusterConfig
from optuna_mn._cluster.driver.group import WorkerGroup
from optuna_mn._cluster.driver.results import Finished
from optuna_mn._cluster.driver.slots import Slots, hosts_of
from optuna_mn._cluster.host import gpus
from optuna_mn._cluster.host.logs import Logs
from optuna_mn._cluster.sites.environment import Role
from optuna_mn._cluster.wire import messages
from optuna_mn._comm.alone import Alone
from optuna_mn._failure import Catch
from optuna_mn._metrics import Watch
from optuna_mn._metrics.kinds import words_in
from optuna_mn._options import Limits
from optuna_mn._outcome import Pruned
from optuna_mn._passwords import remember_secrets_in
from optuna_mn._placement import Placement
from optuna_mn._search.code import files
from optuna_mn._search.search import RunningTrial
from optuna_mn._stack import call_out
from optuna_mn._trial import MultiNodeTrial, TrialContext

Envs = list[dict[str, str]]

# A file that all trials share shows in any two of them, and a user may have few inotify instances.
_MOST_PROBED = 8
# A program may name its output by {trial}, and a run of `confirm` must not get a trial's files.
_FIRST_NUMBER_OF_RUNS = 2_000_000


class CommandWorkload:
    """Its workers are bare supervisors, which start the command when their one trial begins."""

    preload = messages.Preload()

    def __init__(
        self,
        command: Command,
        study: optuna.Study,
        config: ClusterConfig,
        logs: Logs,
        limits: Limits,
        catch: Catch,
        storage: str | None,
    ) -> None:
        if len(command.metrics) != len(study.directions):
            raise ValueError(
                f"The command has {len(command.metrics)} metric(s), but the study has "
                f"{len(study.directions)} direction(s). Give one metric for each direction."
            )
        self.role = Role.RANK_UNDER_TORCHRUN if config.cluster.framework == "torch" else Role.RANK
        if command.per_host:
            self.role = Role.WHOLE_HOST
        self._mpi_family = config.launcher.mpi_family if self.role is Role.RANK else None
        self._command = command
        self._study = study
        self._storage = storage
        self.logs = logs
        self._limits = limits
        self._catch = catch
        self._envs: weakref.WeakKeyDictionary[WorkerGroup, Envs] = weakref.WeakKeyDictionary()
        self._files: weakref.WeakKeyDictionary[WorkerGroup, str] = weakref.WeakKeyDictionary()
        self._locks: dict[int, MetricFileLock] = {}
        """By the group's id."""
        self._probed: weakref.WeakSet[WorkerGroup] = weakref.WeakSet()
        self._findings: Findings | None = None

    def prepare(self, group: WorkerGroup, envs: Envs) -> None:
        self._envs[group] = envs
        group.start_ranks([messages.CheckLogs(str(self.logs.folder))] * len(envs))

    def begin(self, assignment: Assignment) -> CommandAttempt | Finished:
        command, group, running = self._command, assignment.group, assignment.running
        findings = self._findings = self._findings or Findings(MetricLines(running.trial.study))
        trial, size = _CommandsTrial.of(running, self._study, group.slots), len(group.ranks)
        try:
            arguments = call_out(command.arguments, trial)
        except optuna.TrialPruned as pruned:
            return Finished(Pruned(str(pruned)))
        cwd = paths.working_directory(command.cwd, trial, size)
        hosts = len(hosts_of(group.slots)) if command.per_host else None
        argv = to_argv(arguments, cwd, hosts)
        remember_secrets_in(argv)
        file = command.metric_file and paths.fill("metric_file", command.metric_file, trial, size)
        watch = watch_for(
            command,
            os.path.abspath(os.path.join(cwd, file)) if file else None,
            tuple(each.name.lower() for each in self._study.directions),
        )
        plan = self._plan(assignment, hosts, _for_trial(watch, running, trial, findings), findings)
        self._claim_file(group, plan)
        outputs = [str(each) for each in (running.spec.checkpoint_dir, watch.file) if each]
        assignment.record_code(files.of_command(argv, cwd, outputs))
        group.start_ranks(self._starts(assignment, argv, cwd, plan, trial))
        return CommandAttempt(assignment, self._limits, self._catch, plan, findings)

    def dismiss(self, group: WorkerGroup) -> None:
        if lock := self._locks.pop(group.id, None):
            lock.release()
        group.kill()

    def _claim_file(self, group: WorkerGroup, plan: Plan) -> None:
        paths.check_metric_file(watch := plan.watch)
        if watch.file:
            if any(other.attempt and file == watch.file for other, file in self._files.items()):
                raise shared_metric_file(watch.file)
            self._files[group] = watch.file
        # The job of an earlier attempt may hold the lock until its program has saved.
        if watch.file and not plan.is_retry:
            self._locks[group.id] = MetricFileLock(watch.file)

    def _plan(
        self, assignment: Assignment, hosts: int | None, watch: Watch, findings: Findings
    ) -> Plan:
        command, size = self._command, len(assignment.group.ranks)
        runners = range(0, size, size // hosts if hosts else 1)
        is_unchecked = command.metric_rank is None and not findings.ranks_connect
        may_be_copies = is_unchecked and self.role is Role.RANK_UNDER_TORCHRUN and size > 1
        reader = choose_reader(command, runners)
        return Plan(
            watch, hosts, runners, reader, self._mpi_family, may_be_copies, not watch.may_count
        )

    def _starts(
        self, assignment: Assignment, argv: list[str], cwd: str, plan: Plan, trial: _CommandsTrial
    ) -> Iterator[messages.StartCommand | messages.StandBy]:
        group, stall = assignment.group, self._limits.stall_timeout
        reads_its_folder = trial.uses_its_folder or trial.has_inputs
        folder = assignment.running.spec.checkpoint_dir if reads_its_folder else None
        has_own_files = trial.uses_its_folder or trial.uses_its_number
        may_share = not has_own_files and self._command.cwd is None
        is_probed = may_share and sum(bool(each.attempt) for each in self._probed) < _MOST_PROBED
        is_under_torch = self.role is Role.RANK_UNDER_TORCHRUN and len(plan.runners) > 1
        if is_probed:
            self._probed.add(group)
        for rank, env in enumerate(self._envs[group]):
            runner = rank - rank % plan.runners.step
            log = group.ranks[rank].log = self.logs.of_trial(assignment.running.spec.number, runner)
            if rank != runner:
                yield messages.StandBy()
                continue
            is_first_of_several = rank == 0 and len(plan.runners) > 1
            yield messages.StartCommand(
                argv,
                env | {"PWD": cwd} if self._command.cwd else env,
                cwd,
                log,
                gets_link=False,
                watch=plan.watch,
                is_read=rank == plan.reader,
                look_every=None if stall is None else min(1.0, stall / 10),
                looks_for_mpi=is_first_of_several and bool(plan.mpi_family or plan.may_be_copies),
                looks_for_launcher=is_first_of_several,
                looks_for_peers=plan.may_be_copies,
                may_train_on_cpus=is_under_torch and not any(map(env.get, gpus.VARIABLES)),
                ok_exit=self._command.ok_exit,
                checkpoint_dir=str(folder) if folder else None,
                is_retry=plan.is_retry,
                has_own_cwd=paths.varies(self._command.cwd),
                has_other_ranks=len(plan.runners) > 1,
                our_files=self._our_files() if is_probed else None,
            )

    def _our_files(self) -> list[str]:
        """The driver writes these whenever a trial reports, so they would hide what that writes."""
        ours = ["/proc/self/fd/1", "/proc/self/fd/2", str(self.logs.folder.parent)]
        storage = (self._storage or "").removeprefix("sqlite:///")
        return [os.path.realpath(each) for each in (*ours, storage) if each]


class _CommandsTrial(MultiNodeTrial):
    """It notes whether the command is given anything that sets its files apart from others'."""

    uses_its_number = uses_its_folder = has_inputs = False

    @classmethod
    def of(cls, running: RunningTrial, study: optuna.Study, slots: Slots) -> _CommandsTrial:
        hosts, devices = zip(*slots, strict=True)
        placement = Placement(tuple(range(len(slots))), hosts, devices)
        context = TrialContext(
            running.spec, placement, Alone(), None, None, running.answer, running.trial, study
        )
        return cls(context)  # type: ignore[arg-type]

    @property
    def number(self) -> int:
        self.uses_its_number = True
        is_a_run = RUN_ATTR in self._context.spec.facts["system_attrs"]
        return super().number + _FIRST_NUMBER_OF_RUNS * is_a_run

    @property
    def checkpoint_dir(self) -> Path:
        self.uses_its_folder = True
        return super().checkpoint_dir

    @property
    def input_dir(self) -> Path:
        """The same folder, for a file that the program only reads. It saves nothing there."""
        self.has_inputs = True
        return super().checkpoint_dir


def _for_trial(
    watch: Watch, running: RunningTrial, trial: _CommandsTrial, findings: Findings
) -> Watch:
    texts = " ".join(each for each in trial.params.values() if isinstance(each, str))
    settled = findings.lines.settled(watch)
    watch = dataclasses.replace(watch, parameters=words_in(texts), settled=settled)
    if HISTORY_ATTR not in running.spec.facts["system_attrs"]:
        return watch
    earlier = inheritance.printed_earlier(running.trial)
    # With neither steps nor a folder to resume from, the program prints all of its values again.
    starts_again = watch.value.startswith("mean") and not (watch.step or trial.uses_its_folder)
    return dataclasses.replace(
        watch,
        # A retry may resume, and its count would then start in the middle of training.
        may_count=False,
        earlier={} if starts_again else earlier,
        is_trained=bool(earlier) and inheritance.is_trained(running.trial),
    )


def watch_for(command: Command, file: str | None, directions: tuple[str, ...]) -> Watch:
    typed = command.metric_file
    return Watch(
        command.metrics,
        command.step,
        command.only,
        file,
        str(typed) if isinstance(typed, str | os.PathLike | paths.Typed) else None,
        command.records,
        directions,
        command.value,
    )


def choose_reader(command: Command, runners: Sequence[int]) -> int:
    """The rank whose metrics are read, of those that run the command."""
    if command.metric_rank == "last":
        return runners[-1]
    if (rank := command.metric_rank or 0) >= len(runners):
        raise CommandError(
            f"`metric_rank` is {rank}, but the command runs {len(runners)} time(s) "
            "in a trial. Count from 0, or write last."
        )
    return runners[rank]
