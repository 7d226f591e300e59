"""Keeping the ranks of one trial together, and ending the trial on all when one cannot go on."""

from __future__ import annotations

import dataclasses
import math
import pickle
import threading
import time
import traceback
import zlib
from array import array
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import optuna
from optuna.exceptions import UpdateFinishedTrialError

from optuna_mn import _stack
from optuna_mn._comm import PeerLost, Transport, TrialComm
from optuna_mn._comm.check_in import ABSENT, CheckIn, fingerprint_of
from optuna_mn._failure import Catch, Failure, origin_of
from optuna_mn._lockstep.first_cause import Alarm, RankReport, first_cause
from optuna_mn._lockstep.phases import Finished, Leaving, Phase, Rebuilding, Returning, Running
from optuna_mn._lockstep.signals import Signals
from optuna_mn._outcome import Completed, Failed, Outcome, Pruned
from optuna_mn.exceptions import LockstepError

T = TypeVar("T")

_RETURNED = "returned"
_PRUNED = "raised TrialPruned"
_OUT_OF_STEP = "left out of step"
_ALL_HAVE_LEFT = "left the objective"


class Unwind(BaseException):
    """Carries a rank out of an objective that has ended elsewhere, past ``except Exception``."""


@dataclasses.dataclass(frozen=True)
class TrialResult:
    outcome: Outcome
    error: BaseException | None
    """This rank's own exception, kept only if `optimize` may have to raise it again."""
    stop_requested: bool
    differing_call: str | None
    """A call at which the ranks gave different values."""
    has_made_a_collective: bool
    """Whether the objective has checked in for anything but a trial call."""


@dataclasses.dataclass
class Orders:
    """What the watchdog has told a trial. Each field is set on its own, so no lock is needed."""

    leave: bool = False
    """The objective must end at its next call, or at an interrupt."""
    interrupt_due: bool = False
    may_save: bool = False
    """It handles the signal that has come, and is left alone until its next trial call."""
    cause: Failure | None = None
    """A signal, or this rank's misuse of threads."""
    timeout: tuple[str, str] | None = None
    """The limit that has passed, and the main thread's stack at that moment."""
    heard: Alarm | None = None
    found_deadlock: bool = False

    def order_out(self, cause: Failure | None = None) -> None:
        # Two threads may pass one signal on, and a second interrupt would break the clean-up.
        if cause is None or self.cause is None or cause.interrupted > self.cause.interrupted:
            self.cause = cause or self.cause
            self.leave = self.interrupt_due = True
            self.may_save = False

    def let_save(self, signal: Failure) -> None:
        if self.leave:
            self.order_out(signal)
        elif self.cause is None:
            self.may_save, self.cause = True, signal


