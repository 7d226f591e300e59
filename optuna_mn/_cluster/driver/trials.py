"""The driver's open trials, and what it adds to their lifecycle: the budget, sizes and deaths."""

from __future__ import annotations

import contextlib
import dataclasses
import numbers
import time
from collections.abc import Callable, Mapping
from typing import Any, cast

import optuna
from optuna.trial import FrozenTrial

from optuna_mn._attributes import DIED_ATTR, GROW_TO_ATTR
from optuna_mn._cluster.driver.results import (
    CommandFailed,
    Died,
    Finished,
    HostLost,
    Loss,
    TimedOut,
    suspect_hosts,
)
from optuna_mn._cluster.driver.slots import Slots, hosts_of
from optuna_mn._compat import optuna as internals
from optuna_mn._failure import Catch, Failure
from optuna_mn._log import logger
from optuna_mn._outcome import Failed, Outcome, Pruned
from optuna_mn._search.budget import Budget
from optuna_mn._search.lifecycle import Lifecycle
from optuna_mn._search.policy import FailurePolicy, events
from optuna_mn._search.progress import Progress
from optuna_mn._search.search import REFUSED, EndedTrial, RunningTrial, Search
from optuna_mn._search.trials import trial_calls
from optuna_mn._search.trials.store import COUNTED
from optuna_mn._search.usage import placements
from optuna_mn._search.usage.placements import Period
from optuna_mn._search.usage.slot_time import SlotTime
from optuna_mn._stack import call_out


@dataclasses.dataclass
class ScheduledTrial:
    """A trial that has started and not ended. It may be waiting for workers."""

    running: RunningTrial
    seconds_run: float = 0.0
    """Seconds that the trial ran before it grew. They count towards `trial_timeout`."""
    steps: int = 0
    """How often it has asked whether to prune."""
    hosts: list[str] = dataclasses.field(default_factory=list)
    """Where it is running. It has none while it waits."""
    placed_at: float = 0.0

    def grows_to(self, most: int) -> int:
        """`most`, or less if an earlier attempt has died after growing."""
        limit = self.running.spec.facts["system_attrs"].get(GROW_TO_ATTR)
        return min(most, limit) if isinstance(limit, int) else most


