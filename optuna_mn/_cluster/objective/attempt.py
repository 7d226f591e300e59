"""The driver's side of one trial of an objective: answering its calls, and judging its end."""

from __future__ import annotations

import dataclasses
import math
import pickle
import re
import time

from optuna_mn._cluster.driver.attempt import Attempt, AttemptResult
from optuna_mn._cluster.driver.group import SETTLE_SECONDS, State, WorkerGroup
from optuna_mn._cluster.driver.slots import hosts_of
from optuna_mn._cluster.wire import protocol
from optuna_mn._failure import Failure
from optuna_mn._lockstep.watchdog import roll_call
from optuna_mn._log import logger
from optuna_mn._options import Limits
from optuna_mn._outcome import Failed, Outcome
from optuna_mn._search.search import RunningTrial
from optuna_mn._search.store import TrialStore
from optuna_mn._trial_spec import LeavesToGrow, TrialCall
from optuna_mn.exceptions import TrialTimeoutError

# Beyond `failure_timeout`, any rank that is not frozen has given up within this time.
TIME_TO_GIVE_UP = 6.0

# What a rank raises when another has died.
_CONNECTION_ERRORS = ("PeerLost", "DistBackendError", "DistNetworkError")

_GPU_ERROR = re.compile(r"AcceleratorError|CUDA(Runtime|Driver)Error|CUDA error|device-side assert")


class ObjectiveAttempt(Attempt):
    def __init__(
        self, running: RunningTrial, group: WorkerGroup, store: TrialStore, limits: Limits
    ) -> None:
        super().__init__(running, group, limits)
        self._store = store
        self._first_cause: Outcome | None = None
        self._gave_up: Outcome | None = None
        self._pulses: dict[int, float] = dict.fromkeys(range(len(group.ranks)), self.began)
        self._give_up_at = math.inf
        self._grows = False

    def on_message(self, rank: int, message: object, waited: float) -> None:
        match message:
            case protocol.Request(pickled):
                asked_at = time.monotonic() - waited
                self.group.tell(0, self._reply(pickled))
                self._quiet_since = time.monotonic()
                self.began += self._quiet_since - asked_at
            # Dumping their stacks can wake frozen ranks, after the trial has been given up.
            case protocol.TrialEnded() if self._timeout and self.group.state is State.KILLING:
                pass
            case protocol.TrialEnded(outcome, stop_requested, differing_call):
                self.stop_requested |= stop_requested
                if not (self.group.exits.signal and _is_interruption(outcome)):
                    keeps_workers = not (isinstance(outcome, Failed) and self._spoils(outcome))
                    self.ended = dataclasses.replace(
                        self._ended(outcome),
                        differing_call=differing_call,
                        keeps_workers=keeps_workers,
                    )
            case protocol.Trouble(number, outcome) if number == self.running.spec.number:
                self._note_cause(outcome)
            case protocol.GaveUp(cause, report):
                logger.debug(f"The workers are killed: {report}")
                self._note_cause(cause)
                self._gave_up = self._gave_up or cause
                # The rank whose death this one has noticed may take a moment to be reported.
                delay = SETTLE_SECONDS * _is_connection_error(cause)
                self.group.kill(after=delay, dump_stacks=self._timeout is not None)
            case protocol.StopSearch():
                self.stop_requested = True
            case protocol.Pulse() if rank in self._pulses:
                self._pulses[rank] = time.monotonic()

    def tick(self, now: float) -> None:
        super().tick(now)
        if now >= self._give_up_at:
            self.group.kill(dump_stacks=True)
        if self._pulses and now - min(self._pulses.values()) > roll_call.LONG_WAIT:
            rank, self._pulses = min(self._pulses, key=self._pulses.__getitem__), {}
            logger.warning(
                f"Trial {self.running.spec.number}: rank {rank} (host "
                f"{self.group.slots[rank].host}) has been silent for {roll_call.LONG_WAIT:g} s. "
                "It is stopped or holds the GIL. `trial_timeout` or `stall_timeout` bounds that."
            )

    def after_workers(self) -> AttemptResult:
        exits = self.group.exits
        if self._first_cause and not self._is_timeout(self._first_cause):
            return self._ended(self._first_cause)
        if lost := self._lost_host():
            return lost
        if self._timeout:
            return self._timed_out()
        if exits.signal:
            return self._death(exits.signal[0], -exits.signal[1])
        if exits.statuses or self._gave_up is None:
            # A launcher kills every supervisor after one rank's end, so a known status comes first.
            rank = min(exits.statuses, key=lambda rank: exits.statuses[rank] is None, default=0)
            return self._death(rank, exits.statuses.get(rank))
        return self._ended(self._gave_up)

    def _time_out(self, limit: str, now: float) -> None:
        for rank in range(len(self.group.ranks)):
            self.group.tell(rank, protocol.TimeOut(self.running.spec.number, limit))
        self._give_up_at = now + self._limits.failure_timeout + TIME_TO_GIVE_UP

    def _reply(self, pickled: bytes) -> protocol.Reply:
        if self.refusal:
            return protocol.Reply(failure=self.refusal)
        try:
            call = pickle.loads(pickled)
            if isinstance(call, TrialCall):
                result = self.running.answer(call)
                self.has_news |= call.method == "report"
                if call.method == "should_prune" and not result.result:
                    self._grows = self._grows or self.should_grow()
                    if self._grows:
                        raise LeavesToGrow
            else:
                result = self._store.forward(call.method, *call.args)
            return protocol.Reply(pickle.dumps(result))
        except BaseException as error:
            return protocol.Reply(failure=Failure.of(error, None))

    def _note_cause(self, outcome: Outcome) -> None:
        """A cause counts if it came before any process ended, and is no effect of such an end."""
        exits = self.group.exits
        is_effect = exits.statuses or exits.lost or _is_connection_error(outcome)
        if not (self._first_cause or is_effect or _is_interruption(outcome)):
            self._first_cause = outcome

    def _is_timeout(self, outcome: Outcome) -> bool:
        name = outcome.failure.type if isinstance(outcome, Failed) else None
        return self._timeout is not None and name == TrialTimeoutError.__name__

    def _spoils(self, failed: Failed) -> bool:
        """After any failure, a GPU's memory or its NCCL state may be beyond repair."""
        return self.group.has_gpus or bool(_GPU_ERROR.search(failed.failure.traceback))

    def _ended(self, outcome: Outcome) -> AttemptResult:
        if not isinstance(outcome, Failed):
            return AttemptResult(outcome)
        if self._grows and outcome.failure.type == LeavesToGrow.__name__:
            return AttemptResult(outcome, is_growth=True)
        if self._is_timeout(outcome):
            caught = dataclasses.replace(outcome.failure, caught=True)
            return AttemptResult(self._with_log(caught), suspects=hosts_of(self.group.slots))
        return AttemptResult(self._with_log(outcome.failure))


def _is_interruption(outcome: Outcome) -> bool:
    return isinstance(outcome, Failed) and outcome.failure.interrupted


def _is_connection_error(outcome: Outcome) -> bool:
    return isinstance(outcome, Failed) and outcome.failure.type in _CONNECTION_ERRORS
