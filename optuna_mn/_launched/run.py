"""One call of ``optimize`` in a launched job, from its arguments to the error that it raises."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from typing import NoReturn

from optuna.exceptions import UpdateFinishedTrialError

from optuna_mn._comm import PeerLost, trial_comm_for
from optuna_mn._comm.messenger import Messenger
from optuna_mn._failure import Failure
from optuna_mn._launched.coordinator import Coordinator, Terminate
from optuna_mn._launched.ending import JobEnding, abort
from optuna_mn._launched.liveness import Liveness, Silence
from optuna_mn._launched.turns import Stop
from optuna_mn._lockstep.watchdog.watchdog import TICK, Watchdog
from optuna_mn._log import logger
from optuna_mn._options import Limits, Work
from optuna_mn._outcome import Completed, Failed, Outcome
from optuna_mn._ranks.context import StudyContext
from optuna_mn._ranks.rank_loop import RankLoop
from optuna_mn._ranks.snapshot import Changes
from optuna_mn._search.trials.store import RECORD_TIME, TrialStore
from optuna_mn._trial_spec import TrialSpec

# The first ranks of groups wait for a message before every trial that they start.
_TICK_WITH_GROUPS = 0.005


class JobRun:
    """Making one is collective, and checks every rank's arguments. It owns the rank's watchdog."""

    def __init__(
        self, study: object, context: StudyContext, check_work: Callable[[], Work], limits: Limits
    ) -> None:
        checked: list[Work] = []

        def check() -> tuple[Limits, float]:
            checked.append(check_work())
            return limits.check(), time.time()

        job, group = context.job, context.group
        (limits, began), work = job.check_in.from_all("optimize", check)[0], checked[0]
        has_groups = group is not job
        messenger = Messenger(job, _TICK_WITH_GROUPS if has_groups and group.rank == 0 else TICK)
        trial_comm = trial_comm_for(context.comm, job, group)
        self._context = context
        self._job = job
        self._catch = work.catch
        self._messenger = messenger
        self._trial_comm = trial_comm
        self._watchdog = Watchdog(job, group, trial_comm, messenger, limits, work.catch, self)
        self._is_terminated = False
        messenger.subscribe(Terminate, lambda message: self._terminate())
        self._ending = JobEnding(job, group, messenger, self._record_and_leave)
        self._liveness = Liveness(job, messenger, limits, lambda: self._ranks.spec)
        on_start = self._liveness.announce if has_groups else lambda spec: None
        self._ranks: RankLoop = RankLoop(
            study, context, work, limits, trial_comm, self._watchdog, on_start
        )
        self._coordinator = None
        if store := context.store:
            self._coordinator = Coordinator(
                context, store, work, limits, messenger, lambda: bool(self._late_failure()), began
            )

    def run(self) -> None:
        self._watchdog.start()
        self._messenger.start()
        try:
            failure = self._run_trials()
        except BaseException as error:
            if self._job.size == 1:
                raise
            self._watchdog.give_up(error)
        finally:
            self._watchdog.close()
        if failure is None and (failure := self._late_failure()) and self._job.size > 1:
            # The other ranks have returned, and would wait for this one at their next collective.
            report = f"{failure.where} was stopped as `optimize` returned."
            logger.critical(f"Ending the job: {report}\n{failure.traceback.strip()}")
            abort(self._job, 1)
        if failure:
            raise self._error_for(failure)

    def stop(self) -> None:
        if trial := self._watchdog.trial:
            trial.stop_requested = True
        self._messenger.send(0, Stop())

    def tick(self, now: float, is_healthy: bool) -> None:
        self._ending.follow_if_asked()
        if (silence := self._liveness.tick(now)) and is_healthy:
            self._end_for(silence)

    def record(self, outcome: Outcome) -> None:
        if self._coordinator:
            self._coordinator.record(self._watchdog.known_outcome or outcome, RECORD_TIME)

    def end(self, cause: Outcome, report: str, *, stand_in: bool) -> NoReturn:
        store = (lambda: self._stand_in(self._ranks.spec, cause)) if stand_in else None
        self._ending.lead(cause, f"Ending the job: {report}", self._job.rank, store)

    def _record_and_leave(self, outcome: Outcome) -> None:
        if self._coordinator:
            self._coordinator.record_and_leave(self._watchdog.known_outcome or outcome, RECORD_TIME)

    def _terminate(self) -> None:
        if not self._is_terminated:
            self._is_terminated = True
            self._watchdog.signals.terminate()

    def _end_for(self, silence: Silence) -> NoReturn:
        cause = Failed(silence.failure)
        report = f"Ending the job: {silence.failure.message}"
        self._ending.lead(
            cause, report, silence.rank, lambda: self._stand_in(silence.last_trial, cause)
        )

    def _stand_in(self, spec: TrialSpec | None, cause: Outcome) -> None:
        """Store the end of a trial whose first rank cannot."""
        reopen = self._context.reopen
        # Only the first rank's value counts, so a complete trial waits for its heartbeat to lapse.
        if spec is None or reopen is None or isinstance(cause, Completed):
            return
        try:
            with contextlib.suppress(UpdateFinishedTrialError):
                TrialStore(reopen()).abandon_anothers(spec.trial_id, spec.datetime_start, cause)
        except Exception as error:
            logger.error(f"Trial {spec.number} stays RUNNING until its heartbeat lapses. {error}")

    def _run_trials(self) -> Failure | None:
        """Return what every rank must raise."""
        with contextlib.ExitStack() as undo:
            with self._ranks.running():
                if self._coordinator:
                    self._coordinator.run(self._ranks, undo)
                else:
                    self._ranks.follow()
            failure = self._conclude()
            self._trial_comm.close()
        self._messenger.close()
        # This exchange comes after everything that can take time, so few signals come too late.
        late = self._late_failure()
        flags = late is not None, self._is_terminated
        any_is_late, any_is_terminated = self._job.reduce_max(flags)
        # A rank may have left its trial with the others before its own `Terminate` reached it.
        if any_is_terminated:
            self._terminate()
        if any_is_late:
            lates = self._job.check_in.from_all("signals", lambda: late)
            late = next(filter(None, lates))
        return failure if failure and (failure.interrupted or not late) else late

    def _late_failure(self) -> Failure | None:
        """A stop signal, or an uncaught error from a handler that no trial was there to take."""
        error = self._watchdog.signals.deferred
        if self._watchdog.signal or error is None:
            return self._watchdog.signal
        failure = Failure.of(error, self._job.rank, catch=self._catch)
        return None if failure.caught else failure

    def _conclude(self) -> Failure | None:
        """Wait for every group, bring all snapshots up to date, and agree on what to raise."""
        check_in, coordinator = self._job.check_in, self._coordinator
        own = coordinator.lifecycle.failure if coordinator else None
        ends = check_in.from_all("end", lambda: (own, self._watchdog.signal))
        failures = [signal for _, signal in ends] + [failure for failure, _ in ends]

        def last_changes() -> list[Changes]:
            assert coordinator is not None
            return coordinator.last_changes(RECORD_TIME)

        try:
            if self._context.snapshot is not None:
                self._context.snapshot.catch_up(self._job, "last changes", last_changes)
        except PeerLost:
            raise
        except Exception as error:
            failures.append(Failure.of(error, self._job.rank))
        return next(filter(None, failures), None)

    def _error_for(self, failure: Failure) -> BaseException:
        own, self._ranks.own_error = self._ranks.own_error, None
        lifecycle = self._coordinator.lifecycle if self._coordinator else None
        if lifecycle and lifecycle.own_error is not None:
            own, lifecycle.own_error = lifecycle.own_error, None
        # An error that cannot be pickled is better raised as itself on each rank that has one.
        prefers_own = failure.rank == self._job.rank or failure.pickled is None
        if own is not None and type(own).__name__ == failure.type and prefers_own:
            return own
        return failure.rebuild()