class Trials:
    """`is_interrupted()` tells whether the driver has been signalled.

    `on_progress` is shown each trial that has reported or ended, and whether it was lost and will
    not be run again. `record_code` is given the id of a trial, and the checksums of its files.
    """

    def __init__(
        self,
        search: Search,
        budget: Budget,
        policy: FailurePolicy,
        progress: Progress,
        catch: Catch,
        period: Period,
        is_interrupted: Callable[[], bool],
        clock: Callable[[], float],
        on_progress: Callable[[FrozenTrial, bool], None] = lambda trial, is_given_up: None,
        record_code: Callable[[int, dict[str, str]], None] = lambda trial_id, files: None,
    ) -> None:
        self.record_code = record_code
        self.open: dict[int, ScheduledTrial] = {}
        self.has_lost_slots = False
        """Whether the search has ended for want of hosts."""
        self._on_progress = on_progress
        self._search = search
        self._budget = budget
        self._policy = policy
        self._progress = progress
        self._catch = catch
        self._is_interrupted = is_interrupted
        self._clock = clock
        self._has_announced = False
        self._slot_time = SlotTime()
        self._lifecycle = Lifecycle(search, period, None, is_interrupted, lambda _: budget.stop())

    @property
    def error(self) -> BaseException | None:
        """What has ended the search, to be raised once the open trials have finished."""
        failure, own = self._lifecycle.failure, self._lifecycle.own_error
        return failure.rebuild() if failure and own is None else own

    @property
    def may_start(self) -> bool:
        return self._budget.allows_another(self._clock()) and not self._is_interrupted()

    def wanted(self) -> float:
        """How many more trials may start for now."""
        room = self._lifecycle.room() if self.may_start and not self._policy.is_in_doubt else 0
        if room is None:
            self.stop()
        elif room == 0:
            self.count_wait()
        return min(room or 0, self._budget.trials_left)

    def count_wait(self) -> None:
        self._budget.count_wait()

    def stop(self, error: BaseException | None = None) -> None:
        self._budget.stop()
        if error is not None:
            self._lifecycle.fail(error)

    def stop_search(self) -> None:
        """An objective has called ``study.stop()``."""
        self._search.stop()
        self.stop()

    def announce_ending(self) -> None:
        """Once an error has ended the search, say once which trials it still waits for."""
        if not self._has_announced and (ending := self._lifecycle.ending):
            self._has_announced = True
            ending.announce(self.open)

    def give_up(self, error: Exception) -> None:
        """End the search while no trial runs. Those that wait for slots are left to the next."""
        self.stop(error)
        self.has_lost_slots = True
        failure = Failure.of(error, None, interrupted=True)
        for trial in list(self.open.values()):
            self.finish(trial, Finished(Failed(failure)))

    def start(self) -> ScheduledTrial | None:
        """Start a trial that is `wanted`, unless the search has stopped or is in doubt now."""
        if not self.may_start or self._policy.is_in_doubt:
            return None
        if not (running := self._lifecycle.start()):
            return None
        self._budget.count_start()
        self._policy.tell(events.Started(running.spec.number))
        trial = self.open[running.spec.number] = ScheduledTrial(running)
        return trial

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

    def place(
        self, trial: ScheduledTrial, slots: Slots, startup: tuple[float, float] | None, logs: str
    ) -> RunningTrial:
        """Record that the trial runs on `slots` from now on, and describe it as it now is."""
        running, trial.hosts, trial.placed_at = trial.running, hosts_of(slots), self._clock()
        self._lifecycle.place(running, slots, startup, logs)
        spec = trial_calls.spec_of(running.trial, running.spec.checkpoint_dir)
        trial.running = dataclasses.replace(running, spec=spec)
        return trial.running

    def unplace(self, trial: ScheduledTrial) -> None:
        trial.hosts = []
        self._lifecycle.unplace(trial.running)

    def expect(self, trial: ScheduledTrial, outcome: Outcome, reports: Mapping[int, float]) -> None:
        self._search.expect(trial.running, outcome, reports)

    def count_report(self, number: int) -> None:
        trial = self.open[number]
        self._policy.tell(events.Reported(number, trial.hosts))
        self._on_progress(cast(FrozenTrial, internals.held_by(trial.running.trial)), False)

    def fail(self, trial: ScheduledTrial, error: BaseException, catch: Catch | None = None) -> None:
        """End a trial with an error that was raised in the driver."""
        failure = Failure.of(error, None, catch=self._catch if catch is None else catch)
        is_pruned = isinstance(error, optuna.TrialPruned)
        if not (is_pruned or failure.caught or trial.running.ended_elsewhere()):
            self.stop(error)
        self.finish(trial, Finished(Pruned(str(error)) if is_pruned else Failed(failure)))

    def finish(self, trial: ScheduledTrial, result: Finished | Loss) -> None:
        running, lifecycle = trial.running, self._lifecycle
        del self.open[running.spec.number]
        if not isinstance(result, Finished) and running.ended_elsewhere():
            # Its workers were killed here, which is no fault of theirs or of their host.
            result = Finished(REFUSED)
        if isinstance(result, Died):
            result = dataclasses.replace(result, failure=_retried_once(running, result.failure))
        outcome = result.outcome if isinstance(result, Finished) else Failed(result.failure)
        differing_call = result.differing_call if isinstance(result, Finished | TimedOut) else None
        if ended := lifecycle.finish(running, outcome, differing_call):
            with lifecycle.keeping_errors():
                self._slot_time.add(placements.stretches_of(ended.frozen, time.time()))
                self._progress.advance(ended.frozen.state)
                self._on_progress(ended.frozen, ended.is_given_up)
                self._count_end(trial, result, ended)
                lifecycle.call_back(ended)
        if lifecycle.failure or self._search.was_stopped:
            self.stop()

    def _count_end(self, trial: ScheduledTrial, result: Finished | Loss, ended: EndedTrial) -> None:
        policy, number, began = self._policy, trial.running.spec.number, trial.placed_at
        counts = not (ended.will_be_retried or ended.uncaught)
        if ended.frozen.state in COUNTED:
            policy.tell(events.Succeeded(number, trial.hosts))
        elif isinstance(result, Finished):
            policy.tell(events.Raised(number, counts and self._search.has_a_total, trial.hosts))
        elif isinstance(result, HostLost):
            policy.tell(events.LostWithHost(number, counts, result.failure, result.host, began))
        else:
            if not policy.state.tally.has_progress and self._search.has_progress:
                policy.tell(events.ProgressElsewhere())
            hosts = suspect_hosts(result)
            lacks_metric = isinstance(result, CommandFailed) and result.host is None
            policy.tell(events.Crashed(number, counts, result.failure, hosts, began, lacks_metric))

    def log_share(self) -> None:
        period = self._lifecycle.period
        if share := self._slot_time.share([period]):
            seconds = self._slot_time.ends[period] - period.began
            logger.info(f"{period.slots} slot(s) spent {share:.0%} of {seconds:.0f} s in trials.")


def _retried_once(running: RunningTrial, death: Failure) -> Failure:
    """Only an interrupted trial is run again, and a retry inherits the attributes."""
    if running.spec.facts["system_attrs"].get(DIED_ATTR):
        logger.warning(f"Trial {running.spec.number} is given up: its parameters died twice.")
        return dataclasses.replace(death, interrupted=False)
    attrs: dict[str, int] = {DIED_ATTR: True}
    if len(sizes := sorted({len(stretch.slots) for stretch in running.stretches})) > 1:
        attrs[GROW_TO_ATTR] = sizes[-2]
    # If the storage refuses this, it refuses the trial's end too, and that reports it.
    with contextlib.suppress(Exception):
        for key, value in attrs.items():
            running.trial.storage.set_trial_system_attr(running.spec.trial_id, key, value)
    return death
