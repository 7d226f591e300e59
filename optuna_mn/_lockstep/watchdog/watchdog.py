"""The thread that gathers events for `escalate`, and carries out its actions."""

from __future__ import annotations

import dataclasses
import threading
import time
from collections.abc import Callable
from typing import NoReturn, Protocol

from optuna_mn import _stack
from optuna_mn._comm import PeerLost, Transport, TrialComm
from optuna_mn._comm.messenger import Messenger
from optuna_mn._failure import Catch, Failure
from optuna_mn._lockstep.first_cause import Alarm, timeout_error
from optuna_mn._lockstep.lockstep import Lockstep
from optuna_mn._lockstep.phases import Finished, Idle, Phase, Rebuilding, Running
from optuna_mn._lockstep.signals import Signals, handled_by_the_user
from optuna_mn._lockstep.watchdog import escalation
from optuna_mn._lockstep.watchdog.escalation import Action, Escalation, Events, Healthy
from optuna_mn._lockstep.watchdog.roll_call import RollCall
from optuna_mn._log import logger
from optuna_mn._options import Limits
from optuna_mn._outcome import Completed, Failed, Outcome, Pruned

TICK = 0.05
_TIME_FOR_FIRST_RANK = 1.5
_TIME_FOR_LOWER_RANK = 0.5
_TIME_FOR_OTHER_GROUP = 1.5
_TIME_FOR_MESSAGES = 0.5

_notices_given: set[str] = set()


class Owner(Protocol):
    """Whatever runs the trials on these ranks. The watchdog's thread calls it."""

    def tick(self, now: float, is_healthy: bool) -> None: ...

    def record(self, outcome: Outcome) -> None:
        """On a group's first rank: store the running trial's end, if it has none yet."""

    def end(self, cause: Outcome, report: str, *, stand_in: bool) -> NoReturn:
        """End all ranks. With `stand_in`, the first rank cannot store the trial's end."""


@dataclasses.dataclass(frozen=True)
class Signalled:
    failure: Failure


@dataclasses.dataclass(frozen=True)
class Handles:
    """From a group's first rank, which is often the only one to set a handler, and to save."""

    signums: frozenset[int]


@dataclasses.dataclass(frozen=True)
class _Watched:
    trial: Lockstep
    began: float
    earlier_seconds: Callable[[], float]


