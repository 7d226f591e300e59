"""The watchdog: a thread on each rank that acts on whatever the step cannot reach.

From the first sign of trouble, ranks have ``failure_timeout`` to reach a step. Then they are
interrupted. A few seconds later, the trial's first rank ends the job, or failing that any rank.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import signal
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

from optuna_mn import _stack
from optuna_mn._failure import Failure
from optuna_mn._lockstep import Lockstep
from optuna_mn._log import logger
from optuna_mn._transport import PeerLost, Transport
from optuna_mn._verdict import Verdict, timeout_error
from optuna_mn._watchdog.ending import RECORD_TIME, Ending, Recorder
from optuna_mn._watchdog.post import Post
from optuna_mn._watchdog.roll_call import RollCall
from optuna_mn._watchdog.signals import Signals

__all__ = ["RECORD_TIME", "Post", "Watchdog"]

_TICK = 0.05
# Groups wait on the post for every trial they start.
_TICK_WITH_GROUPS = 0.005
_TIME_TO_UNWIND = 3.0
_TIME_FOR_FIRST_RANK = 1.5
_HEAD_START = 0.5

_said: set[str] = set()


@dataclasses.dataclass(frozen=True)
class _Alarm:
    """One rank's word that the group's trial is over."""

    turn: int
    verdict: Verdict
    is_echo: bool

    def supersedes(self, other: _Alarm | None) -> bool:
        return other is None or (self.turn, not self.is_echo) > (other.turn, not other.is_echo)


@dataclasses.dataclass
class _Watch:
    """What has been done about one trial."""

    trial: Lockstep
    turn: int
    deadline: float
    trouble_since: float | None = None
    signalled: bool = False
    interrupted: bool = False
    roll_called: bool = False
    is_recovering: bool = False


class Watchdog:
    def __init__(
        self, job: Transport, group: Transport, failure_timeout: float, record: Recorder
    ) -> None:
        self.signal: Failure | None = None
        """Ctrl-C or SIGTERM, to this rank or another."""
        leads_a_group = group is not job and group.rank == 0
        self.post = Post(job, _TICK_WITH_GROUPS if leads_a_group else _TICK, self._lose_post)
        self._job = job
        self._group = group
        self._ranks = range(group.first_rank, group.first_rank + group.size)
        self._failure_timeout = failure_timeout
        self._record = record
        self._signals = Signals(self._hear_signal, self._interrupt)
        self._ending = Ending(job, group, self.post, record)
        self._roll_call = RollCall(self.post, job.rank, self._ranks, lambda: self.trial)
        self._turns = itertools.count()
        self._watch: _Watch | None = None
        self._alarm: _Alarm | None = None
        self._signal_since: float | None = None
        self._broken: Exception | None = None
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="optuna_mn-watchdog", daemon=True)
        self.post.handlers.update(alarm=self._hear_alarm, signal=self._hear_of_signal)

    @property
    def trial(self) -> Lockstep | None:
        watch = self._watch
        return watch.trial if watch else None

    def start(self) -> None:
        self._say_what_is_off()
        self._signals.install()
        self._thread.start()
        self.post.start()

    def close(self) -> None:
        """Collective."""
        try:
            self.post.close()
        finally:
            self._closing = True
            self._signals.wake()
            self._thread.join()
            self._signals.close()

    @contextlib.contextmanager
    def watching(self, trial: Lockstep) -> Iterator[None]:
        deadline = time.monotonic() + (trial.timeout or math.inf)
        self._watch = _Watch(trial, next(self._turns), deadline)
        self._pass_signal_on()
        try:
            yield
        finally:
            self._watch = None

    def give_up(self, error: BaseException) -> NoReturn:
        """End the job, because `error` has put this rank out of step for good."""
        # It may be a mere effect of another rank ending the job, which has made the one report.
        self.post.catch_up(_HEAD_START)
        if self._ending.requested:
            self._ending.follow()
        failure = Failure.of(error, self._job.rank, interrupted=isinstance(error, PeerLost))
        detail = failure.message if failure.interrupted else failure.traceback
        self._ending.lead(Verdict(failure), f"Ending the job from {failure.where}: {detail}")

    def _say_what_is_off(self) -> None:
        notices = []
        if not self._signals.available:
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
            if self._job.rank == 0 and notice not in _said:
                _said.add(notice)
                logger.warning(notice)

    def _hear_signal(self, signum: int) -> None:
        if self.signal is None:
            error = KeyboardInterrupt() if signum == signal.SIGINT else SystemExit(128 + signum)
            message = f"Stopped by {signal.Signals(signum).name}."
            self._hear_of_signal(
                dataclasses.replace(
                    Failure.of(error, self._job.rank, interrupted=True),
                    message=message,
                    traceback=f"{_stack.describe(self._roll_call.main_stack())}\n{message}",
                )
            )

    def _hear_of_signal(self, failure: Failure) -> None:
        self.signal = self.signal or failure
        self._pass_signal_on()
        self._signals.wake()

    def _pass_signal_on(self) -> None:
        watch = self._watch
        if watch and self.signal and not watch.signalled:
            watch.trial.order_out(self.signal)
            watch.signalled = True

    def _hear_alarm(self, alarm: _Alarm) -> None:
        if alarm.supersedes(self._alarm):
            self._alarm = alarm
        self._signals.wake()

    def _lose_post(self, error: Exception) -> None:
        self._broken = PeerLost(f"its messages no longer reach the other ranks ({error})")

    def _interrupt(self) -> None:
        if trial := self.trial:
            trial.interrupt()

    def _run(self) -> None:
        try:
            while not self._closing:
                self._signals.listen(_TICK)
                self._tick(time.monotonic())
        except Exception as error:
            self.give_up(error)

    def _tick(self, now: float) -> None:
        if self._ending.requested:
            self._ending.follow()
        if self._broken:
            raise self._broken
        watch = self._watch
        if watch:
            self._look_after(watch, now)
        if self.signal:
            self._act_on_signal(self.signal, now)

    def _act_on_signal(self, failure: Failure, now: float) -> None:
        if self._signal_since is None:
            self._signal_since = now
            # Through rank 0: when the launcher signals every rank, all to all would be a flood.
            for rank in range(1, self._job.size) if self._job.rank == 0 else [0]:
                self.post.send(rank, "signal", failure)
            # At once, since the launcher may kill the ranks before they have unwound.
            if self._group.rank == 0:
                self._record(Verdict(failure))
        elif self._overdue(self._signal_since, now) >= 0:
            self._end(Verdict(failure), "")

    def _look_after(self, watch: _Watch, now: float) -> None:
        trial = watch.trial
        if now >= watch.deadline and trial.stack_at_timeout is None:
            trial.time_out(_stack.describe(self._roll_call.main_stack()))
        ordered_out = watch.signalled or trial.stack_at_timeout is not None
        alarm = self._alarm if self._alarm and self._alarm.turn == watch.turn else None
        trial.heard_alarm = alarm is not None

        if not (ordered_out or alarm or trial.trouble):
            self._roll_call.watch(trial, now)
        elif trial.has_unwound and not watch.is_recovering:
            # Rebuilding the communicator can hang too, but it gets an allowance of its own.
            watch.is_recovering, watch.trouble_since, watch.roll_called = True, now, False
        elif watch.trouble_since is None:
            # Most trouble is over by the next tick, with no need for messages.
            watch.trouble_since = now
        else:
            self._escalate(watch, alarm, watch.trouble_since, now)
        # A rank that waits at a step may yet see the trial end well, so it breaks nothing.
        if alarm or (ordered_out and not trial.waiting):
            trial.free_peers()
        if trial.interruptible:
            self._signals.interrupt_main_thread()

    def _escalate(self, watch: _Watch, heard: _Alarm | None, since: float, now: float) -> None:
        trial = watch.trial
        own = trial.trouble
        if own and (alarm := _Alarm(watch.turn, own, trial.trouble_is_echo)).supersedes(heard):
            for rank in self._ranks:
                self.post.send(rank, "alarm", alarm)
        if now - since >= self._failure_timeout and not watch.interrupted:
            watch.interrupted = True
            trial.order_out()
        overdue = self._overdue(since, now)
        if overdue >= -self._roll_call.answer_time and not watch.roll_called:
            watch.roll_called = True
            self._roll_call.call()
        elif overdue >= 0:
            cause = Verdict(self.signal) if self.signal else heard.verdict if heard else own
            if cause is None:
                stacks = ((rank, at.stack) for rank, at in self._roll_call.answers.items())
                error = timeout_error(trial.number, trial.timeout, stacks)
                cause = Verdict(Failure.of(error, self._job.rank))
            self._end(cause, self._roll_call.missing())

    def _overdue(self, since: float, now: float) -> float:
        """For how long this rank should have ended the job, if trouble began at `since`."""
        allowed = self._failure_timeout + _TIME_TO_UNWIND
        if self._group.rank != 0:
            allowed += _TIME_FOR_FIRST_RANK
            # One report is enough, so the lowest rank that is able goes first.
            allowed += _HEAD_START if self._roll_call.first_to_answer < self._job.rank else 0
        return now - since - allowed

    def _end(self, verdict: Verdict, missing: str) -> NoReturn:
        failure = verdict.failure
        trial = self.trial
        report = "Ending the job: "
        report += f"trial {trial.number} " if trial else "it "
        if failure is None:
            report += "was pruned."
        else:
            report += f"failed on {failure.where}.\n{failure.traceback.rstrip()}"
        report += (
            f"\nSome ranks did not stop within failure_timeout={self._failure_timeout:g} s, and "
            "could not be interrupted. They are blocked in C code, or in communication that is not "
            f"a collective on the objective's `comm`.\n{missing}"
        )
        # A first rank that has let its turn pass is cut off, or is stuck while holding the GIL.
        self._ending.lead(verdict, report.rstrip(), stand_in=True)
