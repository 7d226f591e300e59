"""One call of ``optimize``: the loop of a group's first rank, and the loop of the others."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import gc
import pickle
import time
from collections.abc import Callable
from typing import Any

import optuna
from optuna.exceptions import UpdateFinishedTrialError
from optuna.trial import FrozenTrial, Trial, TrialState

from optuna_mn._failure import Failure
from optuna_mn._groups import MAX_FAILURES_IN_A_ROW, Budget, Turns, stop_job
from optuna_mn._lockstep import Lockstep, Outcome
from optuna_mn._log import logger
from optuna_mn._options import Limits, Work
from optuna_mn._storage import internals
from optuna_mn._storage.live import COUNTED, LiveStudy
from optuna_mn._storage.snapshot import Changes, Publisher, Snapshot
from optuna_mn._storage.worker import Outage
from optuna_mn._transport import Loan, PeerLost, Transport, lend
from optuna_mn._trial import MultiNodeTrial, TrialView
from optuna_mn._verdict import Verdict
from optuna_mn._watchdog import RECORD_TIME, Watchdog

_WAIT_FOR_OTHERS = 0.25


@dataclasses.dataclass
class Parts:
    """What a study is made of on one rank."""

    comm: Any
    job: Transport
    group: Transport
    live: LiveStudy | None
    """On the first rank of each group."""
    snapshot: Snapshot | None = None
    """None for the drop-in, whose ranks each read the database."""
    trial_class: type[MultiNodeTrial] = MultiNodeTrial
    reopen: Callable[[], optuna.Study] | None = None
    """Opens the study from this rank's own arguments, as a last resort."""


class Run:
    """What all ranks do. As it stands, it follows the group's first rank."""

    def __init__(self, study: object, parts: Parts, work: Work, limits: Limits) -> None:
        self._study = study
        self._parts = parts
        self._job = parts.job
        self._group = parts.group
        self._work = work
        self._limits = limits
        self._watchdog = Watchdog(parts.job, parts.group, limits.failure_timeout, self._record)
        self._undo = contextlib.ExitStack()
        self._view: TrialView | None = None
        self._failure: Failure | None = None
        self._own_error: BaseException | None = None
        self._differing_call: str | None = None
        self._stopped = False

    def __call__(self) -> None:
        loan = lend(self._parts.comm, self._job, self._group)
        with self._undo:
            self._undo.callback(self._watchdog.close)
            self._watchdog.start()
            try:
                self._loop(loan)
                failure = self._conclude()
                loan.close()
            except BaseException as error:
                if self._job.size == 1:
                    raise
                self._watchdog.give_up(error)
        if failure := failure or self._watchdog.signal:
            raise self._error_for(failure)

    def stop(self) -> None:
        self._stopped = True
        if trial := self._watchdog.trial:
            trial.stop_requested = True
        stop_job(self._watchdog.post)

    def _loop(self, loan: Loan) -> None:
        while message := self._group.broadcast():
            self._play(loan, message, None)

    def _record(self, verdict: Verdict) -> None:
        """Store the running trial's end, from the watchdog's thread.

        A rank that follows is asked only while the job is being ended and its first rank is mute.
        """
        view, reopen = self._view, self._parts.reopen
        if view is None or reopen is None:
            return
        try:
            LiveStudy(reopen()).abandon_anothers(view.trial_id, view.datetime_start, verdict)
        except Exception as error:
            logger.error(f"Trial {view.number} stays RUNNING until its heartbeat lapses. {error}")

    def _last_changes(self) -> Changes | None:
        raise NotImplementedError("Only the job's rank 0 is asked.")

    def _play(self, loan: Loan, start: bytes, real: Trial | None) -> Outcome:
        view, changes = pickle.loads(start)
        self._view = view
        self._apply(changes)
        self._own_error = None
        comm, limits = loan.comm, self._limits
        trial = self._parts.trial_class._of_study(real, view, self._group, comm, self._study)
        lockstep = Lockstep(self._group, loan, view.number, self._work.catch, limits.trial_timeout)
        with self._watchdog.watching(lockstep):
            outcome = lockstep.play(
                lambda: self._work.objective(trial, comm), self._work.definition
            )
        self._own_error, outcome.error = outcome.error, None
        self._stopped |= lockstep.stop_requested
        self._differing_call = self._differing_call or lockstep.differing_call
        failed = outcome.verdict and outcome.verdict.failure
        # After running out of memory, the next trial needs back what reference cycles still hold.
        if limits.gc_after_trial or failed or trial._leaves_cycles:
            gc.collect()
        return outcome

    def _apply(self, changes: Changes | None) -> None:
        if self._parts.snapshot is not None and changes is not None:
            self._parts.snapshot.apply(changes)

    def _conclude(self) -> Failure | None:
        """Wait for every group, bring all snapshots up to date, and agree on what to raise."""
        ends = self._job.gate.from_all("end", lambda: (self._failure, self._watchdog.signal))
        failures = [signal for _, signal in ends] + [failure for failure, _ in ends]
        try:
            self._apply(self._job.gate.from_first("last changes", self._last_changes))
        except PeerLost:
            raise
        except Exception as error:
            failures.append(Failure.of(error, self._job.rank))
        return next(filter(None, failures), None)

    def _error_for(self, failure: Failure) -> BaseException:
        own, self._own_error = self._own_error, None
        # An error that cannot travel is better raised as itself on each rank that has one.
        prefers_own = failure.rank == self._job.rank or failure.pickled is None
        if own is not None and type(own).__name__ == failure.type and prefers_own:
            return own
        return failure.rebuild()