class Watchdog:
    def __init__(
        self,
        job: Transport,
        group: Transport,
        trial_comm: TrialComm,
        messenger: Messenger,
        limits: Limits,
        catch: Catch,
        owner: Owner,
    ) -> None:
        self.signal: Failure | None = None
        """Ctrl-C or SIGTERM, to this rank or another."""
        self.signals = Signals(self._on_stop_signal, self._interrupt)
        self._job = job
        self._group = group
        self._messenger = messenger
        self._limits = limits
        self._catch = catch
        self._owner = owner
        self._ranks = range(group.first_rank, group.first_rank + group.size)
        self._roll_call = RollCall(
            messenger, job.rank, self._ranks, trial_comm, self.signals, lambda: self.trial
        )
        self._state: Escalation = Healthy()
        self._watched: _Watched | None = None
        self._heard: dict[int, Alarm] = {}
        self._handled = self._handled_by_first_rank = frozenset[int]()
        self._has_spread_signal = False
        self._search_interrupt_due: bool | None = None
        """None before the one interrupt of a sampler or a callback is due, and False after it."""
        self._signalled_at = 0.0
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="optuna_mn-watchdog", daemon=True)
        messenger.subscribe(Handles, self._on_handles)
        messenger.subscribe(Alarm, self._on_alarm)
        messenger.subscribe(Signalled, lambda message: self.on_signal(message.failure))

    @property
    def trial(self) -> Lockstep | None:
        watched = self._watched
        return watched.trial if watched else None

    @property
    def known_outcome(self) -> Outcome | None:
        """The current trial's outcome, once all its ranks have left the objective."""
        trial = self.trial
        phase = trial.phase if trial else None
        return phase.outcome if isinstance(phase, Rebuilding | Finished) else None

    def start(self) -> None:
        self._say_what_is_off()
        self.signals.install()
        self._thread.start()

    def close(self) -> None:
        self._closing = True
        self.signals.wake()
        self._thread.join()
        self.signals.close()

    def begin_trial(self, trial: Lockstep, earlier_seconds: Callable[[], float]) -> None:
        for number in self._heard.copy().keys() - {trial.number}:
            del self._heard[number]
        self._watched = _Watched(trial, time.monotonic(), earlier_seconds)
        if self.signal:
            trial.orders.order_out(self.signal)

    def end_trial(self) -> None:
        self._watched = None

    def time_out(self, trial: Lockstep, limit: str) -> None:
        """From any thread: order `trial` out, because `limit` has passed."""
        if trial.orders.timeout is None:
            trial.orders.timeout = (limit, _stack.describe(self._roll_call.main_stack()))
            trial.orders.order_out()

    def is_blocked(self, now: float) -> bool:
        """Whether the main thread has stayed in one native call since this was asked before."""
        self._signal_main_thread(now)
        return self.signals.is_blocked_in_c

    def on_signal(self, failure: Failure) -> None:
        self.signal = self.signal or failure
        # A handler may have removed itself as it ran, so the last look counts too.
        handled = self._handled | handled_by_the_user() | self._handled_by_first_rank
        if (trial := self.trial) and self.signal.signum in handled:
            trial.orders.let_save(self.signal)
        elif trial:
            trial.orders.order_out(self.signal)
        self.signals.wake()

    def give_up(self, error: BaseException) -> NoReturn:
        """End the job, because `error` has put this rank out of step for good."""
        # The error may be an effect of another rank ending the job, which has made the one report.
        self._messenger.catch_up(_TIME_FOR_MESSAGES)
        self._owner.tick(time.monotonic(), is_healthy=False)
        failure = Failure.of(error, self._job.rank, interrupted=isinstance(error, PeerLost))
        detail = failure.message if failure.interrupted else failure.traceback
        self._owner.end(Failed(failure), f"{failure.where} cannot go on: {detail}", stand_in=False)

    def _say_what_is_off(self) -> None:
        notices = []
        if not self.signals.available:
            notices.append(
                "`optimize` is running off the main thread, so Ctrl-C and SIGTERM are not handled, "
                "and a rank that stays busy after a failure or a timeout ends the job instead of "
                "being interrupted."
            )
        if self._job.mailbox is None and self._job.size > 1:
            notices.append(
                "This MPI lacks MPI_THREAD_MULTIPLE, so ranks hear of a failure only at their next "
                "trial call or collective. One that takes longer than `failure_timeout` ends the "
                "job instead of being interrupted, and missing ranks are not located."
            )
        for notice in notices:
            if self._job.rank == 0 and notice not in _notices_given:
                _notices_given.add(notice)
                logger.warning(notice)

    def _on_stop_signal(self, signum: int) -> bool:
        """Return whether the objective is left to save."""
        if (failure := self.signal) is None:
            stack = _stack.describe(self._roll_call.main_stack())
            failure = Failure.of_signal(signum, self._job.rank, stack)
        # The other thread may have heard it first, and have yet to tell the trial.
        self.on_signal(failure)
        trial = self.trial
        return bool(trial and isinstance(trial.phase, Running) and trial.orders.may_save)

    def _on_handles(self, message: Handles) -> None:
        self._handled_by_first_rank = message.signums

    def _look_at_handlers(self) -> None:
        before, self._handled = self._handled, handled_by_the_user()
        if self._group.rank == 0 and self._handled != before and not self.signal:
            for rank in self._ranks[1:]:
                self._messenger.send(rank, Handles(self._handled))

    def _on_alarm(self, alarm: Alarm) -> None:
        if alarm.supersedes(self._heard.get(alarm.trial)):
            self._heard[alarm.trial] = alarm
        self.signals.wake()

    def _interrupt(self) -> None:
        trial = self.trial
        if trial and isinstance(trial.phase, Running):
            trial.interrupt()
        elif self._search_interrupt_due and self.signal:
            self._search_interrupt_due = False
            raise self.signal.rebuild()

    def _run(self) -> None:
        try:
            while not self._closing:
                self.signals.listen(TICK)
                self._tick(time.monotonic())
        except Exception as error:
            self.give_up(error)

    def _tick(self, now: float) -> None:
        self._owner.tick(now, isinstance(self._state, Healthy))
        if self._messenger.error:
            raise PeerLost(
                f"its messages no longer reach the other ranks ({self._messenger.error})"
            )
        self._spread_signal()
        self._look_at_handlers()
        watched = self._watched
        trial = watched.trial if watched else None
        phase, events = self._observe(watched, now)
        self._state, actions = escalation.escalate(
            self._state, phase, events, now, self._limits.failure_timeout
        )
        if trial and isinstance(self._state, Healthy):
            self._roll_call.watch(trial, now)
        for action in actions:
            self._do(action, trial)
        is_due = trial and isinstance(phase, Running) and trial.orders.interrupt_due
        if (is_due or self._search_interrupt_due) and self._roll_call.is_in_users_code():
            self._signal_main_thread(now)

    def _signal_main_thread(self, now: float) -> None:
        # The signal also wakes this thread, which would otherwise send the next one at once.
        if now - self._signalled_at >= TICK:
            self._signalled_at = now
            self.signals.interrupt_main_thread()

    def _spread_signal(self) -> None:
        if self.signal and not self._has_spread_signal:
            self._has_spread_signal = True
            # It goes through rank 0, since the launcher may have signalled every rank at once.
            for rank in range(1, self._job.size) if self._job.rank == 0 else [0]:
                self._messenger.send(rank, Signalled(self.signal))

    def _observe(self, watched: _Watched | None, now: float) -> tuple[Phase, Events]:
        events = Events(signal=self.signal, deference=self._deference())
        if watched is None:
            return Idle(), events
        trial, earlier = watched.trial, watched.earlier_seconds()
        if limit := self._limits.passed_limit(
            watched.began, trial.quiet_since, now, earlier=earlier
        ):
            self.time_out(trial, limit)
        # The trial gets the alarm before its phase is read. `Lockstep` does the reverse.
        heard = trial.orders.heard = self._heard.get(trial.number)
        return trial.phase, dataclasses.replace(
            events,
            may_save=trial.orders.may_save,
            timed_out=trial.orders.timeout is not None,
            own=trial.alarm,
            heard=heard,
            waiting=trial.waiting_at is not None,
        )

    def _deference(self) -> float:
        """One report is enough, so the lowest rank that is able ends the job."""
        if not isinstance(self._state, escalation.Diagnosing):
            return 0.0
        seconds = 0.0 if self._roll_call.missing() else _TIME_FOR_OTHER_GROUP
        if self._group.rank != 0:
            seconds += _TIME_FOR_FIRST_RANK
            seconds += _TIME_FOR_LOWER_RANK * (self._roll_call.first_to_answer < self._job.rank)
        return seconds

    def _do(self, action: Action, trial: Lockstep | None) -> None:
        match action:
            case escalation.SendAlarm(alarm):
                for rank in self._ranks:
                    self._messenger.send(rank, alarm)
            case escalation.FreePeers() if trial:
                trial.free_peers()
            case escalation.Record(outcome) if self._group.rank == 0:
                self._owner.record(outcome)
            case escalation.InterruptSearch() if self._search_interrupt_due is None:
                self._search_interrupt_due = True
            case escalation.InterruptMainThread():
                if trial:
                    trial.orders.order_out()
                self.signals.interrupt_main_thread()
            case escalation.CallRoll():
                self._roll_call.call()
            case escalation.EndJob(cause):
                self._end(cause or self._timeout_of(trial), trial)

    def _timeout_of(self, trial: Lockstep | None) -> Outcome:
        assert trial is not None and trial.orders.timeout is not None
        stacks = ((rank, at.stack) for rank, at in self._roll_call.answers.items())
        error = timeout_error(trial.number, trial.orders.timeout[0], stacks)
        return Failed(Failure.of(error, self._job.rank, catch=self._catch))

    def _end(self, cause: Outcome, trial: Lockstep | None) -> NoReturn:
        report = f"trial {trial.number} " if trial else "it "
        match cause:
            case Completed():
                report += "is complete."
            case Pruned():
                report += "was pruned."
            case Failed(failure):
                report += f"failed on {failure.where}.\n{failure.traceback.rstrip()}"
        report += (
            f"\nSome ranks did not stop within failure_timeout={self._limits.failure_timeout:g} s, "
            f"and could not be interrupted.\n{self._roll_call.missing()}"
        )
        # If this is not the first rank, that one should have ended the job by now, so it is
        # unreachable or holds the GIL.
        self._owner.end(cause, report.rstrip(), stand_in=self._group.rank != 0)
