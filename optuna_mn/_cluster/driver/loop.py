"""The driver's event loop, which joins the trials to the worker groups."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import signal
import time
from collections.abc import Callable

from optuna.trial import TrialState

from optuna_mn._cluster.cluster import memory_of
from optuna_mn._cluster.driver import growth, states, submitted
from optuna_mn._cluster.driver.attempt import Assignment, is_interruption
from optuna_mn._cluster.driver.backend import Backend
from optuna_mn._cluster.driver.config import ClusterConfig
from optuna_mn._cluster.driver.failed_starts import failed_start, lacked_the_controller, was_reached
from optuna_mn._cluster.driver.fleet import Fleet
from optuna_mn._cluster.driver.group import WorkerGroup
from optuna_mn._cluster.driver.health import Health
from optuna_mn._cluster.driver.results import AttemptResult, Finished, LeftToGrow, NotStarted
from optuna_mn._cluster.driver.scheduler import (
    Ask,
    Decision,
    Dismiss,
    Launch,
    Refuse,
    Scheduler,
    Use,
)
from optuna_mn._cluster.driver.slots import SlotPool
from optuna_mn._cluster.driver.stopping import StopSignals
from optuna_mn._cluster.driver.trials import ScheduledTrial, Trials
from optuna_mn._cluster.driver.workload import Workload
from optuna_mn._log import logger
from optuna_mn._outcome import Failed
from optuna_mn._search.policy import FailurePolicy
from optuna_mn._search.search import REFUSED, RETRY_PAUSE
from optuna_mn.exceptions import WorkerLostError

_TICK = 0.05
# Workers cannot connect or answer while the driver is in a callback, so that time is not theirs.
_LONGEST_TICK = 1.0


class Driver:
    """Each turn delivers the messages, acts on the events that follow, and asks the scheduler.

    Everything runs on the caller's thread, the sampler and the callbacks too. While that is busy,
    the back end goes on reading, and shows each message to its attempt's `on_arrival`.
    """

    def __init__(
        self,
        config: ClusterConfig,
        backend: Backend,
        workload: Workload,
        trials: Trials,
        policy: FailurePolicy,
        failure_timeout: float,
        stop_signals: StopSignals,
        disk_has_stalled: Callable[[], bool] = bool,
    ) -> None:
        spans_alike = config.launcher.spans_alike and not config.has_agents
        pool = SlotPool(config.allocation.slots, config.allocation.gpus, spans_alike=spans_alike)
        size = config.ranks_per_trial
        self._config = config
        self._backend = backend
        self._now = backend.now
        self._workload = workload
        self._trials = trials
        self._policy = policy
        self._memory = memory_of(config.cluster)
        self._stop_signals = stop_signals
        self._disk_has_stalled = disk_has_stalled
        self._size = None if callable(size) else size
        self._fleet = Fleet(config, backend, workload, failure_timeout, self._on_lost)
        self._groups = self._fleet.groups
        may_grow = config.grow_to is not None
        self._scheduler = Scheduler(pool, self._groups, self._size, may_grow=may_grow)
        self._health = Health(policy, pool, self._groups, self._now)
        self._start_seconds = 0.0
        """How long the last group took to start."""
        self._startups: dict[int, tuple[float, float]] = {}
        """For each group that has had no trial yet, when it was launched and when it was ready."""
        self._has_begun = False
        self._has_passed_signal_on = False
        self._has_no_more = False
        """No trial is left to start, unless one fails."""
        self._plan_at = 0.0

    def run(self) -> None:
        """Run trials until the search is over and no worker is left."""
        with contextlib.ExitStack() as undo:
            undo.callback(self._fleet.close)
            undo.callback(self._remember_hosts)
            self._backend.listen(self._fleet.on_arrival)
            ticked_at = self._now()
            while not (self._fleet.is_empty and self._is_done):
                # Clocks are read before the poll, so that every call from before has been seen,
                # however long the driver is then busy or suspended.
                polled_at = self._now()
                received = self._backend.poll(_TICK * (self._plan_at > 0))
                addressed = [self._fleet.deliver(peer, message) for peer, message in received]
                for group in dict.fromkeys(filter(None, addressed)):
                    group.advance(0.0)
                self._handle_events()
                if polled_at - ticked_at >= _TICK:
                    self._tick(polled_at, min(polled_at - ticked_at, _LONGEST_TICK))
                    ticked_at = polled_at
                if self._now() >= self._plan_at:
                    self._plan()
                self._fleet.start_launchers()

    def _remember_hosts(self) -> None:
        self._memory.hosts = self._policy.state.hosts

    @property
    def _is_done(self) -> bool:
        return not (self._trials.open or self._trials.may_start)

    def _tick(self, now: float, seconds: float) -> None:
        if self._disk_has_stalled() and not self._stop_signals.failure:
            # Workers can neither start nor die meanwhile, which is no fault of their host.
            seconds = 0.0
        self._fleet.advance(seconds, self._now())
        self._pass_signal_on()
        for group in self._groups.values():
            if attempt := group.attempt:
                attempt.tick(now)
            group.advance(seconds)
        self._handle_events()

    def _pass_signal_on(self) -> None:
        failure = self._stop_signals.failure
        if failure is None:
            return
        running = {group.attempt.number for group in self._groups.values() if group.attempt}
        for number in sorted(self._trials.open.keys() - running):
            self._trials.finish(self._trials.open[number], Finished(Failed(failure)))
        if not self._has_passed_signal_on:
            self._has_passed_signal_on = True
            for group in self._groups.values():
                if attempt := group.attempt:
                    attempt.interrupt(failure, self._stop_signals.signum or signal.SIGTERM)
                else:
                    group.kill()

    # Carrying out the scheduler's decisions.

    def _plan(self) -> None:
        self._plan_at = self._now() + RETRY_PAUSE
        if not self._stop_signals.failure:
            self._drop_ended_trials()
            self._trials.announce_ending()
            self._health.restrict_pool()
            is_running = self._fleet.has_running_trials
            if (self._scheduler.has_room or not is_running) and self._may_begin():
                self._start_trials(is_running)
            if self._policy.is_in_doubt and not self._trials.open:
                self._trials.stop(self._policy.error())
        if self._is_done:
            for group in self._groups.values():
                self._dismiss(group)
            self._fleet.dismiss_agents()

    def _drop_ended_trials(self) -> None:
        """A trial that was ended from outside while it waited must not hold up the others."""
        trials = self._trials.open
        for number in self._scheduler.withdraw(
            lambda number: number in trials and trials[number].running.ended_elsewhere()
        ):
            self._trials.finish(trials[number], Finished(REFUSED))

    def _may_begin(self) -> bool:
        """A cluster's first trial waits until the launcher has reached the first groups' hosts."""
        return self._has_begun or self._memory.has_run_a_trial or self._fleet.has_reached_all_hosts

    def _start_trials(self, is_running: bool) -> None:
        wanted = self._trials.wanted()
        self._has_no_more = wanted < 1
        if not is_running and (size := self._scheduler.smallest_need(wanted)):
            if self._health.wait_for_slots(size):
                self._trials.count_wait()
            if not self._scheduler.pool.could_fit(self._size or 1):
                cause = self._health.why_unfit(self._size or 1)
                self._trials.give_up(WorkerLostError(f"Too few slots are left. {cause}"))
        for decision in () if self._is_done else self._scheduler.decide(wanted):
            self._carry_out(decision)

    def _carry_out(self, decision: Decision) -> None:
        trials, scheduler = self._trials, self._scheduler
        match decision:
            case Launch():
                self._fleet.launch(decision)
            case Dismiss(group_id):
                self._dismiss(self._groups[group_id])
            case Use(group_id, number):
                if trial := trials.start() if number is None else trials.open[number]:
                    self._begin(self._groups[group_id], trial)
            case Ask() if callable(size_of := self._config.ranks_per_trial):
                self._has_begun, self._plan_at = True, 0.0
                if (trial := trials.start()) and (size := trials.size(trial, size_of)):
                    scheduler.enqueue(trial.running.spec.number, size)
            case Refuse(number, size):
                error = ValueError(self._health.why_unfit(size))
                trials.fail(trials.open[number], error, (ValueError,))

    def _dismiss(self, group: WorkerGroup) -> None:
        if not group.was_ready:
            group.kill()
        elif not group.is_leaving:
            self._workload.dismiss(group)

    def _begin(self, group: WorkerGroup, trial: ScheduledTrial) -> None:
        self._has_begun = self._memory.has_run_a_trial = True
        self._health.on_trial()
        should_grow = functools.partial(self._should_grow, group, trial, trial.steps)
        try:
            startup, logs = self._startups.pop(group.id, None), str(self._workload.logs.folder)
            running = self._trials.place(trial, group.slots, startup, logs)
            on_result = functools.partial(self._trials.expect, trial)
            may_use_mpi = self._config.cluster.framework != "torch"
            assignment = Assignment(
                running,
                group,
                may_use_mpi,
                self._now,
                trial.seconds_run,
                should_grow,
                on_result,
                self._trials.stop,
                functools.partial(self._trials.record_code, running.spec.trial_id),
            )
            begun = self._workload.begin(assignment)
        except BaseException as error:
            self._plan_at = 0.0
            return self._trials.fail(trial, error)
        if isinstance(begun, Finished):
            self._end(group, trial, begun, keeps_group=True)
        else:
            group.run(states.Running(begun, trial.placed_at))

    def _should_grow(self, group: WorkerGroup, trial: ScheduledTrial, steps_before: int) -> bool:
        """The trial has just saved a checkpoint, and is not to be pruned."""
        trial.steps += 1
        most, size = trial.grows_to(self._config.grow_to or 0), len(group.slots)
        larger = self._has_no_more and most and self._scheduler.larger_size(group, most)
        if not larger:
            return False
        study, number = trial.running.trial.study, trial.running.spec.number
        finished = study.get_trials(deepcopy=False, states=(TrialState.COMPLETE, TrialState.PRUNED))
        step_seconds = (self._now() - trial.placed_at) / (trial.steps - steps_before)
        seconds_left = growth.steps_left(trial.steps, finished) * step_seconds
        if not growth.pays_off(seconds_left, size, larger, self._start_seconds):
            return False
        task = group.state.task
        assert isinstance(task, states.Running)
        group.run(dataclasses.replace(task, growth=self._scheduler.reserve(group, number, larger)))
        logger.info(f"Trial {number} grows from {size} to {larger} ranks.")
        return True

    # Acting on the groups' events.

    def _handle_events(self) -> None:
        while self._fleet.events:
            group, event = self._fleet.events.popleft()
            match event:
                case states.BecameReady():
                    self._on_ready(group)
                case states.Reported() if group.attempt:
                    self._trials.count_report(group.attempt.number)
                case states.AskedToStop():
                    self._trials.stop_search()
                case states.WasSignalled():
                    submitted.tell_runner("signalled")
                case states.AttemptEnded(result, keeps_group) if group.attempt:
                    trial = self._trials.open[group.attempt.number]
                    self._end(group, trial, result, keeps_group=keeps_group)
                case states.Vanished():
                    self._on_gone(group)

    def _on_ready(self, group: WorkerGroup) -> None:
        if isinstance(group.state, states.Connecting | states.Loading):
            self._start_seconds = self._now() - group.started_at
            waited = self._now() - group.state.task.since
            self._startups[group.id] = (time.time() - waited, time.time())
        self._finish_task(group)

    def _on_lost(self, host: str, cause: str, began: float) -> None:
        # A signal to the whole job ends the agents' launchers too.
        if not self._stop_signals.failure:
            self._health.on_lost(host, cause, began)

    def _finish_task(self, group: WorkerGroup) -> None:
        self._scheduler.settle(group)
        group.finish_task(self._now())
        self._plan_at = 0.0

    def _on_gone(self, group: WorkerGroup) -> None:
        began, problem = group.task_since, None
        if attempt := group.attempt:
            result, interruption = attempt.result_once_gone(), self._stop_signals.failure
            has_result = isinstance(result, Finished) and not isinstance(result.outcome, Failed)
            if interruption and not has_result:
                # However the processes ended, the driver's own signal is the likeliest cause.
                result = Finished(Failed(interruption))
            if isinstance(result, NotStarted):
                problem = str(failed_start(group))
            self._end(group, self._trials.open[attempt.number], result, keeps_group=False)
        elif not (group.was_ready or self._is_done or self._stop_signals.failure):
            if group.exits.is_refused or self._is_a_mistake(group):
                self._trials.stop(failed_start(group))
            else:
                problem = str(failed_start(group))
        self._fleet.remove(group)
        self._startups.pop(group.id, None)
        self._health.on_gone(group, began, problem)
        larger = self._scheduler.release(group)
        if larger and not self._stop_signals.failure:
            self._fleet.launch(larger)
        self._plan_at = 0.0

    def _is_a_mistake(self, group: WorkerGroup) -> bool:
        """Whether a failed start is likely the user's to fix, so that waiting would not help."""
        if self._has_begun or lacked_the_controller(group):
            return False
        if not self._memory.has_run_a_trial:
            return True
        # The launcher has worked before, but the objective is new.
        pool = self._scheduler.pool
        has_others = pool.could_fit(len(group.slots), healthy=True)
        return was_reached(group) and (pool.are_healthy(group.slots) or not has_others)

    def _end(
        self, group: WorkerGroup, trial: ScheduledTrial, result: AttemptResult, *, keeps_group: bool
    ) -> None:
        interruption = self._stop_signals.failure
        if interruption and _gives_way_to_a_signal(result):
            result = Finished(Failed(interruption))
        if isinstance(result, LeftToGrow):
            return self._leave_to_grow(group, trial)
        self._finish_task(group)
        # Workers that were signalled after their trial had ended still wait for the next one.
        if not (keeps_group and self._config.cluster.reuse_workers) or group.is_leaving:
            self._workload.dismiss(group)
        if isinstance(result, NotStarted):
            self._trials.unplace(trial)
            self._scheduler.enqueue(trial.running.spec.number, len(group.slots))
        else:
            self._trials.finish(trial, result)

    def _leave_to_grow(self, group: WorkerGroup, trial: ScheduledTrial) -> None:
        task = group.state.task
        assert isinstance(task, states.Running) and task.growth is not None
        trial.seconds_run = task.attempt.seconds_run()
        self._trials.unplace(trial)
        self._dismiss(group)
        group.leave_to_grow(task.growth)
        self._plan_at = 0.0


def _gives_way_to_a_signal(result: AttemptResult) -> bool:
    """Whether a trial that ends like this, after the driver was signalled, was ended by that."""
    if isinstance(result, Finished):
        return is_interruption(result.outcome)
    return isinstance(result, LeftToGrow)