class Lead(Run):
    """A group's first rank, which also runs the study."""

    def __init__(self, study: object, parts: Parts, work: Work, limits: Limits) -> None:
        super().__init__(study, parts, work, limits)
        assert parts.live is not None
        self._live = parts.live
        self._has_groups = parts.group is not parts.job
        self._turns = Turns(self._watchdog.post, parts.job.rank)
        self._publisher = parts.snapshot.publisher() if parts.snapshot else None
        self._last_publisher: Publisher | None = self._publisher
        if self._has_groups and parts.snapshot:
            # Each group's snapshots go their own way, so the last changes count from the start.
            self._last_publisher = parts.snapshot.publisher()
        self._bar: internals.ProgressBar | None = None
        self._said: set[str] = set()
        if parts.job.rank == 0:
            Budget(
                self._watchdog.post,
                limits.n_trials,
                limits.timeout,
                self._advance_bar,
                limits_failures=limits.total_trials is not None,
            )

    def _record(self, verdict: Verdict) -> None:
        self._live.abandon(verdict, RECORD_TIME)

    def _loop(self, loan: Loan) -> None:
        self._attempt(self._open)
        state = None
        while not self._failure and (started := self._attempt(lambda: self._start(state))):  # noqa: B023
            trial, message = started
            self._group.broadcast(message)
            outcome = self._play(loan, message, trial)
            state = self._attempt(lambda: self._finish(trial, outcome))  # noqa: B023
            if self._stopped or internals.was_stopped(self._live.study):
                stop_job(self._watchdog.post)
        self._attempt(self._live.flush)
        if self._failure:
            stop_job(self._watchdog.post)
        self._group.broadcast(b"")

    def _attempt(self, action: Callable[[], Any]) -> Any:
        """An error of the sampler, the storage or a callback ends the run, on every rank."""
        try:
            return action()
        except BaseException as error:
            if isinstance(error, SystemExit) and not error.code:
                error.code, error.args = 1, (1,)
            failure = Failure.of(error, self._job.rank)
            if self._failure is None:
                self._failure, self._own_error = failure, error
            if not isinstance(error, Outage):
                self._live.abandon(Verdict(failure))
            return None

    def _open(self) -> None:
        self._undo.enter_context(self._live.optimizing())
        snapshot, limits = self._parts.snapshot, self._limits
        if snapshot is not None:
            self._undo.callback(setattr, snapshot, "writes", snapshot.writes)
            snapshot.writes = True
        if self._job.rank == 0 and limits.show_progress_bar:
            counts = [] if limits.n_trials is None else [limits.n_trials]
            if limits.total_trials is not None:
                counts.append(max(0, limits.total_trials - self._live.count(())[0]))
            if min(counts, default=None) != 0:
                self._bar = internals.ProgressBar(True, min(counts, default=None), limits.timeout)
                self._undo.callback(self._bar.close)

    def _advance_bar(self, state: TrialState, elapsed: float) -> None:
        if self._bar is not None and (state in COUNTED or self._limits.total_trials is None):
            self._bar.update(elapsed, self._live.study)

    def _start(self, last: TrialState | None) -> tuple[Trial, bytes] | None:
        """The next trial, and the message that starts it on every rank of the group."""
        while (turn := self._turns.ask(last)).granted:
            last = trial = None
            try:
                if self._watchdog.signal:
                    return None
                self._live.refresh()
                self._live.retry_lapsed(turn.running)
                total = self._limits.total_trials
                done, expected = (0, 0) if total is None else self._live.count(turn.running)
                if total is not None and done >= total:
                    return None
                if total is None or done + expected < total:
                    trial, folder = self._live.start(in_turn=self._has_groups)
            finally:
                self._turns.release(trial.number if trial else None)
            if trial is not None:
                view = self._parts.trial_class._view_of(trial, folder)
                changes = self._publisher.changes() if self._publisher else None
                return trial, pickle.dumps((view, changes))
            if expected > len(turn.running):
                self._say_once(
                    "The last trials of `total_trials` are running in another job. Waiting until "
                    "they finish, or until their heartbeats lapse and they can be run again."
                )
            time.sleep(_WAIT_FOR_OTHERS)
        if turn.too_many_failures:
            raise RuntimeError(
                f"{MAX_FAILURES_IN_A_ROW} trials in a row have failed, so `total_trials` may never "
                "be reached. Each trial's user attribute 'optuna_mn:failure' gives its cause."
            )
        return None

    def _finish(self, trial: Trial, outcome: Outcome) -> TrialState:
        study, verdict = self._live.study, outcome.verdict
        if self._differing_call:
            self._say_once(
                f"The ranks gave different values ({self._differing_call}), and rank 0's counts. "
                "To average over the ranks, use `optuna_mn.mean(value, comm)`."
            )
        if verdict is None and (reason := internals.why_unacceptable(study, outcome.value)):
            verdict = Verdict(Failure.of(ValueError(reason), self._job.rank, catch=(ValueError,)))
        failure = verdict and verdict.failure
        ours = self._live.finish(trial, None if verdict else outcome.value, verdict)
        frozen = self._live.frozen(trial)

        if ours or self._watchdog.signal:
            self._log(frozen, verdict)
        else:
            logger.warning(
                f"Trial {frozen.number} was marked {frozen.state.name} by another worker while it "
                "ran, so its result is dropped. Its heartbeat may have lapsed."
            )
        is_our_loss = not ours and failure and failure.type == UpdateFinishedTrialError.__name__
        if failure and not failure.caught and not is_our_loss:
            self._failure = failure
        elif self._work.callbacks and not self._watchdog.signal:
            self._live.refresh()
            snapshot = self._parts.snapshot
            with snapshot.reading_live() if snapshot else contextlib.nullcontext():
                for callback in self._work.callbacks:
                    callback(study, copy.deepcopy(frozen))
        return frozen.state

    def _log(self, trial: FrozenTrial, verdict: Verdict | None) -> None:
        if trial.state == TrialState.COMPLETE:
            internals.log_completion(self._live.study, trial)
        elif failure := (verdict and verdict.failure) or self._watchdog.signal:
            logger.warning(
                f"Trial {trial.number} failed on {failure.where} with parameters: "
                f"{trial.params}.\n{failure.traceback.rstrip()}"
            )
        elif verdict:
            logger.info(f"Trial {trial.number} pruned. {verdict.reason_for_pruning}")

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.warning(message)

    def _last_changes(self) -> Changes | None:
        if self._last_publisher is None:
            return None
        if self._failure:
            self._live.try_refresh(RECORD_TIME)
        else:
            self._live.refresh()
        return self._last_publisher.changes()


def prepare(study: object, parts: Parts, work: Callable[[], Work], limits: Limits) -> Run:
    """Collective: check every rank's arguments, and choose this rank's part."""
    checked: list[Work] = []

    def check() -> Limits:
        checked.append(work())
        return limits.check()

    agreed = parts.job.gate.from_all("optimize", check)[0]
    return (Run if parts.live is None else Lead)(study, parts, checked[0], agreed)
