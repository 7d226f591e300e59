"""The driver's event loop, which joins the trials to the workers."""

from __future__ import annotations

import contextlib
import functools
import signal
import time

from optuna.trial import TrialState

from optuna_mn._cluster.driver import growth
from optuna_mn._cluster.driver.attempt import Attempt, AttemptResult
from optuna_mn._cluster.driver.config import ClusterConfig, does_not_fit
from optuna_mn._cluster.driver.fleet import Fleet, failed_start
from optuna_mn._cluster.driver.group import State, WorkerGroup, ignore
from optuna_mn._cluster.driver.health import Health
from optuna_mn._cluster.driver.scheduler import (
    Ask,
    Decision,
    Dismiss,
    Launch,
    Refuse,
    Scheduler,
    Use,
)
from optuna_mn._cluster.driver.slots import SlotPool, hosts_of
from optuna_mn._cluster.driver.stopping import StopSignals
from optuna_mn._cluster.driver.trials import ScheduledTrial, Trials
from optuna_mn._cluster.driver.workload import Workload
from optuna_mn._log import logger
from optuna_mn._outcome import Failed
from optuna_mn._search.search import RETRY_PAUSE
from optuna_mn.exceptions import WorkerLostError

_TICK = 0.05
# Workers cannot connect or answer while the driver is in a callback, so that time is not theirs.
_LONGEST_TICK = 1.0


