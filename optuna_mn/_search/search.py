"""The decisions of one call of ``optimize``: whether a trial starts, and what its end means."""

from __future__ import annotations

import copy
import dataclasses
import functools
import logging
import signal
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from optuna.exceptions import UpdateFinishedTrialError
from optuna.trial import FrozenTrial, Trial, TrialState

from optuna_mn._compat import optuna as internals
from optuna_mn._failure import Failure
from optuna_mn._log import logger
from optuna_mn._options import Callback, Limits
from optuna_mn._outcome import Completed, Failed, Outcome, Pruned
from optuna_mn._sampling.grid import Grid
from optuna_mn._search.trials import external_stop, first_trials, trial_calls
from optuna_mn._search.trials.attempt_notes import AttemptNotes
from optuna_mn._search.trials.store import TrialStore
from optuna_mn._search.usage.placements import Stretch
from optuna_mn._stack import call_out
from optuna_mn._storage import retries
from optuna_mn._trial_spec import CLOCK, Answer, TrialCall, TrialSpec

RETRY_PAUSE = 0.25
"""Seconds to leave before asking again when there is no `room` yet."""
REFUSED = Failed(Failure.of(UpdateFinishedTrialError(), None))
"""The outcome of a trial that has only left because it was ended from outside."""

_WAITING = (
    "The last trials of {} are running in another job. Waiting until they finish, or until their "
    "heartbeats lapse and they can be run again."
)


@dataclasses.dataclass(frozen=True)
class RunningTrial:
    trial: Trial
    spec: TrialSpec
    ended_elsewhere: Callable[[], FrozenTrial | None] = lambda: None
    """It gives the stored trial once the user or another worker has ended it."""
    stretches: list[Stretch] = dataclasses.field(default_factory=list)
    """Where and when it has run so far."""
    notes: AttemptNotes | None = None

    def answer(self, call: TrialCall) -> Answer:
        if (stored := self.ended_elsewhere()) and call.method != "storage":
            raise external_stop.refusal_for(stored)
        answer = trial_calls.answer(self.trial, call)
        if call.method == "report" and self.notes:
            now = time.time()
            seconds = sum((each.end or now) - each.start for each in self.stretches)
            self.notes.on_report(int(call.args[1]), seconds)
            if self.earlier_seconds:
                return Answer(answer.result, {CLOCK: {"earlier_seconds": self.earlier_seconds}})
        return answer

    @property
    def earlier_seconds(self) -> float:
        return self.notes.earlier_seconds if self.notes else 0.0


@dataclasses.dataclass(frozen=True)
class EndedTrial:
    frozen: FrozenTrial
    uncaught: Failure | None
    """The trial's failure, if `catch` does not cover it."""
    will_be_retried: bool = False
    is_given_up: bool = False
    """Whether it was interrupted, and has used up its retries."""


