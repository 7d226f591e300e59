"""The driver's dealings with the search: starting, sizing, recording and finishing its trials."""

from __future__ import annotations

import contextlib
import dataclasses
import numbers
import time
from collections.abc import Callable, Iterator
from typing import Any

import optuna

from optuna_mn._cluster.driver.results import Died, Finished, Loss, TimedOut
from optuna_mn._cluster.driver.slots import Slots
from optuna_mn._failure import Catch, Failure
from optuna_mn._log import logger
from optuna_mn._outcome import Failed, Pruned
from optuna_mn._search import answers, placements
from optuna_mn._search.budget import Budget
from optuna_mn._search.placements import Period, Stretch
from optuna_mn._search.progress import Progress
from optuna_mn._search.search import RunningTrial, Search
from optuna_mn._stack import call_out

DIED_ATTR = "optuna_mn:died"


@dataclasses.dataclass
class ScheduledTrial:
    """A trial that has started and not ended. It may be waiting for workers."""

    running: RunningTrial
    stretches: list[Stretch] = dataclasses.field(default_factory=list)
    seconds_run: float = 0.0
    """Seconds that the trial ran before it grew. They count towards `trial_timeout`."""
    steps: int = 0
    """How often it has asked whether to prune."""


class Trials:
    """`is_interrupted()` tells whether the driver has been signalled."""

    def __init__(
        self,
        search: Search,
        budget: Budget,
        progress: Progress,
        catch: Catch,
        slots: int,
        is_interrupted: Callable[[], bool],
        clock: Callable[[], float],
    ) -> None:
        self.open: dict[int, ScheduledTrial] = {}
        self.error: BaseException | None = None
        """What ends the search, to be raised once the open trials have finished."""
        self._search = search
        self._budget = budget
        self._progress = progress
        self._catch = catch
        self._is_interrupted = is_interrupted
        self._clock = clock
        self._period = Period(time.time(), slots)
        self._slot_seconds = 0.0

    @property
    def may_start(self) -> bool:
        return self._budget.allows_another(self._clock()) and not self._is_interrupted()

    def wanted(self) -> float:
        """How many more trials may start for now."""
        with self._stopping_on_error():
            room = self._search.room() if self.may_start else 0
            if room is not None:
                return min(room, self._budget.trials_left)
        self.stop()
        return 0

    def stop(self, error: BaseException | None = None) -> None:
        self.error = error if self.error is None else self.error
        self._budget.stop()

    @contextlib.contextmanager
    def _stopping_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.stop(error)

    def start(self) -> ScheduledTrial | None:
        """Start a trial that is `wanted`, unless the search has been stopped since."""
        if self.may_start:
            with self._stopping_on_error():
                trial = ScheduledTrial(self._search.begin())
                self._budget.count_start()
                self.open[trial.running.spec.number] = trial
                return trial
        return None

    def size(self, trial: ScheduledTrial, size_of: Callable[[Any], Any]) -> int | None:
        """Ask the user's function. Return None if that has ended the trial."""
        try:
            size = call_out(size_of, trial.running.trial)
        except BaseException as error:
            self.fail(trial, error)
            return None
        if isinstance(size, bool) or not isinstance(size, numbers.Integral) or int(size) < 1:
            wanted = "must return a whole number of ranks, 1 or more"
            self.fail(trial, ValueError(f"`ranks_per_trial` {wanted}; got {size!r}."), ())
            return None
        return int(size)

    def place(self, trial: ScheduledTrial, slots: Slots) -> RunningTrial:
        """Record that the trial runs on `slots` from now on, and describe it as it now is."""
        real, spec = trial.running.trial, trial.running.spec
        trial.stretches.append(Stretch(slots, self._period, time.time()))
        placements.record(real, trial.stretches)
        trial.running = RunningTrial(real, answers.spec_of(real, spec.checkpoint_dir))
        return trial.running

    def unplace(self, trial: ScheduledTrial) -> None:
        if trial.stretches and (last := trial.stretches[-1]).end is None:
            trial.stretches[-1] = dataclasses.replace(last, end=(now := time.time()))
            self._slot_seconds += len(last.slots) * (now - last.start)

    def fail(self, trial: ScheduledTrial, error: BaseException, catch: Catch | None = None) -> None:
        """End a trial with an error that was raised in the driver."""
        failure = Failure.of(error, None, catch=self._catch if catch is None else catch)
        is_pruned = isinstance(error, optuna.TrialPruned)
        if not (is_pruned or failure.caught):
            self.stop(error)
        self.finish(trial, Finished(Pruned(str(error)) if is_pruned else Failed(failure)))

    def finish(
        self, trial: ScheduledTrial, result: Finished | Loss, *, counts: bool = True
    ) -> None:
        """With `counts`, a failure counts towards those that may come in a row."""
        running = trial.running
        outcome = result.outcome if isinstance(result, Finished) else Failed(result.failure)
        differing_call = result.differing_call if isinstance(result, Finished | TimedOut) else None
        del self.open[running.spec.number]
        self.unplace(trial)
        with self._stopping_on_error():
            if isinstance(result, Died):
                outcome = Failed(_retried_once(running, result.failure))
            stored = self._search.finish(running, outcome, differing_call)
            self._progress.advance(stored.frozen.state)
            if stored.uncaught:
                raise stored.uncaught.rebuild()
            if counts and (error := self._budget.count_end(stored.frozen.state)):
                self.stop(error)
            if not self._is_interrupted():
                self._search.call_back(stored)
        if self._search.was_stopped:
            self.stop()

    def log_share(self) -> None:
        slots, seconds = self._period.slots, time.time() - self._period.began
        if self._slot_seconds:
            share = self._slot_seconds / (slots * seconds)
            logger.info(f"{slots} slot(s) spent {share:.0%} of {seconds:.0f} s in trials.")


def _retried_once(running: RunningTrial, death: Failure) -> Failure:
    """Only an interrupted trial is run again, and a retry inherits the attribute."""
    if running.spec.facts["system_attrs"].get(DIED_ATTR):
        logger.warning(f"Trial {running.spec.number} is given up: its parameters died twice.")
        return dataclasses.replace(death, interrupted=False)
    # If the storage refuses this, it refuses the trial's end too, and that reports it.
    with contextlib.suppress(Exception):
        running.trial.storage.set_trial_system_attr(running.spec.trial_id, DIED_ATTR, True)
    return death
