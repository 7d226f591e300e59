"""The step: how the ranks of one trial stay together, and part together when one cannot go on."""

from __future__ import annotations

import contextlib
import dataclasses
import pickle
import threading
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import optuna

from optuna_mn import _stack
from optuna_mn._failure import Catch, Failure, origin_of
from optuna_mn._transport import Loan, PeerLost, Transport
from optuna_mn._transport.gate import ABSENT, Gate, digest, lanes_for
from optuna_mn._verdict import Note, Verdict, judge

T = TypeVar("T")

_RETURNED = "returned"
_PRUNED = "raised TrialPruned"
_OUT_OF_STEP = "left out of step"


class Unwind(BaseException):
    """Carries a rank out of an objective that has ended elsewhere, past ``except Exception``."""


@dataclasses.dataclass
class Outcome:
    value: Any = None
    verdict: Verdict | None = None
    """None if every rank returned."""
    error: BaseException | None = None
    """This rank's own exception, kept only if it may have to be raised again."""


class Lockstep(Gate):
    """The gate of one trial.

    The main thread plays the objective through it. The watchdog's thread reads its public
    attributes, and calls `order_out`, `time_out` and `free_peers`.
    """

    in_trial = True

    def __init__(
        self, transport: Transport, loan: Loan, number: int, catch: Catch, timeout: float | None
    ) -> None:
        super().__init__(transport)
        self.number = number
        self.timeout = timeout
        self.steps = 0
        self.waiting = False
        self.may_prune = False
        """`should_prune` said yes, so ranks may leave any time apart."""
        self.stop_requested = False
        self.differing_call: str | None = None
        """A call at which the ranks gave different values."""
        self.heard_alarm = False
        self.trouble: Verdict | None = None
        """Set once this rank knows that the trial is over, while others may not."""
        self.trouble_is_echo = False
        self.has_unwound = False
        """All ranks have left the objective."""
        self.interrupt_due = False
        self.stack_at_timeout: str | None = None
        self.found_deadlock = False
        self.loan = loan
        self._catch = catch
        self._verdict: Verdict | None = None
        self._only_pruned = False
        self._flags: Sequence[int] = ()
        self._ordered_out = False
        self._signal: Failure | None = None
        self.in_objective = False
        self._depth = 0
        self._freeing = threading.Lock()
        self._may_free = True
        self._freed = False

    def play(self, objective: Callable[[], Any], definition: str) -> Outcome:
        """Run the objective on this rank, and return once it has ended on all."""
        between_trials, self.transport.gate = self.transport.gate, self
        try:
            outcome = Outcome()
            try:
                try:
                    self.in_objective = True
                    self._leave_if_over()
                    outcome.value = objective()
                finally:
                    self.in_objective = False
            except PeerLost:
                raise
            except BaseException as error:
                self.in_objective = False
                outcome.error = error
            self._leave(outcome, definition)
            return outcome
        finally:
            self.transport.gate = between_trials

    def run(self, call: str, action: Callable[[], T], value: object = None, detail: str = "") -> T:
        # An interrupt between the check-in and the action would strand the other ranks in it.
        self._depth += 1
        try:
            self.waiting = True
            self._leave_if_over()
            if not self._meet(call, lanes_for(call), value):
                stack = _stack.positions()
                self._confer(self._note(call + detail, _stack.place(stack), stack))
                raise self._way_out()
            self.waiting = False
            return action()
        finally:
            self.waiting = False
            self._depth -= 1

    def order_out(self, signal: Failure | None = None) -> None:
        """Make this rank leave the objective at its next step, or at an interrupt."""
        # Two threads may pass one signal on, and a second interrupt would break the clean-up.
        if signal is None or self._signal is None:
            self._signal = self._signal or signal
            self._ordered_out = self.interrupt_due = True

    def time_out(self, stack: str) -> None:
        self.stack_at_timeout = stack
        self.order_out()

    @property
    def interruptible(self) -> bool:
        return self.interrupt_due and self.in_objective and not self._depth

    def interrupt(self) -> None:
        """For a signal handler: leave now, if that was ordered and the user's code is running."""
        if self.interruptible:
            raise self._way_out()

    def free_peers(self) -> None:
        with self._freeing:
            if self._may_free and not self._freed:
                self._freed = True
                self.loan.free_peers()

    def _way_out(self) -> BaseException:
        self.interrupt_due = False
        return self._signal.rebuild() if self._signal else Unwind()

    def _leave_if_over(self) -> None:
        if self._ordered_out or self._verdict is not None:
            raise self._way_out()

    def _meet(self, call: str, lanes: Sequence[int], value: object = None) -> bool:
        """Take one step; return whether all ranks came for `call`."""
        if value is not None and (fingerprint := _fingerprint(value)) != ABSENT:
            lanes = (*lanes[:2], fingerprint, -fingerprint, *lanes[4:])
        self.steps += 1
        met = self.transport.reduce_max(lanes)
        if met[0] != -met[1]:
            return False
        if met[2] != ABSENT and met[2] != -met[3]:
            self.differing_call = call
        self._flags = met[4:]
        return True

    def _check_out(self, call: str, value: object = None, spoiled: bool = False) -> bool:
        """A step that ends the trial; it also carries what the next trial needs to know."""
        lanes = (*lanes_for(call)[:4], self.stop_requested, spoiled or self.loan.spoiled)
        return self._meet(call, lanes, value)

    def _leave(self, outcome: Outcome, definition: str) -> None:
        error = outcome.error
        in_step = False
        self.waiting = True
        cut_short = self._ordered_out or self._verdict is not None
        if self._verdict is None:
            pruned = isinstance(error, optuna.TrialPruned)
            if not cut_short and error is None:
                in_step = self._check_out(_RETURNED, outcome.value)
            elif not cut_short and pruned and self.may_prune:
                in_step = self._check_out(_PRUNED)
                outcome.verdict = Verdict(reason_for_pruning=str(error))
            else:
                note = self._last_note(error, definition, cut_short)
                self.trouble_is_echo = note.echo
                self.trouble = note.verdict
                self._check_out(_OUT_OF_STEP)
                self._confer(note)
            if not in_step and self._verdict is None:
                self._confer(self._last_note(error, definition, cut_short))

        if not in_step:
            outcome.verdict = self._verdict
            if self._only_pruned:
                self._stop_freeing()
            # Ranks that unwind still run their `finally` blocks, with the watchdog's clock going.
            self._check_out("unwound", spoiled=self._freed or not self._only_pruned)
        self._stop_freeing()
        self.has_unwound = True
        self.stop_requested, spoiled = map(bool, self._flags)
        if spoiled:
            self.loan.recover()

        failure = outcome.verdict and outcome.verdict.failure
        if error is not None and (not failure or failure.caught or cut_short):
            # The frames hold the trial's model.
            traceback.clear_frames(error.__traceback__)
            outcome.error = None

    def _stop_freeing(self) -> None:
        with self._freeing:
            self._may_free = False

    def _note(self, call: str, place: str, stack: list[_stack.Position]) -> Note:
        return Note(self.transport.job_rank, call, place, _stack.describe(stack))

    def _last_note(self, error: BaseException | None, definition: str, cut_short: bool) -> Note:
        if error is None:
            return dataclasses.replace(self._note(_RETURNED, definition, []), stack="  returned")
        stack = list(traceback.walk_tb(error.__traceback__))
        note = self._note(f"raised {type(error).__name__}", _stack.place(stack), stack)
        if cut_short:
            # Whatever it raised on its way out is an effect of the order.
            return note
        if isinstance(error, optuna.TrialPruned):
            verdict = Verdict(reason_for_pruning=str(error))
        else:
            if isinstance(error, SystemExit) and not error.code:
                error.code, error.args = 1, (1,)
            verdict = Verdict(Failure.of(error, note.rank, catch=self._catch))
        echo = origin_of(error) is not None
        if self.loan.is_echo(error):
            echo, note = True, dataclasses.replace(note, call="a collective on `comm`")
        return dataclasses.replace(note, verdict=verdict, echo=echo, late=self.heard_alarm)

    def _confer(self, mine: Note) -> None:
        if self.stack_at_timeout is not None:
            mine = dataclasses.replace(mine, stack=self.stack_at_timeout, timed_out=True)
        if self.found_deadlock:
            mine = dataclasses.replace(mine, found_deadlock=True)
        if self._signal:
            mine = dataclasses.replace(mine, verdict=Verdict(self._signal), echo=False)
        notes = [pickle.loads(note) for note in self.transport.allgather(pickle.dumps(mine))]
        self._only_pruned = all(note.verdict and not note.verdict.failure for note in notes)
        self.trouble_is_echo = False
        self.trouble = self._verdict = judge(notes, self.number, self.timeout, self._catch)


def _fingerprint(value: Any) -> int:
    """Of a number or several, whatever their Python type."""
    with contextlib.suppress(Exception):
        values: Iterable[Any] = value if isinstance(value, Sequence) else [value]
        return digest(repr([float(number) + 0.0 for number in values]).encode())
    return ABSENT