class Lockstep(CheckIn):
    """The check-in of one trial, through which the main thread runs the objective.

    The watchdog reads the public attributes, writes to `orders`, and calls `free_peers`.
    """

    in_optimize = True

    def __init__(
        self,
        transport: Transport,
        trial_comm: TrialComm,
        signals: Signals,
        number: int,
        catch: Catch,
    ) -> None:
        super().__init__(transport)
        self.number = number
        self.phase: Phase = Running(number)
        self.orders = Orders()
        self.waiting_at: int | None = None
        """Which of the trial's check-ins this rank is waiting at, counting from 1."""
        self.quiet_since: float | None = time.monotonic()
        """When the last trial call was answered. It is None while one is being answered."""
        self.may_prune = False
        """`should_prune` said yes, so the ranks may leave any time apart."""
        self.stop_requested = False
        self._trial_comm = trial_comm
        self._signals = signals
        self._catch = catch
        self._check_ins = 0
        self._collectives = 0
        self._differing_call: str | None = None
        self._alarm: Alarm | None = None
        self._agreed: _Agreement | None = None
        self._breaker = _Breaker(trial_comm)

    @property
    def alarm(self) -> Alarm | None:
        """What this rank knows of the trial's end, while the others may not."""
        deferred = self._signals.deferred
        if self._alarm is None and deferred is not None and self.waiting_at is not None:
            cause = self.orders.cause
            self._alarm = Alarm(self.number, Failed(cause) if cause else self._outcome_of(deferred))
        return self._alarm

    @property
    def has_agreed(self) -> bool:
        """Whether all ranks have met, and know that the trial is over."""
        return self._agreed is not None

    def free_peers(self) -> None:
        self._breaker.free_peers()

    def interrupt(self) -> None:
        """For a signal handler in the user's code: leave the objective, if that was ordered."""
        if self.orders.interrupt_due:
            raise self._way_out()

    def play(self, objective: Callable[[], Any], definition: str) -> TrialResult:
        """Run the objective on this rank, and return once it has ended on all."""
        try:
            try:
                self._leave_if_over()
                value = _stack.call_out(objective)
            finally:
                self._signals.wrap_new_handlers()
                # What the objective has returned because of a signal is no result.
                self._signals.catch_up()
        except PeerLost:
            raise
        except BaseException as error:
            errors = [error]
        else:
            return self._leave(value, self._signals.take_deferred(), definition)
        # The error is popped, so that no frame of its own traceback refers to it.
        return self._leave(None, errors.pop(), definition)

    def run(
        self,
        call: str,
        action: Callable[[], T],
        value: object = None,
        detail: str = "",
        *,
        may_nest: bool = True,
    ) -> T:
        self._collectives += 1
        return self._run(call, action, value, detail, may_nest=may_nest)

    def _run(
        self, call: str, action: Callable[[], T], value: object, detail: str, *, may_nest: bool
    ) -> T:
        self._signals.wrap_new_handlers()
        self._refuse_if_ended(call)
        result = super().run(call, action, value, detail, may_nest=may_nest)
        self._raise_deferred()
        return result

    def trial_call(self, call: str, compute: Callable[[], T], value: object, detail: str) -> T:
        """`from_first`, for a call that restarts the clock of `stall_timeout`."""

        def answer() -> T:
            self.quiet_since = None
            try:
                return self._share(call, compute)
            except BaseException as error:
                # The first rank was interrupted in the sampler, and this rank is now leaving too.
                if (origin := origin_of(error)) and origin.interrupted:
                    self.orders.order_out(origin)
                    self.orders.interrupt_due = False
                raise
            finally:
                self.quiet_since = time.monotonic()

        if self.orders.may_save:
            self.orders.leave = True
        return self._run(call, answer, value, detail, may_nest=False)

    def _check_in(self, call: str, value: object, detail: str) -> None:
        self._refuse_if_ended(call)
        self._leave_if_over()
        try:
            if self._meet(call, value) is None:
                error, stack = self._signals.take_deferred(), _stack.positions()
                report = self._report(call + detail, stack)
                self._agree(report if error is None else self._report_of(error))
                raise self._way_out()
        finally:
            self.waiting_at = None

    def _on_overlap(self, call: str, error: LockstepError) -> None:
        self._refuse_if_ended(call)
        failure = Failure.of(error, self.transport.job_rank, catch=self._catch)
        self._alarm = self._alarm or Alarm(self.number, Failed(failure))
        self.orders.order_out(failure)

    def _refuse_if_ended(self, call: str) -> None:
        if not isinstance(self.phase, Running):
            raise UpdateFinishedTrialError(
                f"`{call}` was called after the objective of trial {self.number} had ended. Make "
                "the call before the objective returns, and join any thread that it starts."
            )

    def _leave_if_over(self) -> None:
        if self.orders.leave or self._agreed:
            raise self._way_out()
        self._raise_deferred()

    def _raise_deferred(self) -> None:
        is_main = self._signals.deferred is None or _is_main_thread()
        if is_main and (error := self._signals.take_deferred()) is not None:
            raise error

    def _way_out(self) -> BaseException:
        if _is_main_thread():
            self.orders.interrupt_due = False
        cause = self.orders.cause
        return cause.rebuild() if cause and cause.interrupted else Unwind()

    def _meet(
        self, call: str, value: object = None, flags: Sequence[int] = (0, 0)
    ) -> Sequence[int] | None:
        """Check in. Return the `flags` that any rank raised, or None if the calls differed."""
        mark = ABSENT if value is None else _fingerprint(value)
        marks = (mark, mark if mark == ABSENT else -mark)
        self._check_ins += 1
        self.waiting_at = self._check_ins
        met = self.transport.reduce_max((*fingerprint_of(call), *marks, *flags))
        if met[0] != -met[1]:
            return None
        if met[2] != ABSENT and met[2] != -met[3]:
            self._differing_call = call
        return met[4:]

    def _check_out(
        self, call: str, value: object = None, *, is_broken: bool = False
    ) -> Sequence[int] | None:
        """The last check-in, whose flags ask to stop the search and to rebuild the communicator."""
        is_broken = is_broken or self._breaker.was_used or self._trial_comm.needs_rebuild
        return self._meet(call, value, (self.stop_requested, is_broken))

    def _leave(self, value: Any, error: BaseException | None, definition: str) -> TrialResult:
        orders = self.orders
        cut_short = orders.leave or orders.cause is not None or self._agreed is not None
        outcome = Completed(value) if error is None else self._outcome_of(error)
        is_usual = error is None or (isinstance(outcome, Pruned) and self.may_prune)
        # The phase is set before the alarm is read. The watchdog does the reverse, so it never
        # breaks the communicator of a trial that goes on to end in step.
        self.phase = Returning(self.number)
        if cut_short or not is_usual or orders.heard:
            self.phase = Leaving(self.number)
            report = self._last_report(error, definition, cut_short)
            if report.outcome and not self._alarm:
                self._alarm = Alarm(self.number, report.outcome, report.secondary)
            elif orders.may_save and orders.cause and not self._alarm:
                # The others may go on saving, but must not wait for this rank in a collective.
                self._alarm = Alarm(self.number, Failed(orders.cause))

        # Another thread of the objective may still be in a call.
        with self._one_call:
            flags = None
            if not self._agreed and isinstance(self.phase, Leaving):
                self._check_out(_OUT_OF_STEP)
                self._agree(report)
            elif not self._agreed:
                flags = self._check_out(_RETURNED if error is None else _PRUNED, value)
                if flags is None:
                    self.phase = Leaving(self.number)
                    error = self._signals.take_deferred() or error
                    self._agree(self._last_report(error, definition, cut_short=False))
            if self._agreed:
                outcome, flags = self._agreed.outcome, self._wait_for_all_to_leave(self._agreed)
        assert flags is not None

        is_uncaught = isinstance(outcome, Failed) and not outcome.failure.caught
        if error is not None and (cut_short or not is_uncaught):
            # The frames hold the trial's model, and a rebuild on NCCL needs its memory.
            traceback.clear_frames(error.__traceback__)
            error = None
        self._finish(outcome, rebuild=bool(flags[1]))
        return TrialResult(
            outcome, error, bool(flags[0]), self._differing_call, self._collectives > 0
        )

    def _wait_for_all_to_leave(self, agreed: _Agreement) -> Sequence[int] | None:
        """Ranks that unwind still run their `finally` blocks, with the watchdog's clock going."""
        self.phase = Leaving(self.number)
        if agreed.all_pruned:
            self._breaker.disable()
        return self._check_out(_ALL_HAVE_LEFT, is_broken=not agreed.all_pruned)

    def _finish(self, outcome: Outcome, *, rebuild: bool) -> None:
        self._breaker.disable()
        self.waiting_at = None
        if rebuild:
            self.phase = Rebuilding(self.number, outcome)
            self._trial_comm.rebuild()
        if isinstance(outcome, Failed):
            # When every rank sets the same timer, it must not cost the next trial as well.
            self._signals.take_deferred()
        self.phase = Finished(self.number, outcome)

    def _outcome_of(self, error: BaseException) -> Outcome:
        if isinstance(error, optuna.TrialPruned):
            return Pruned(str(error))
        if isinstance(error, SystemExit) and not error.code:
            error.code, error.args = 1, (1,)
        return Failed(Failure.of(error, self.transport.job_rank, catch=self._catch))

    def _report(self, call: str, stack: list[_stack.Position]) -> RankReport:
        place = _stack.place(stack)
        if not _is_main_thread() and self._signals.available:
            place += f", in the thread {threading.current_thread().name!r}"
        return RankReport(self.transport.job_rank, call, place, _stack.describe(stack))

    def _report_of(self, error: BaseException) -> RankReport:
        stack = list(traceback.walk_tb(error.__traceback__))
        report = self._report(f"raised {type(error).__name__}", stack)
        secondary = origin_of(error) is not None
        if self._trial_comm.is_secondary(error):
            secondary, report = True, dataclasses.replace(report, call="a collective on `comm`")
        return dataclasses.replace(report, outcome=self._outcome_of(error), secondary=secondary)

    def _last_report(
        self, error: BaseException | None, definition: str, cut_short: bool
    ) -> RankReport:
        if error is None:
            return RankReport(self.transport.job_rank, _RETURNED, definition, "  returned")
        report = self._report_of(error)
        # Whatever a rank raises after it was ordered out is an effect of the order.
        return dataclasses.replace(report, outcome=None) if cut_short else report

    def _agree(self, mine: RankReport) -> None:
        """Exchange reports, from which every rank chooses the same outcome."""
        orders = self.orders
        heard = orders.heard.outcome if orders.heard else None
        mine = dataclasses.replace(mine, heard=heard, found_deadlock=orders.found_deadlock)
        if orders.timeout:
            mine = dataclasses.replace(mine, timeout=orders.timeout[0], stack=orders.timeout[1])
        if orders.cause:
            mine = dataclasses.replace(mine, outcome=Failed(orders.cause), secondary=False)
        reports = list(map(pickle.loads, self.transport.allgather(pickle.dumps(mine))))
        outcome = first_cause(reports, self.number, self._catch)
        self._agreed = _Agreement(outcome, all(isinstance(r.outcome, Pruned) for r in reports))
        self._alarm = Alarm(self.number, outcome)


@dataclasses.dataclass(frozen=True)
class _Agreement:
    outcome: Outcome
    all_pruned: bool
    """Every rank raised `TrialPruned`, so none is left in a collective."""


class _Breaker:
    """Lets the watchdog break the objective's communicator once, until the main thread says no."""

    def __init__(self, trial_comm: TrialComm) -> None:
        self.was_used = False
        self._trial_comm = trial_comm
        self._enabled = True
        self._lock = threading.Lock()

    def free_peers(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                if self._enabled and not self.was_used:
                    self.was_used = True
                    self._trial_comm.free_peers()
            finally:
                self._lock.release()

    def disable(self) -> None:
        with self._lock:
            self._enabled = False


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _fingerprint(value: Any) -> int:
    """A number that stands for one number or several, whatever their Python type."""
    try:
        is_many = not isinstance(value, float) and isinstance(value, Sequence)
        numbers = [float(number) + 0.0 for number in (value if is_many else [value])]
    except Exception:
        return ABSENT
    # NaN has many bit patterns. Zero has two, which the addition has made one.
    return zlib.crc32(array("d", [number if number == number else math.nan for number in numbers]))
