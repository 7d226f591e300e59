"""The driver's side of one trial of an objective: answering its calls, and judging its end."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import pickle
from collections.abc import Callable

from optuna_mn._attributes import HISTORY_ATTR
from optuna_mn._cluster.driver import states
from optuna_mn._cluster.driver.attempt import Assignment, BaseAttempt, is_interruption
from optuna_mn._cluster.driver.group import SETTLE_SECONDS
from optuna_mn._cluster.driver.results import AttemptResult, Finished, LeftToGrow, TimedOut
from optuna_mn._cluster.driver.slots import hosts_of
from optuna_mn._cluster.objective.copies import CopiesCheck
from optuna_mn._cluster.wire import messages, protocol
from optuna_mn._comm import PeerLost
from optuna_mn._failure import Failure
from optuna_mn._lockstep.first_cause import timeout_error
from optuna_mn._lockstep.watchdog import roll_call
from optuna_mn._log import logger, name_ranks
from optuna_mn._options import Limits
from optuna_mn._outcome import Completed, Failed, Outcome, Pruned
from optuna_mn._search.trials.store import TrialStore
from optuna_mn._stack import PACKAGE_FOLDER
from optuna_mn._trial_spec import LeavesToGrow, TrialCall, failure_in
from optuna_mn.exceptions import TrialTimeoutError

# Beyond `failure_timeout`, any rank that is not frozen has given up within this time.
TIME_TO_GIVE_UP = 6.0
# On busy cores, a rank that is running Python can be silent for nearly this long.
LEAST_PATIENCE = 1.0
_DUMP_HEADING = "Stack (most recent call first):"

# What a rank raises when another has died.
_CONNECTION_ERRORS = (
    PeerLost,
    "torch.distributed.DistBackendError",
    "torch.distributed.DistNetworkError",
)
# Hydra and OmegaConf wrap these in errors of other classes.
_WITHOUT_HYDRAS_STATE = ("Unsupported interpolation type", "HydraConfig was not set")
_HYDRA_ADVICE = (
    "Workers do not run the script, so they lack its resolvers and Hydra's state. In a Hydra app, "
    "import `Singleton` from `hydra.core.singleton`, and give the `Cluster` "
    "`setup=functools.partial(Singleton.set_state, Singleton.get_state())`. Without Hydra, "
    'register the resolvers in `setup`. See "Hydra" in docs/script.md.'
)


class ObjectiveAttempt(BaseAttempt):
    def __init__(
        self,
        assignment: Assignment,
        store: TrialStore,
        limits: Limits,
        on_import: Callable[[dict[str, str]], None],
        copies: CopiesCheck,
        *,
        has_gpus: bool,
    ) -> None:
        super().__init__(assignment, limits)
        self._should_grow = assignment.should_grow
        self._store = store
        self._on_import = on_import
        self._copies = copies
        self._has_gpus = has_gpus
        self._refusal: Failure | None = None
        """The driver was signalled, so every call gets this for an answer."""
        self._gave_up: Outcome | None = None
        self._pulses = dict.fromkeys(range(len(self._group.ranks)), self._quiet_since)
        self._give_up_at = math.inf
        self._unblocked_at: dict[int, float] | None = None
        """Once a rank has raised an error: when each last showed that it can still return."""
        self._grows = self._has_reported = False

    def on_arrival(self, rank: int, message: object) -> None:
        match message:
            case protocol.TrialEnded(Completed() | Pruned()) if not self._is_given_up:
                self._keep(message.outcome, {})

    def on_message(self, rank: int, message: object) -> None:
        match message:
            case protocol.Request(pickled, seconds_run):
                # Only the rank knows when it asked, since the driver may have been suspended.
                self._seconds_run += seconds_run
                self._group.tell(0, self._reply(pickled))
                self._resumed_at = self._quiet_since = self._clock()
            case protocol.TrialEnded() if self._is_given_up:
                pass
            case protocol.TrialEnded(outcome, stop_requested, differing_call, is_spent):
                if self._has_trained(outcome):
                    ranks = len(self._group.ranks)
                    self._copies.on_trained(self.number, ranks, have_talked=message.have_talked)
                if stop_requested:
                    self._group.notify(states.AskedToStop())
                if not (self._group.exits.signal and is_interruption(outcome)):
                    keeps_group = not (is_spent or self._spoils(outcome))
                    result = self._result_of(outcome, differing_call)
                    self._group.notify(states.AttemptEnded(result, keeps_group))
            case protocol.Trouble(number, outcome) if number == self.number:
                self._note_cause(outcome)
                self._watch_peers()
            case protocol.Unblocked(is_leaving, all_are_leaving) if self._unblocked_at:
                self._unblocked_at[rank] = math.inf if is_leaving else self._clock()
                if all_are_leaving:
                    self._unblocked_at.clear()
            case protocol.GaveUp(cause, report):
                logger.debug(f"The workers are killed: {report}")
                self._note_cause(cause)
                self._gave_up = self._gave_up or cause
                # The rank whose death this one has noticed may take a moment to be reported.
                delay = SETTLE_SECONDS * _is_connection_error(cause)
                self._group.kill(after=delay, dump_stacks=self._timeout is not None)
            case protocol.Imported(modules):
                # If the storage refuses this, it refuses the trial's end too, and that reports it.
                with contextlib.suppress(Exception):
                    self._on_import(modules)
            case protocol.StopSearch():
                self._group.notify(states.AskedToStop())
            case protocol.Pulse() if rank in self._pulses:
                self._pulses[rank] = self._clock()

    def tick(self, now: float) -> None:
        # The trial is still waiting while a large call or answer is on its way.
        if (link := self._group.ranks[0].link) and link.transfer_at > self._resumed_at:
            self._resumed_at = self._quiet_since = link.transfer_at
        super().tick(now)
        if now >= self._give_up_at:
            self._group.kill(dump_stacks=True)
        if self._unblocked_at and not self._group.is_leaving:
            self._kill_if_blocked(self._unblocked_at, now)
        if self._pulses and now - min(self._pulses.values()) > roll_call.LONG_WAIT:
            rank, self._pulses = min(self._pulses, key=self._pulses.__getitem__), {}
            logger.warning(
                f"Trial {self.number}: rank {rank} (host "
                f"{self._group.slots[rank].host}) has been silent for {roll_call.LONG_WAIT:g} s. "
                "It is stopped or holds the GIL. `trial_timeout` or `stall_timeout` bounds that."
            )

    def interrupt(self, failure: Failure, signum: int) -> None:
        self._refusal = failure
        super().interrupt(failure, signum)

    @property
    def _is_given_up(self) -> bool:
        """Its end no longer counts, though dumping their stacks can wake frozen ranks."""
        return self._timeout is not None and isinstance(self._group.state, states.Killing)

    def _result_of_cause(self, cause: Outcome) -> AttemptResult | None:
        # The stacks that the ranks dumped as they were killed say more about a timeout.
        return None if self._is_timeout(cause) else self._result_of(cause)

    def _timeout_failure(self, limit: str) -> Failure:
        stacks = enumerate(_dumped_stack(rank.last_words) for rank in self._group.ranks)
        return self._with_log(self._on_first_rank(timeout_error(self.number, limit, stacks)))

    def _result_of_exits(self) -> AttemptResult:
        exits = self._group.exits
        if self._gave_up and not exits.statuses:
            return self._result_of(self._gave_up)
        rank = exits.culprit_among(exits.statuses)
        return self._death(rank, exits.statuses.get(rank))

    def _time_out(self, limit: str, now: float) -> None:
        for rank in range(len(self._group.ranks)):
            self._group.tell(rank, protocol.TimeOut(self.number, limit))
        self._give_up_at = now + self._limits.failure_timeout + TIME_TO_GIVE_UP

    def _reply(self, pickled: bytes) -> protocol.Reply:
        if self._refusal:
            return protocol.Reply(failure=self._refusal)
        try:
            call = pickle.loads(pickled)
            if isinstance(call, TrialCall):
                result = self._running.answer(call)
                if call.method == "report":
                    self._has_reported = True
                    self._group.notify(states.Reported())
                if call.method == "should_prune" and not result.result:
                    self._grows = self._grows or self._should_grow()
                    if self._grows:
                        raise LeavesToGrow
            else:
                result = self._store.forward(call.method, *call.args)
            return protocol.Reply(pickle.dumps(result))
        except BaseException as error:
            return protocol.Reply(failure=Failure.of(error, None))

    def _has_trained(self, outcome: Outcome) -> bool:
        """A trial may be pruned for its parameters alone, and a retry may have no epoch left."""
        if isinstance(outcome, Failed):
            return False
        is_new = HISTORY_ATTR not in self._running.spec.facts["system_attrs"]
        return self._has_reported or (isinstance(outcome, Completed) and is_new)

    def _note_cause(self, outcome: Outcome) -> None:
        """A cause counts if it came before any process ended, and is no effect of such an end."""
        exits = self._group.exits
        is_effect = exits.statuses or exits.lost or _is_connection_error(outcome)
        if not (self._first_cause or is_effect or is_interruption(outcome)):
            self._first_cause = outcome

    def _watch_peers(self) -> None:
        if failure_in(self._first_cause) and self._unblocked_at is None and not self._timeout:
            ranks = range(len(self._group.ranks))
            for rank in ranks:
                self._group.tell(rank, protocol.PeerFailed(self.number))
            self._unblocked_at = dict.fromkeys(ranks, self._clock())

    def _kill_if_blocked(self, unblocked_at: dict[int, float], now: float) -> None:
        """A rank that holds the GIL is silent too, which is why the driver keeps this clock."""
        patience = max(self._limits.failure_timeout / 10, LEAST_PATIENCE)
        if blocked := [rank for rank, at in unblocked_at.items() if now - at >= patience]:
            logger.info(
                f"The workers of trial {self.number} are killed: it has failed, and "
                f"{name_ranks(blocked)} stayed in one native call for {patience:g} s."
            )
            self._group.kill()

    def _is_timeout(self, outcome: Outcome) -> bool:
        has_timed_out = isinstance(outcome, Failed) and outcome.failure.is_a(TrialTimeoutError)
        return has_timed_out and self._timeout is not None

    def _spoils(self, outcome: Outcome) -> bool:
        """After any failure, a GPU's memory or its NCCL state may be beyond repair."""
        return isinstance(outcome, Failed) and (self._has_gpus or outcome.failure.is_of_a_gpu)

    def _result_of(self, outcome: Outcome, differing_call: str | None = None) -> AttemptResult:
        if not isinstance(outcome, Failed):
            return Finished(outcome, differing_call)
        if self._grows and outcome.failure.is_a(LeavesToGrow):
            return LeftToGrow()
        failure = self._with_log(outcome.failure)
        if self._is_timeout(outcome):
            caught = dataclasses.replace(failure, caught=True)
            return TimedOut(caught, hosts_of(self._group.slots), differing_call)
        return Finished(Failed(failure), differing_call)

    def _with_log(self, failure: Failure) -> Failure:
        log = self._group.ranks[failure.rank or 0].log
        text = f"{failure.traceback.rstrip()}\nThat rank's log is {log}."
        if any(words in text for words in _WITHOUT_HYDRAS_STATE):
            text += f"\n{_HYDRA_ADVICE}"
        return dataclasses.replace(failure, traceback=text)


def _dumped_stack(words: messages.Killing | None) -> str:
    _, heading, dump = (words.tail if words else "").rpartition(_DUMP_HEADING)
    frames = [line for line in dump.splitlines() if line.startswith("  File")]
    outside = [line for line in reversed(frames) if PACKAGE_FOLDER not in line]
    return "\n".join(outside) if heading else "  no answer"


def _is_connection_error(outcome: Outcome) -> bool:
    return isinstance(outcome, Failed) and outcome.failure.is_a(*_CONNECTION_ERRORS)