class Driver:
    """Everything runs on the caller's thread, the sampler and the callbacks too."""

    def __init__(
        self,
        config: ClusterConfig,
        workload: Workload,
        trials: Trials,
        failure_timeout: float,
        stop_signals: StopSignals,
    ) -> None:
        pool, size = SlotPool(config.allocation.slots), config.ranks_per_trial
        self._config = config
        self._workload = workload
        self._trials = trials
        self._stop_signals = stop_signals
        self._size = None if callable(size) else size
        self._scheduler = Scheduler(pool, self._size, may_grow=config.grow_to is not None)
        self._fleet = Fleet(config, pool, workload, failure_timeout)
        self._health = Health()
        self._attempts: dict[int, Attempt] = {}
        self._launched_at: dict[int, float] = {}
        """For the workers that are not ready yet."""
        self._start_seconds = 0.0
        self._has_begun = False
        self._has_passed_signal_on = False
        self._has_no_more = False
        """No trial is left to start, unless one fails."""
        self._plan_at = 0.0

    def run(self) -> None:
        """Run trials until the search is over and no worker is left."""
        with contextlib.closing(self._fleet):
            polled_at = ticked_at = time.monotonic()
            while not (self._fleet.is_empty and self._is_done):
                busy_for = time.monotonic() - polled_at
                received = self._fleet.poll(_TICK * (self._plan_at > 0))
                polled_at = time.monotonic()
                group_ids = [
                    self._fleet.deliver(peer, message, busy_for + time.monotonic() - polled_at)
                    for peer, message in received
                ]
                for group_id in dict.fromkeys(group_ids):
                    if group_id is not None:
                        self._advance(group_id, 0.0)
                # Clocks are read as of the poll, so a call that is waiting for us has been seen.
                if polled_at - ticked_at >= _TICK:
                    self._tick(polled_at, min(polled_at - ticked_at, _LONGEST_TICK))
                    ticked_at = polled_at
                if time.monotonic() >= self._plan_at:
                    self._plan()

    @property
    def _is_done(self) -> bool:
        return not (self._trials.open or self._trials.may_start)

    def _tick(self, now: float, seconds: float) -> None:
        self._fleet.reap(time.monotonic())
        self._pass_signal_on()
        for group_id in list(self._fleet.groups):
            if attempt := self._attempts.get(group_id):
                attempt.tick(now)
            self._advance(group_id, seconds)

    def _pass_signal_on(self) -> None:
        failure = self._stop_signals.failure
        if failure is None:
            return
        self._end_waiting_trials(AttemptResult(Failed(failure)))
        if not self._has_passed_signal_on:
            self._has_passed_signal_on = True
            for group_id, group in self._fleet.groups.items():
                if attempt := self._attempts.get(group_id):
                    attempt.refusal = failure
                    group.signal(self._stop_signals.signum or signal.SIGTERM)
                else:
                    group.kill()

    def _end_waiting_trials(self, ended: AttemptResult) -> None:
        self._scheduler.forget_waiting()
        running = {attempt.running.spec.number for attempt in self._attempts.values()}
        for number in sorted(self._trials.open.keys() - running):
            self._trials.finish(self._trials.open[number], ended)

    def _plan(self) -> None:
        self._plan_at = time.monotonic() + RETRY_PAUSE
        if self._scheduler.has_room and self._may_begin() and not self._stop_signals.failure:
            wanted = 0 if self._health.dead_end else self._trials.wanted()
            self._has_no_more = wanted < 1
            for decision in self._scheduler.decide(wanted):
                self._carry_out(decision)
        if not self._trials.open and not self._stop_signals.failure:
            self._check_prospects()
        if self._is_done:
            for group in self._fleet.groups.values():
                self._dismiss(group)

    def _may_begin(self) -> bool:
        """No trial starts before the launcher has reached all of the first workers' hosts."""
        fleet = self._fleet.groups.values()
        return self._has_begun or all(w.is_connected and not w.is_leaving for w in fleet)

    def _check_prospects(self) -> None:
        pool, size = self._scheduler.pool, self._size or 1
        if failure := self._health.dead_end:
            logger.error("The search is stopped, because its trials keep failing with no report.")
            self._health = Health()
            self._trials.stop(failure.rebuild())
        elif self._trials.may_start and not pool.could_fit(size):
            self._trials.stop(
                WorkerLostError(f"Too few slots are left. {does_not_fit(size, pool)}")
            )

    def _carry_out(self, decision: Decision) -> None:
        trials, scheduler = self._trials, self._scheduler
        match decision:
            case Launch(group_id):
                self._fleet.launch(decision)
                self._launched_at[group_id] = time.monotonic()
            case Dismiss(group_id):
                self._dismiss(self._fleet.groups[group_id])
            case Use(group_id, number):
                if trial := trials.start() if number is None else trials.open[number]:
                    self._begin(group_id, trial)
                else:
                    scheduler.on_idle(group_id)
            case Ask() if callable(size_of := self._config.ranks_per_trial):
                self._has_begun, self._plan_at = True, 0.0
                if (trial := trials.start()) and (size := trials.size(trial, size_of)):
                    scheduler.enqueue(trial.running.spec.number, size)
            case Refuse(number, size):
                error = ValueError(does_not_fit(size, scheduler.pool))
                trials.fail(trials.open[number], error, (ValueError,))

    def _dismiss(self, group: WorkerGroup) -> None:
        if not group.was_ready:
            group.kill()
        elif not group.is_leaving:
            self._workload.dismiss(group)

    def _begin(self, group_id: int, trial: ScheduledTrial) -> None:
        group, self._has_begun = self._fleet.groups[group_id], True
        try:
            attempt = self._workload.begin(group, self._trials.place(trial, group.slots))
        except BaseException as error:
            self._scheduler.on_idle(group_id)
            self._plan_at = 0.0
            return self._trials.fail(trial, error)
        attempt.began -= trial.seconds_used
        if self._config.grow_to:
            began = (time.monotonic(), trial.steps)
            attempt.should_grow = functools.partial(self._should_grow, group_id, trial, *began)
        self._attempts[group_id], group.listener = attempt, attempt.on_message

    def _should_grow(
        self, group_id: int, trial: ScheduledTrial, began: float, steps_before: int
    ) -> bool:
        """The trial has just saved a checkpoint, and is not to be pruned."""
        trial.steps += 1
        most, size = self._config.grow_to, len(self._fleet.groups[group_id].slots)
        larger = self._has_no_more and most and self._scheduler.larger_size(group_id, most)
        if not larger:
            return False
        study, number = trial.running.trial.study, trial.running.spec.number
        finished = study.get_trials(deepcopy=False, states=(TrialState.COMPLETE, TrialState.PRUNED))
        step_seconds = (time.monotonic() - began) / (trial.steps - steps_before)
        seconds_left = growth.steps_left(trial.steps, finished) * step_seconds
        if not growth.pays_off(seconds_left, size, larger, self._start_seconds):
            return False
        self._scheduler.grow(group_id, number, larger)
        logger.info(f"Trial {number} grows from {size} to {larger} ranks.")
        return True

    def _advance(self, group_id: int, seconds: float) -> None:
        group, attempt = self._fleet.groups[group_id], self._attempts.get(group_id)
        self._fleet.advance(group, seconds)
        if group_id in self._launched_at and group.was_ready and not group.is_leaving:
            self._start_seconds = time.monotonic() - self._launched_at.pop(group_id)
            self._scheduler.on_idle(group_id)
            self._plan_at = 0.0
        if attempt:
            self._follow(group_id, attempt)
        if group.is_leaving and group_id not in self._attempts:
            self._scheduler.on_stopping(group_id)
        if group.state is State.GONE:
            self._remove(group_id, group)

    def _follow(self, group_id: int, attempt: Attempt) -> None:
        group, ended = attempt.group, attempt.ended
        if attempt.has_news:
            attempt.has_news = False
            self._health.on_report(hosts_of(group.slots))
            self._retire_bad_hosts()
        if attempt.stop_requested:
            self._trials.stop()
        if ended is None and group.state is not State.GONE:
            return
        del self._attempts[group_id]
        group.listener, self._plan_at = ignore, 0.0
        ended, trial = (
            ended or attempt.after_workers(),
            self._trials.open[attempt.running.spec.number],
        )
        interruption = self._stop_signals.failure
        if ended.is_growth and not interruption:
            trial.seconds_used = time.monotonic() - attempt.began
            self._trials.unplace(trial)
            self._scheduler.on_left_to_grow(group_id)
            return self._dismiss(group)
        self._scheduler.cancel_growth(group_id)
        if ended.keeps_workers and self._config.cluster.reuse_workers and not group.is_leaving:
            self._scheduler.on_idle(group_id)
        else:
            self._dismiss(group)
        if interruption and (attempt.ended is None or ended.is_growth or _is_interrupted(ended)):
            ended = AttemptResult(Failed(interruption))
        elif not isinstance(ended.outcome, Failed):
            self._health.on_result(hosts_of(group.slots))
        elif ended.suspects is not None:
            self._health.on_loss(ended.outcome.failure, ended.suspects)
        self._retire_bad_hosts()
        # At a dead end, a running trial's report may yet let the search go on.
        self._trials.finish(trial, ended, counts=not self._health.dead_end)

    def _retire_bad_hosts(self) -> None:
        for host in self._health.take_bad_hosts():
            reason = "trials keep dying there, and succeed elsewhere"
            self._fleet.retire(self._scheduler.pool.slots_on(host), reason)

    def _remove(self, group_id: int, group: WorkerGroup) -> None:
        is_wanted = not (self._is_done or self._stop_signals.failure)
        if is_wanted and not group.was_ready and self._has_begun:
            logger.warning(str(failed_start(group)))
            self._fleet.count_failed_start(group)
        elif is_wanted and not group.was_ready:
            self._trials.stop(failed_start(group))
        self._launched_at.pop(group_id, None)
        self._fleet.remove(group_id, time.monotonic())
        self._scheduler.on_gone(group_id)
        self._plan_at = 0.0


def _is_interrupted(ended: AttemptResult) -> bool:
    return isinstance(ended.outcome, Failed) and ended.outcome.failure.interrupted