class Search:
    """Any number of its trials may run at once. One thread calls it, inside `store.optimizing`.

    `rank` only labels the failures that arise here, such as a sampler's.
    """

    def __init__(
        self,
        store: TrialStore,
        total_trials: int | None,
        callbacks: Sequence[Callback],
        rank: int | None,
    ) -> None:
        self._store = store
        # A store with a list of trials to run has that for its total.
        self._total = None if store.only else total_trials
        self._callbacks = callbacks
        self._rank = rank
        self._running: set[int] = set()
        self._has_had_points = self._has_begun_since_room = False
        self._warnings: set[str] = set()

    @property
    def was_stopped(self) -> bool:
        """Whether ``study.stop()`` has been called."""
        return internals.was_stopped(self._store.study)

    @property
    def has_a_total(self) -> bool:
        return self._total is not None

    @property
    def has_progress(self) -> bool:
        return self._store.has_progress()

    def still_has_room(self) -> bool:
        """Whether `room` holds for one more trial.

        Other jobs may have used it since, and a trial's suggestions may reveal a small space.
        """
        if self._total is not None and self._has_begun_since_room:
            self._store.refresh()
            if sum(self._store.count(self._running)) >= self._total:
                return False
        return not self._running or self._store.points_left() > 0

    def stop(self) -> None:
        internals.stop(self._store.study)

    def was_told_to_stop(self) -> bool:
        """Whether the last read of the storage has shown a request of ``optuna-mn stop``."""
        return bool(self._store.job and self._store.job.is_told_to_stop())

    def say_if_done(self, limits: Limits) -> bool:
        """Say why no trial will run, if none will, since the old best would pass for new."""
        store, done = self._store, self._store.count_done()
        if self._total is not None and done >= self._total:
            why = (
                f"the study already has {done} complete or pruned trial(s), and its total is "
                f"{self._total:g}. Raise the total to search on, or name a new study"
            )
        elif isinstance(store.study.sampler, Grid) and self._points(()) is None:
            why = "every point of the grid has been tried"
        elif limits.n_trials == 0:
            why = "`n_trials` is 0"
        elif limits.timeout is not None and limits.timeout <= 0:
            why = f"`timeout` is {limits.timeout:g}"
        else:
            return False
        logger.warning(f"No trial is run, since {why}.")
        return True

    def room(self, beside: Collection[int] = ()) -> float | None:
        """How many more trials `total_trials` allows for now, or None if it has been reached.

        An exhaustive sampler's points are such a total too. `beside` holds the numbers of the
        trials that other searches of the same job are running.
        """
        ours, self._has_begun_since_room = self._running.union(beside), False
        self._store.refresh()
        self._store.retry_lapsed(ours)
        if not (most := self._points(ours)):
            return most
        if self._total is None:
            return most
        done, expected = self._store.count(ours)
        if done >= self._total:
            return None
        if done + expected >= self._total and expected > len(ours):
            self._warn_once(_WAITING.format("`total_trials`"))
        return min(most, max(0, self._total - done - expected))

    def _points(self, ours: Collection[int]) -> float | None:
        """The room that an exhaustive sampler leaves."""
        store = self._store
        if left := store.points_left():
            self._has_had_points = True
            return left
        if elsewhere := store.count_elsewhere(ours):
            self._warn_once(_WAITING.format("`confirm`" if store.only else "the search space"))
        if elsewhere or ours:
            self._has_had_points = True
            return 0
        if store.only or isinstance(store.study.sampler, Grid):
            return None
        # One trial lets Optuna's sampler decide, if the space was full from the start, or
        # if a trial with no heartbeat holds a point.
        is_unsettled = not self._has_had_points or store.has_running_trials()
        return 1 if is_unsettled and not store.is_exhausted else None

    def begin(self, *, in_turn: bool = False) -> RunningTrial | None:
        """Start a trial for which there is `room`, unless another job has just taken it.

        With `in_turn`, the job's other searches wait to start their trials until this returns.
        """
        if (trial_id := self._store.claim()) is None:
            return None
        try:
            trial, folder = self._store.prepare(trial_id, in_turn=in_turn)
            ended_elsewhere = functools.partial(self._store.ended_elsewhere, trial_id)
            spec, notes = trial_calls.spec_of(trial, folder), AttemptNotes(trial, folder)
            running = RunningTrial(trial, spec, ended_elsewhere, notes=notes)
        except BaseException as error:
            self._store.abandon_after(error, self._rank, trial_id)
            raise
        self._running.add(running.spec.number)
        self._has_begun_since_room = True
        return running

    def expect(self, running: RunningTrial, outcome: Outcome, reports: Mapping[int, float]) -> None:
        """From any thread: the trial has ended like this, and `finish` may take a while to come."""
        if isinstance(outcome := self.acceptable(outcome), Failed):
            self._store.forget_arrival(running.spec.trial_id, running.spec.number)
        else:
            self._store.expect(running.spec.trial_id, outcome, reports)

    def finish(
        self, running: RunningTrial, outcome: Outcome, differing_call: str | None = None
    ) -> EndedTrial:
        """Store and log the trial's end. At `differing_call`, its ranks gave different values."""
        if differing_call:
            self._warn_once(
                f"The ranks gave different values ({differing_call}), and rank 0's counts. "
                "To average over the ranks, use `optuna_mn.mean(value, comm)`."
            )
        outcome = self.acceptable(outcome)
        if external_stop.stop_note(running.ended_elsewhere()) and _follows_from_a_stop(outcome):
            outcome = REFUSED
        self._running.discard(running.spec.number)
        try:
            stored = self._store.finish(running.trial, outcome)
        except BaseException as error:
            self._store.abandon_after(error, self._rank, running.spec.trial_id)
            raise
        frozen = self._store.frozen(running.trial)
        self._log(frozen, stored)
        was_lost = retries.was_lost(frozen)
        is_retried = was_lost and self._store.has_a_retry(frozen.number)
        if not isinstance(outcome, Failed) or outcome.failure.caught:
            return EndedTrial(frozen, None, is_retried, was_lost and not is_retried)
        # A call that was refused because another worker ended the trial is not the user's error.
        was_refused = stored is None and outcome.failure.is_a(UpdateFinishedTrialError)
        if was_refused:
            return EndedTrial(frozen, None, will_be_retried=was_lost)
        return EndedTrial(frozen, outcome.failure, is_given_up=was_lost and not is_retried)

    def acceptable(self, outcome: Outcome) -> Outcome:
        """`outcome`, or a caught failure if it holds a value that Optuna would refuse."""
        if isinstance(outcome, Completed) and (
            reason := internals.why_unacceptable(self._store.study, outcome.value)
        ):
            return Failed(Failure.of(ValueError(reason), self._rank, catch=(ValueError,)))
        return outcome

    def call_back(self, ended: EndedTrial) -> None:
        if self._callbacks:
            self._store.refresh()
        for callback in self._callbacks:
            call_out(callback, self._store.study, copy.deepcopy(ended.frozen))
        # Only now, since a callback may read the trial's folder.
        self._store.delete_checkpoints()

    def _log(self, trial: FrozenTrial, stored: Outcome | None) -> None:
        match stored:
            case None if trial.state.is_finished():
                level = logging.INFO if external_stop.stop_note(trial) else logging.WARNING
                logger.log(level, external_stop.describe_end(trial))
            case Completed() if trial.state == TrialState.COMPLETE:
                internals.log_completion(self._store.study, trial)
                first_trials.warn_of_unused_names(trial)
            case Pruned(reason):
                logger.info(f"Trial {trial.number} pruned. {reason}")
            case Failed(failure) if failure.signum:
                name = signal.Signals(failure.signum).name
                logger.warning(f"Trial {trial.number} was interrupted by {name}.")
            case Failed(failure):
                logger.warning(
                    f"Trial {trial.number} failed on {failure.where} with parameters: "
                    f"{trial.params}.\n{failure.traceback.rstrip()}"
                )

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            logger.warning(message)


def _follows_from_a_stop(outcome: Outcome) -> bool:
    """A library may turn `TrialPruned` into another error, which must not end the search."""
    if isinstance(outcome, Failed):
        return not outcome.failure.interrupted
    return isinstance(outcome, Pruned)
