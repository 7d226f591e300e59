"""The real study, in a process that opens the database: starting trials and storing their ends."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import functools
import math
import threading
import time
import uuid
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol, cast

import optuna
from optuna.exceptions import UpdateFinishedTrialError
from optuna.samplers import BaseSampler, BruteForceSampler, GridSampler, QMCSampler
from optuna.storages import BaseStorage, RDBStorage
from optuna.trial import FrozenTrial, Trial, TrialState

from optuna_mn._attributes import FAILURE_ATTR, FIXED_PARAMS_ATTR, HELD_ATTR, LOGS_ATTR, SAVED_ATTR
from optuna_mn._compat import optuna as internals
from optuna_mn._failure import LAPSED, Failure
from optuna_mn._log import logger
from optuna_mn._outcome import Completed, Failed, Outcome, Pruned
from optuna_mn._sampling import exhaustive
from optuna_mn._search.checkpoints import trial_folders
from optuna_mn._search.checkpoints.retention import Keep, Retention
from optuna_mn._search.code.versions import CodeVersions
from optuna_mn._search.trials import adapting, external_stop
from optuna_mn._search.trials.pending import Arrival, PendingEnd, as_ended, state_and_values
from optuna_mn._search.trials.recovery import Recovery
from optuna_mn._search.trials.trial_counts import TrialCounts
from optuna_mn._stack import call_out
from optuna_mn._storage import opening, rescue, retries
from optuna_mn._storage.folders import study_folder
from optuna_mn._storage.values import advise_on_choices
from optuna_mn._storage.write_behind.buffer import Buffer
from optuna_mn.exceptions import DatabaseOutageError

RECORD_TIME = 2.5
"""The seconds for which a process that is about to end waits for the database."""
SAVE_AFTER = 1.0
"""The seconds after its arrival at which a result that is not stored is saved to a file."""
COUNTED = (TrialState.COMPLETE, TrialState.PRUNED)
_LOOK_EVERY = 5.0
_STARTED = (*COUNTED, TrialState.FAIL, TrialState.RUNNING)
_LAPSED = Failure(
    rank=None,
    host=None,
    type=LAPSED,
    message="The trial's heartbeat stopped: its job was killed, or lost the database.",
    interrupted=True,
)


class RecordedJob(Protocol):
    """The call of ``optimize`` that uses a store, as `_jobs/` records it in the study."""

    @property
    def key(self) -> str: ...

    def is_told_to_stop(self) -> bool: ...

    def is_running(self, key: str) -> bool:
        """Whether the job with this key has neither left nor been seen to lapse."""


class TrialStore:
    """One thread starts and finishes trials, any number at once. Any thread may abandon them."""

    def __init__(
        self,
        study: optuna.Study,
        checkpoint_dir: Path | None = None,
        *,
        may_reseed: bool = False,
        retry: retries.Retry | None = None,
        keep: Keep | None = None,
    ) -> None:
        self.study = study
        self._study_id = internals.study_id(study)
        self._checkpoint_dir = checkpoint_dir
        self._may_reseed = may_reseed
        self._retry, self._keep = retry, keep
        self.only: Callable[[FrozenTrial], bool] | None = None
        """If it is set, no new trial is made, and only the waiting ones that it accepts start."""
        self._vetted_sampler: BaseSampler | None = None
        self._own_trials = 0
        self._original = internals.storage_of(study)
        self.buffer: Buffer | None = None
        """During ``optimize``, it stands in for a database or a journal."""
        self.job: RecordedJob | None = None
        self._open: dict[int, PendingEnd] = {}
        self._checked_at = -math.inf
        self.code = CodeVersions(study)
        self._counts = TrialCounts(study)
        self._saved = rescue.Rescue(study.study_name, checkpoint_dir)
        self._recovery = Recovery(study, self._saved, retry)
        self._retention = None
        if keep and checkpoint_dir:
            refresh = functools.partial(self.try_refresh, patience=5.0)
            self._retention = Retention(study, checkpoint_dir, keep, self._saved, retry, refresh)
        self._home = opening.home_of(study)
        self.kind = opening.kind_of(study)
        self.address = opening.address_of(study)
        self._lasts = self.kind not in opening.IN_MEMORY
        self.is_exhausted = False
        """Whether the sampler has found every point of its search space finished or running."""
        opening.guard(self._original)

    def for_enqueued(
        self,
        study: optuna.Study,
        only: Callable[[FrozenTrial], bool],
        rivals_of: Callable[[FrozenTrial], Hashable],
    ) -> TrialStore:
        """A store with these settings for another study, which runs `only` some waiting trials."""
        keep = self._keep and dataclasses.replace(self._keep, count=1, rivals_of=rivals_of)
        store = TrialStore(study, self._checkpoint_dir, retry=self._retry, keep=keep)
        store.only, store.code = only, CodeVersions(study, self.code)
        return store

    @property
    def search_name(self) -> str:
        """The study's name, or for the runs of ``confirm`` that of their search."""
        name = self.study.study_name
        return name.removesuffix(opening.CONFIRM_SUFFIX) if self.only else name

    @property
    def _storage(self) -> BaseStorage:
        return internals.storage_of(self.study)

    def forward(self, method: str, *args: Any) -> Any:
        """Call a method of the study's storage on behalf of a snapshot."""
        storage = self._storage
        if method == "create_new_trial" and args[0] == self._study_id and args[1] is not None:
            trial_id = opening.in_bounded_time(storage, lambda: self._add(args[1]))
            self.count_as_own(args[1])
            return trial_id
        return opening.in_bounded_time(storage, lambda: getattr(storage, method)(*args))

    def _add(self, trial: FrozenTrial) -> int:
        """Optuna's own storage would add it twice, if a server's reply to the commit were lost."""
        storage = self._storage
        # A subclass may override the method, and is then owed the call.
        if opening.server_of(storage) and type(internals.uncached(storage)) is RDBStorage:
            from optuna_mn._storage.write_behind.orm import OrmBackend

            return OrmBackend(storage, self._study_id, self.study.study_name).add_unbuffered(trial)
        return storage.create_new_trial(self._study_id, trial)

    def log_folder(self) -> str:
        """A name that no other study has, not even a copy, or one that took this one's place."""
        key = f"{LOGS_ATTR}:{self._home}"
        if (token := self.forward("get_study_system_attrs", self._study_id).get(key)) is None:
            self.forward("set_study_system_attr", self._study_id, key, token := uuid.uuid4().hex)
        return study_folder(self.study.study_name, token)

    def count_as_own(self, trial: FrozenTrial | None = None) -> None:
        """Note a trial that this process asked for or added, which is no reason to reseed."""
        self._own_trials += trial is None or trial.state != TrialState.WAITING

    @contextlib.contextmanager
    def optimizing(self) -> Iterator[None]:
        """Put the storage behind a buffer, and add what earlier jobs could not store."""
        with contextlib.ExitStack() as undo:
            undo.enter_context(internals.optimizing(self.study))
            # The study outlives this call, and must not keep its objective alive through the job.
            undo.callback(setattr, self, "job", None)
            undo.callback(self._forget_open_trials)
            self._original, self._checked_at = self._storage, -math.inf
            self.is_exhausted = False
            if self.kind in ("sqlite", "server", "journal"):
                buffer = Buffer(self.study, self._saved)
                undo.callback(buffer.close)
                buffer.open()
                self._counts.follow(buffer)
                self.buffer = buffer
                undo.callback(setattr, self, "buffer", None)
                internals.set_storage(self.study, buffer)
                undo.callback(internals.set_storage, self.study, self._original)
            if self._lasts:
                self._recovery.add_saved()
                self._recovery.queue_missing_retries()
            if self._retention:
                undo.callback(self._retention.finish)
                self._retention.sweep()
            yield

    def delete_checkpoints(self) -> None:
        """Start deleting the folders that `keep_checkpoints` no longer keeps."""
        if self._retention:
            running = (opened.trial for opened in self._open.values() if opened.trial)
            self._retention.sweep([cast(FrozenTrial, internals.held_by(t)) for t in running])

    def refresh(self) -> None:
        if self.buffer is not None:
            self.buffer.refresh()

    def try_refresh(self, patience: float) -> None:
        if self.buffer is not None:
            self.buffer.try_refresh(patience)

    def flush(self) -> None:
        if self.buffer is not None:
            self.buffer.flush()

    def count_done(self) -> int:
        return self._counts.count(COUNTED)

    def count(self, of_this_job: Collection[int]) -> tuple[int, int]:
        """How many trials are complete or pruned, and how many more will end or lapse."""
        running = self._counts.unfinished(TrialState.RUNNING)
        ours = sum(trial.number in of_this_job for trial in running)
        return self.count_done(), ours + self.count_elsewhere(of_this_job)

    def count_elsewhere(self, of_this_job: Collection[int]) -> int:
        """How many trials of other jobs will end or lapse."""
        running = self._counts.count_with_heartbeats(self._counts.elsewhere(of_this_job))
        return running + len(self.held_retries())

    def held_retries(self) -> dict[int, str]:
        """The retries whose earlier workers may still be saving, each with their job's key."""
        ahead = map(self._storage.get_trial, self._counts.waiting_ahead() if self.buffer else ())
        return {trial.number: key for trial in ahead if (key := self._holder_of(trial))}

    def _holder_of(self, retry: FrozenTrial) -> str | None:
        key = retry.system_attrs.get(HELD_ATTR)
        return key if key and self.job and self.job.is_running(key) else None

    def _may_start(self, waiting: FrozenTrial) -> bool:
        return not self._holder_of(waiting) and (self.only is None or self.only(waiting))

    def points_left(self) -> float:
        """How many trials can start before an exhaustive sampler may repeat a point."""
        left = 0 if self.is_exhausted or self.only else exhaustive.points_left(self.study)
        if left == math.inf:
            return left
        waiting = list(filter(self._may_start, self._counts.unfinished(TrialState.WAITING)))
        # As in Optuna, enqueued trials do not outlast the sampler's stop. Retries do.
        is_owed = not self.is_exhausted or retries.retried_numbers(waiting)
        return left + (len(waiting) if is_owed else 0)

    def has_progress(self) -> bool:
        """Whether any trial of the study has reported, completed or been pruned."""
        if self.count_done():
            return True
        return any(trial.intermediate_values for trial in self.study.get_trials(deepcopy=False))

    def has_a_retry(self, number: int) -> bool:
        unfinished = map(self._counts.unfinished, (TrialState.WAITING, TrialState.RUNNING))
        return any(number in retries.retried_numbers(trials) for trials in unfinished)

    def ended_elsewhere(self, trial_id: int) -> FrozenTrial | None:
        """The trial as it is stored, if it runs here and someone else has ended it."""
        opened, buffer = self._open.get(trial_id), self.buffer
        return buffer.ended_as(trial_id) if opened and buffer and not opened.proposed else None

    def seen_to_beat(self, since: float) -> list[bool]:
        return self._counts.seen_to_beat(since)

    def has_running_trials(self) -> bool:
        return bool(self._counts.unfinished(TrialState.RUNNING))

    def retry_lapsed(self, of_this_job: Collection[int]) -> None:
        """Fail the trials whose heartbeat has lapsed, and have them run again."""
        interval, now = opening.interval_of(self._original), time.monotonic()
        if interval is not None and self.buffer:
            self._recovery.follow()
        if interval is None or now - self._checked_at < min(interval, _LOOK_EVERY):
            return
        # After an outage every heartbeat looks old, until its worker has got through again.
        if self.buffer and now - self.buffer.worker.recovered_at < interval + 1:
            return
        if not (foreign := self._counts.elsewhere(of_this_job)):
            return
        self._checked_at = now
        if lapsed := self._counts.lapsed(foreign):
            # Their jobs may have saved results since this one began.
            self._recovery.add_saved([foreign[trial_id] for trial_id in lapsed])
        for trial_id in lapsed:
            with contextlib.suppress(UpdateFinishedTrialError):
                self._recovery.fail(trial_id, _LAPSED)

    def claim(self) -> int | None:
        """Take a waiting trial or a new one, and return its id, for `prepare`.

        Return None if other jobs have just taken the last of those that `only` accepts.
        """
        if (trial_id := self._claim_or_create()) is None:
            return None
        self.count_as_own()
        trial, root = self._storage.get_trial(trial_id), self._checkpoint_dir
        if (
            root
            and trial.intermediate_values
            and (gone := trial_folders.missing_folder(trial, root))
        ):
            self._recovery.start_afresh(trial, gone)
            return self.claim()
        opened = self._open[trial_id] = PendingEnd()
        if self.buffer is None:
            opened.heartbeat.enter_context(internals.heartbeat_thread(self._original, trial_id))
        return trial_id

    def _claim_or_create(self) -> int | None:
        """The first half of ``ask``. The second runs the sampler, and loses the id if it raises."""
        storage = self._storage
        internals.forget_trials(self.study)

        def waiting() -> Iterator[FrozenTrial]:
            yield from map(storage.get_trial, self._counts.waiting_ahead())
            yield from storage.get_all_trials(self._study_id, False, (TrialState.WAITING,))

        for trial in filter(self._may_start, waiting()):
            with contextlib.suppress(UpdateFinishedTrialError):
                if storage.set_trial_state_values(internals.trial_id(trial), TrialState.RUNNING):
                    return internals.trial_id(trial)
        return None if self.only else storage.create_new_trial(self._study_id)

    def prepare(self, trial_id: int, *, in_turn: bool) -> tuple[Trial, Path | None]:
        """Show the trial to the sampler, and give it its checkpoint folder.

        With `in_turn`, other processes wait to start their trials until this returns.
        """
        self._reseed_if_shared()
        folder = self.assign_folder(trial_id)
        study = exhaustive.view_of(self.study) if self._is_exhaustive else self.study
        trial = self._open[trial_id].trial = call_out(Trial, study, trial_id)
        adapting.adapt(trial)
        if in_turn:
            is_enqueued = FIXED_PARAMS_ATTR in self._storage.get_trial_system_attrs(trial_id)
            if self._samples_with(QMCSampler) and not is_enqueued:
                # Its place in the sequence is a counter, which two groups would race for.
                _ = trial.relative_params
            self.flush()
        return trial, folder

    def assign_folder(self, trial_id: int) -> Path | None:
        if self._checkpoint_dir is None:
            return None
        root, frozen = self._checkpoint_dir, self._storage.get_trial(trial_id)
        return trial_folders.assign_folder(self.study, frozen, root, self._home)

    def expect(
        self, trial_id: int, outcome: Completed | Pruned, reports: Mapping[int, float]
    ) -> None:
        """From any thread: the trial's result has arrived, and must not be lost from now on."""
        if opened := self._open.get(trial_id):
            opened.arrival = Arrival(outcome, reports, time.monotonic())

    def forget_arrival(self, trial_id: int, number: int) -> None:
        """From any thread: a result that has arrived has turned out to be wrong."""
        if (opened := self._open.get(trial_id)) and opened.arrival:
            opened.arrival = None
            self._saved.discard(number)

    def save_arrivals(self, older_than: float) -> None:
        """From any thread: save the results that have waited this many seconds to be stored."""
        latest = time.monotonic() - older_than
        for opened in list(self._open.values()):
            if (arrival := opened.arrival) and not arrival.is_saved and arrival.time <= latest:
                self._save_arrival(opened)

    def finish(self, trial: Trial, outcome: Outcome) -> Outcome | None:
        """Store the trial's end, and tell the sampler.

        Return the outcome that this process stored, which is another one if the trial had been
        abandoned, or None if another worker ended the trial.
        """
        trial_id = internals.trial_id(trial)
        opened = self._open[trial_id]
        is_first = opened.decide(outcome) is outcome
        if is_first:
            try:
                self._store_end(trial_id, outcome, trial)
                opened.stored = outcome
            except UpdateFinishedTrialError:
                if not isinstance(outcome, Failed) and self._still_wants_result(trial):
                    self._recovery.add_saved([trial.number])
        if not is_first or opened.being_abandoned:
            self._abandon(trial_id, outcome, math.inf)
        self._open.pop(trial_id).heartbeat.close()
        if isinstance(opened.stored, Completed | Pruned):
            self._saved.discard(trial.number)
        elif opened.stored and (note := self._save_arrival(opened)):
            logger.warning(f"A result came too late to be stored. {note}")
        return opened.stored

    def abandon(
        self, outcome: Outcome, patience: float = math.inf, trial_id: int | None = None
    ) -> None:
        """From any thread: end one running trial, or all, without the sampler. It never raises.

        A trial whose outcome is already known keeps it. What cannot be stored within `patience`
        seconds, which all the trials share, is saved to a file. No other thread waits longer for
        the database after that, since the process is about to end.
        """
        deadline = time.monotonic() + patience
        if patience < math.inf and (buffer := self.buffer):
            buffer.worker.hurry(patience)
        self.save_arrivals(older_than=0)
        for each in list(self._open) if trial_id is None else [trial_id]:
            self._abandon(each, outcome, max(0.0, deadline - time.monotonic()))

    def abandon_after(
        self, error: BaseException, rank: int | None, trial_id: int | None = None
    ) -> None:
        """End one running trial, or all, because the sampler or the storage raised `error`."""
        if not isinstance(error, DatabaseOutageError):
            self.abandon(Failed(Failure.of(error, rank)), trial_id=trial_id)

    def abandon_anothers(
        self, trial_id: int, started: datetime.datetime | None, outcome: Outcome
    ) -> None:
        """Store the end of a trial that another process started, if this is really its database."""
        trial = self._storage.get_trial(trial_id)
        if trial.state == TrialState.RUNNING and trial.datetime_start == started:
            self._store_end(trial_id, outcome)

    def frozen(self, trial: Trial) -> FrozenTrial:
        return self._storage.get_trial(internals.trial_id(trial))

    def _abandon(self, trial_id: int, outcome: Outcome, patience: float) -> None:
        opened = self._open.get(trial_id)
        if opened is None:
            return
        if opened.being_abandoned:
            opened.being_abandoned.wait(min(patience, threading.TIMEOUT_MAX))
            return
        done = opened.being_abandoned = threading.Event()
        decided = opened.decide(opened.arrival.outcome if opened.arrival else outcome)
        buffer = self.buffer
        try:
            if patience < math.inf:
                # Without a buffer nothing limits the wait, and the process is about to end.
                self._save_unbuffered(trial_id, decided)
            with buffer.worker.at_most(patience) if buffer else contextlib.nullcontext():
                try:
                    self._store_end(trial_id, decided)
                except (UpdateFinishedTrialError, DatabaseOutageError):
                    raise
                except Exception:
                    # The database refused some of the trial's data, so it must not look whole.
                    if decided is outcome or buffer is None:
                        raise
                    self._store_end(trial_id, decided := outcome)
            opened.stored = decided
        except UpdateFinishedTrialError:
            pass
        except Exception as error:
            logger.error(f"The running trial's end could not be stored. {error}")
        finally:
            done.set()

    def _forget_open_trials(self) -> None:
        self.save_arrivals(older_than=0)
        while self._open:
            self._open.popitem()[1].heartbeat.close()

    def _store_end(self, trial_id: int, outcome: Outcome, to_tell: Trial | None = None) -> None:
        """With `to_tell`, go through Optuna's ``tell``, which calls the sampler."""
        failure = outcome.failure if isinstance(outcome, Failed) else None
        is_lost = failure is not None and failure.interrupted
        try:
            held = self._storage.get_trial(trial_id)
            self._storage.check_trial_is_updatable(trial_id, held.state)
            opened = self._open.get(trial_id)
            if opened and opened.arrival and isinstance(outcome, Completed):
                for step, value in opened.arrival.reports.items():
                    if held.intermediate_values.get(step) != value:
                        self._storage.set_trial_intermediate_value(trial_id, step, value)
            if failure and opened and opened.being_abandoned:
                self._hold_retry(trial_id, failure)
            if failure:
                # This goes first, since a finished trial takes no more attributes.
                self._storage.set_trial_user_attr(trial_id, FAILURE_ATTR, failure.record())
            # An exhaustive sampler would count a lost trial's point as visited.
            if to_tell is None or (is_lost and self._is_exhaustive):
                self._storage.set_trial_state_values(trial_id, *state_and_values(outcome))
            else:
                self._tell(to_tell, outcome)
        except Exception as error:
            is_moot = failure is not None and isinstance(error, UpdateFinishedTrialError)
            if not is_moot and (note := self._save_unbuffered(trial_id, outcome)):
                raise rescue.noting(error, note) from error.__cause__
            raise
        if trial := self._unbuffered(trial_id, outcome):
            self._saved.discard(trial.number, keep_result=failure is not None)
        if is_lost:
            self._recovery.retry(trial_id)

    def _hold_retry(self, trial_id: int, failure: Failure) -> None:
        """A signalled job stores a trial's end while its workers may still be saving.

        The retry inherits the attribute, and waits until the job has left or has lapsed.
        """
        job, is_in_a_driver = self.job, failure.rank is None
        may_be_saving = failure.interrupted and (failure.signum or is_in_a_driver)
        can_lapse = opening.interval_of(self._original) is not None
        if may_be_saving and can_lapse and job and job.is_running(job.key):
            self._storage.set_trial_system_attr(trial_id, HELD_ATTR, job.key)

    def _tell(self, trial: Trial, outcome: Outcome) -> None:
        state, values = state_and_values(outcome)
        is_view = trial.study is not self.study
        if is_view:
            # The sampler stops once every point is done, and a stale view would miss that.
            self.try_refresh(patience=1.0)
        try:
            # As in Optuna's own loop. The public `tell` ends by making a deep copy of the trial.
            call_out(internals.tell, trial.study, trial, values, state, skip_if_finished=True)
        except TypeError as error:
            for name, distribution in trial.distributions.items():
                advise_on_choices(error, name, getattr(distribution, "choices", ()))
            raise
        if is_view:
            self.is_exhausted = internals.was_stopped(trial.study)

    def _unbuffered(self, trial_id: int, outcome: Outcome) -> Trial | None:
        """The trial, if no buffer would save it, and `outcome` is the end that counts for it."""
        opened = self._open.get(trial_id)
        if self.buffer is None and self._lasts and opened and opened.proposed[0] is outcome:
            return opened.trial
        return None

    def _save_unbuffered(self, trial_id: int, outcome: Outcome) -> str | None:
        """Save Optuna's own copy of the trial to a file, and say where."""
        if (running := self._unbuffered(trial_id, outcome)) is None:
            return None
        return self._saved.save(
            as_ended(cast(FrozenTrial, internals.held_by(running)), outcome, {})
        )

    def _save_arrival(self, opened: PendingEnd) -> str | None:
        """Save the result that has arrived, if there is one, and say where."""
        arrival, trial, buffer = opened.arrival, opened.trial, self.buffer
        if not (arrival and trial and self._lasts):
            return None
        arrival.is_saved = True
        held = buffer.get_trial(internals.trial_id(trial)) if buffer else internals.held_by(trial)
        ended = as_ended(cast(FrozenTrial, held), arrival.outcome, arrival.reports)
        note = self._saved.save(ended, is_final=False)
        # The other thread may have stored it meanwhile, and found no file to discard.
        if isinstance(opened.stored, Completed | Pruned):
            self._saved.discard(ended.number)
        return note

    def _still_wants_result(self, trial: Trial) -> bool:
        """Whether to keep a result that came after someone else had ended the trial.

        It is kept if the trial was taken for lost, was given a saved result, or was stopped.
        """
        if not self._lasts:
            return False
        self.refresh()
        retried = retries.retried_numbers(self.study.get_trials(deepcopy=False))
        row = self.frozen(trial)
        was_lost = trial.number in retried or retries.was_lost(row)
        return was_lost or SAVED_ATTR in row.system_attrs or bool(external_stop.stop_note(row))

    def _reseed_if_shared(self) -> None:
        """Reseed the sampler if others have added trials, whose points its seed may repeat."""
        sampler = self.study.sampler
        if self._may_reseed and sampler is not self._vetted_sampler:
            self._vetted_sampler = sampler
            if self._counts.count(_STARTED) > self._own_trials:
                sampler.reseed_rng()

    @property
    def _is_exhaustive(self) -> bool:
        return self._samples_with(GridSampler, BruteForceSampler)

    def _samples_with(self, *kinds: type[BaseSampler]) -> bool:
        """Whether the sampler is of one of these kinds, or wraps one that is."""
        sampler = self.study.sampler
        return any(isinstance(part, kinds) for part in (sampler, *vars(sampler).values()))
