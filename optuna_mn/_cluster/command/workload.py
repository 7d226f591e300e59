"""The driver's side of workers that run a `Command`: starting each trial's ranks."""

from __future__ import annotations

import dataclasses
import os
import weakref
from collections.abc import Iterator, Sequence
from typing import Literal, cast

import optuna
from optuna.trial import FrozenTrial

from optuna_mn._attributes import HISTORY_ATTR
from optuna_mn._cluster.command import Command, paths
from optuna_mn._cluster.command.arguments import to_argv
from optuna_mn._cluster.command.attempt import CommandAttempt, Plan
from optuna_mn._cluster.command.mistakes import CommandError
from optuna_mn._cluster.driver.attempt import Assignment
from optuna_mn._cluster.driver.config import ClusterConfig
from optuna_mn._cluster.driver.group import WorkerGroup
from optuna_mn._cluster.driver.results import Finished
from optuna_mn._cluster.driver.slots import hosts_of
from optuna_mn._cluster.host.logs import Logs
from optuna_mn._cluster.sites.environment import Role
from optuna_mn._cluster.wire import messages
from optuna_mn._comm import placement_of
from optuna_mn._comm.alone import Alone
from optuna_mn._failure import Catch
from optuna_mn._metrics import Watch
from optuna_mn._options import Limits
from optuna_mn._outcome import Pruned
from optuna_mn._search.search import RunningTrial
from optuna_mn._stack import call_out
from optuna_mn._storage import internals
from optuna_mn._trial import MultiNodeTrial, TrialContext

Envs = list[dict[str, str]]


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
        self.logs = logs
        self._limits = limits
        self._catch = catch
        self._envs: weakref.WeakKeyDictionary[WorkerGroup, Envs] = weakref.WeakKeyDictionary()
        self._files: weakref.WeakKeyDictionary[WorkerGroup, str] = weakref.WeakKeyDictionary()
        self._said: set[str] = set()

    def prepare(self, group: WorkerGroup, envs: Envs) -> None:
        self._envs[group] = envs
        group.start_ranks([messages.CheckLogs(str(self.logs.folder))] * len(envs))

    def begin(self, assignment: Assignment) -> CommandAttempt | Finished:
        command, group = self._command, assignment.group
        trial, size = self._trial(assignment.running), len(group.ranks)
        try:
            arguments = call_out(command.arguments, trial)
        except optuna.TrialPruned as pruned:
            return Finished(Pruned(str(pruned)))
        cwd = paths.working_directory(command.cwd, trial, size)
        hosts = len(hosts_of(group.slots)) if command.per_host else None
        argv = to_argv(arguments, cwd, hosts)
        file = command.metric_file and paths.fill("metric_file", command.metric_file, trial, size)
        plan = self._plan(
            assignment, hosts, os.path.abspath(os.path.join(cwd, file)) if file else None
        )
        self._claim_file(group, plan.watch)
        group.start_ranks(self._starts(assignment, argv, cwd, plan))
        return CommandAttempt(assignment, self._limits, self._catch, plan, self._is_first)

    def dismiss(self, group: WorkerGroup) -> None:
        group.kill()

    def _claim_file(self, group: WorkerGroup, watch: Watch) -> None:
        paths.check_metric_file(watch)
        if watch.file:
            if any(other.attempt and file == watch.file for other, file in self._files.items()):
                raise paths.shared_file(watch.file)
            self._files[group] = watch.file

    def _plan(self, assignment: Assignment, hosts: int | None, file: str | None) -> Plan:
        command, study = self._command, assignment.running.trial.study
        frozen = cast(FrozenTrial, internals.held_by(assignment.running.trial))
        is_minimized = study.directions[0] == optuna.study.StudyDirection.MINIMIZE
        watch = watch_for(command, file, "minimize" if is_minimized else "maximize")
        if HISTORY_ATTR in frozen.system_attrs:
            # A retry may resume, and its count would then start in the middle of training.
            watch = dataclasses.replace(watch, may_count=False)
        inherited = dict(frozen.intermediate_values) if watch.best else {}
        size = len(assignment.group.ranks)
        runners = range(0, size, size // hosts if hosts else 1)
        reader = choose_reader(command, runners)
        return Plan(watch, hosts, runners, reader, self._mpi_family, inherited)

    def _starts(
        self, assignment: Assignment, argv: list[str], cwd: str, plan: Plan
    ) -> Iterator[messages.StartCommand | messages.StandBy]:
        group, stall = assignment.group, self._limits.stall_timeout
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
                looks_for_mpi=is_first_of_several and plan.mpi_family is not None,
                looks_for_launcher=is_first_of_several,
            )

    def _trial(self, running: RunningTrial) -> MultiNodeTrial:
        alone = Alone()
        placement, answer = placement_of(alone, alone), running.answer
        context = TrialContext(
            running.spec, placement, alone, None, None, answer, running.trial, self._study
        )
        return MultiNodeTrial(context)  # type: ignore[arg-type]

    def _is_first(self, topic: str) -> bool:
        is_first = topic not in self._said
        self._said.add(topic)
        return is_first


def watch_for(
    command: Command, file: str | None, direction: Literal["minimize", "maximize"]
) -> Watch:
    best = direction if command.value == "best" else None
    return Watch(command.metrics, command.step, command.only, file, best=best)


def choose_reader(command: Command, runners: Sequence[int]) -> int:
    """The rank whose metrics are read, of those that run the command."""
    if command.metric_rank == "last":
        return runners[-1]
    if command.metric_rank >= len(runners):
        raise CommandError(
            f"`metric_rank` is {command.metric_rank}, but the command runs {len(runners)} time(s) "
            "in a trial. Count from 0, or write last."
        )
    return runners[command.metric_rank]
