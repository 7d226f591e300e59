"""One call of ``optimize`` in a driver, from its arguments to the error that it raises."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable

import optuna

from optuna_mn._cluster.cluster import memory_of
from optuna_mn._cluster.command import Command
from optuna_mn._cluster.command.workload import CommandWorkload
from optuna_mn._cluster.driver import submitted
from optuna_mn._cluster.driver.backend import Backend
from optuna_mn._cluster.driver.config import ClusterConfig, with_size_of_study
from optuna_mn._cluster.driver.loop import Driver
from optuna_mn._cluster.driver.stopping import StopSignals
from optuna_mn._cluster.driver.trials import Trials
from optuna_mn._cluster.driver.workload import Workload
from optuna_mn._cluster.host.logs import Logs
from optuna_mn._cluster.objective import shipping
from optuna_mn._cluster.objective.script import Script
from optuna_mn._cluster.objective.workload import ObjectiveWorkload
from optuna_mn._cluster.wire import protocol
from optuna_mn._compat import optuna as internals
from optuna_mn._compat import probing
from optuna_mn._jobs import notes
from optuna_mn._jobs.running_job import RunningJob
from optuna_mn._jobs.shared_search import SharedSearch
from optuna_mn._log import logger
from optuna_mn._options import Limits, Work
from optuna_mn._ranks.context import StudyContext
from optuna_mn._ranks.snapshot import Identity
from optuna_mn._search.budget import Budget
from optuna_mn._search.code.files import Parts
from optuna_mn._search.policy import FailurePolicy
from optuna_mn._search.progress import Progress
from optuna_mn._search.trials.store import RECORD_TIME
from optuna_mn._search.usage import trial_size
from optuna_mn._search.usage.placements import Period
from optuna_mn.exceptions import DatabaseOutageError


class ClusterRun:
    def __init__(
        self,
        study: optuna.Study,
        context: StudyContext,
        config: ClusterConfig,
        work: Work,
        limits: Limits,
        make_study: protocol.MakeStudy,
    ) -> None:
        assert context.store is not None and context.snapshot is not None
        self._store = store = context.store
        self._snapshot = context.snapshot
        self._config = config
        self._limits = limits
        self._make_search = context.make_search
        self._objective = work.objective
        self._script: Parts = {}
        self._callbacks = work.callbacks
        self._is_rerun = context.is_rerun
        self._runs = context.runs
        self._submitted = None if self._is_rerun else submitted.job_to_share()
        """The submitted job, if this search is shared with others."""
        if self._submitted:
            submitted.check(self._submitted, store.study, limits, may_exist=config.may_exist)
        self._catch = work.catch
        self._budget = Budget(limits, time.monotonic())
        cluster, identity = config.cluster, Identity.of(store.study)
        self._make_workload: Callable[[Logs], Workload]
        if isinstance(work.objective, Command):
            if config.grow_to is not None:
                raise ValueError(
                    "A `Command` cannot grow, since it does not say when its checkpoint is saved. "
                    "Leave `grow_to` out."
                )
            if cluster.setup is not None:
                raise ValueError(
                    "A `Command` starts a program of its own, in which `setup` cannot be called. "
                    "Leave `setup` out, and do that work in the program."
                )
            command = work.objective
            self._make_workload = lambda logs: CommandWorkload(
                command, study, config, logs, limits, work.catch, store.address
            )
            return
        if cluster.framework == "torch":
            probing.check_installed_torch()
        packed = shipping.pack(work, [study, store.study, *context.copy_of], cluster.setup)
        script = Script.of_this_process(packed)

        def make_workload(logs: Logs) -> Workload:
            of_workers = (cluster.framework, cluster.backend, identity, make_study, limits)
            may_grow = config.grow_to is not None
            load = protocol.Load(*of_workers, logs, script, cluster.trials_per_gpu, may_grow)
            return ObjectiveWorkload(load, store, limits, has_default_size=config.has_default_size)

        self._make_workload = make_workload

    def run(self) -> None:
        try:
            shared = self._run()
        except DatabaseOutageError:
            submitted.tell_runner("lost")
            raise
        if self._submitted and shared:
            submitted.depart(self._submitted, self._running_job, shared.departure)

    def stop(self) -> None:
        internals.stop(self._store.study)
        self._budget.stop()

    def _run(self) -> SharedSearch | None:
        store, snapshot, limits = self._store, self._snapshot, self._limits
        publisher, progress = snapshot.publisher(store.study), Progress(store, limits)
        with StopSignals(store) as signals, store.optimizing(), contextlib.ExitStack() as undo:
            logs = Logs(self._config.log_dir / store.log_folder())
            self._workload = self._make_workload(logs)
            # The workload has its own copy of the pickled objective, which may be large.
            del self._make_workload
            allocation = self._config.allocation
            logger.info(f"{allocation.describe()} Logs go to {logs.folder}")
            period = Period(time.time(), sum(allocation.slots.values()), allocation.gpu_count)
            on_stop = functools.partial(self._on_stop, signals)
            job = self._running_job = RunningJob(
                store, period, limits, on_stop, self._size_beside(), self._submitted
            )
            if self._submitted:
                submitted.check_study_is_the_same(self._submitted, job, store)
            undo.enter_context(job)
            if not (self._is_rerun or isinstance(self._objective, Command)):
                self._script = undo.enter_context(store.code.of_objective(self._objective, limits))
            shared = None
            if own := self._submitted:
                shared = submitted.share(own, job, store, self._callbacks, signals.has_come)
            with snapshot.reading_live(), contextlib.closing(progress):
                progress.open()
                error = self._drive(period, job.record.ranks_per_trial, progress, signals, shared)
            if error is None and signals.failure is None:
                if shared:
                    shared.leave(lambda: signals.has_come() or bool(job.request))
                store.refresh()
            else:
                store.try_refresh(RECORD_TIME)
            for changes in publisher.changes():
                snapshot.apply(changes)
        if error is not None:
            raise error
        if job.request and notes.this_job():
            raise SystemExit(0)
        return shared

    def _size_beside(self) -> Callable[[int | None], int | None]:
        """Given the trial size of another running job, what this job's is."""
        size = self._config.ranks_per_trial
        if callable(size):
            return lambda other: None
        if not self._config.has_default_size:
            return lambda other: size
        established = trial_size.established(self._store.study)
        return lambda other: established or other or size

    def _record_code(self, trial_id: int, files: Parts) -> None:
        if not self._is_rerun:
            self._store.code.record(trial_id, self._script | files)

    def _on_stop(self, signals: StopSignals, is_now: bool) -> None:
        self._budget.stop()
        if job := notes.this_job():
            submitted.stop_queued(job, self._running_job)
        if is_now:
            signals.terminate()

    def _drive(
        self,
        period: Period,
        size: int | None,
        progress: Progress,
        signals: StopSignals,
        shared: SharedSearch | None,
    ) -> BaseException | None:
        config = self._config
        policy = FailurePolicy(memory_of(config.cluster).hosts)
        total = self._limits.total_trials
        search = shared or self._make_search(self._store, total, self._callbacks, None)
        if not search.say_if_done(self._limits) and size:
            config = with_size_of_study(config, size)
        trials = Trials(
            search,
            self._budget,
            policy,
            progress,
            self._catch,
            period,
            signals.has_come,
            time.monotonic,
            submitted.ProgressNotes(self._runs, is_shared=bool(shared), is_rerun=self._is_rerun),
            self._record_code,
        )
        timeout = self._limits.failure_timeout

        def has_stalled() -> bool:
            return bool((buffer := self._store.buffer) and buffer.worker.disk_has_stalled)

        try:
            backend, workload = Backend(config), self._workload
            Driver(config, backend, workload, trials, policy, timeout, signals, has_stalled).run()
        except BaseException as error:
            self._store.abandon_after(error, None)
            raise
        trials.log_share()
        if trials.has_lost_slots:
            submitted.tell_runner("lost")
        return trials.error
