"""The real study, on a rank that opens the database: starting trials and storing their ends."""

from __future__ import annotations

import contextlib
import copy
import datetime
import math
import threading
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, TypeVar

import optuna
from optuna.exceptions import UpdateFinishedTrialError
from optuna.samplers import BaseSampler, BruteForceSampler, GridSampler, QMCSampler
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, Trial, TrialState

from optuna_mn._failure import FAILURE_ATTR, Failure
from optuna_mn._log import logger
from optuna_mn._storage import checkpoints, internals, opening
from optuna_mn._storage.buffer import Buffer
from optuna_mn._verdict import Verdict

T = TypeVar("T")

COUNTED = (TrialState.COMPLETE, TrialState.PRUNED)
_STARTED = (*COUNTED, TrialState.FAIL, TrialState.RUNNING)
_LAPSED = Failure(
    rank=None,
    host=None,
    type="HeartbeatLapsed",
    message="The trial's heartbeat stopped: its job was killed, or lost the database.",
    interrupted=True,
)


class LiveStudy:
    def __init__(
        self, study: optuna.Study, checkpoint_dir: Path | None = None, *, may_reseed: bool = False
    ) -> None:
        self.study = study
        self._study_id = internals.study_id(study)
        self._checkpoint_dir = checkpoint_dir
        self._may_reseed = may_reseed
        self._vetted_sampler: BaseSampler | None = None
        self._own_trials = 0
        self._original = internals.storage_of(study)
        self._buffer: Buffer | None = None
        self._running: int | None = None
        self._beating = contextlib.ExitStack()
        self._ending = threading.RLock()
        self._checked_at = -math.inf

    @property
    def _storage(self) -> BaseStorage:
        return internals.storage_of(self.study)

    def count_as_own(self, trial: FrozenTrial | None = None) -> None:
        """Note a trial that this process asked for or added, which is no reason to reseed."""
        self._own_trials += trial is None or trial.state != TrialState.WAITING

    @contextlib.contextmanager
    def optimizing(self) -> Iterator[None]:
        """Put the storage behind a buffer, and leave the study as it was found."""
        with contextlib.ExitStack() as undo:
            undo.enter_context(internals.optimizing(self.study))
            undo.callback(self._beating.close)
            self._original, self._running, self._checked_at = self._storage, None, -math.inf
            if opening.kind_of(self.study) in ("sqlite", "server", "journal"):
                buffer = Buffer(self.study, self._checkpoint_dir)
                undo.callback(buffer.close)
                buffer.open()
                self._buffer = buffer
                undo.callback(setattr, self, "_buffer", None)
                internals.set_storage(self.study, buffer)
                undo.callback(internals.set_storage, self.study, self._original)
            yield

    def refresh(self) -> None:
        if self._buffer is not None:
            self._buffer.refresh()

    def try_refresh(self, patience: float) -> None:
        if self._buffer is not None:
            self._buffer.try_refresh(patience)

    def flush(self) -> None:
        if self._buffer is not None:
            self._buffer.flush()

    def count(self, of_this_job: Collection[int]) -> tuple[int, int]:
        """How many trials are complete or pruned, and how many more will end or lapse."""
        trials = self._trials((*COUNTED, TrialState.RUNNING))
        running = [trial for trial in trials if trial.state == TrialState.RUNNING]
        foreign = [internals.trial_id(t) for t in running if t.number not in of_this_job]
        expected = len(running) - len(foreign)
        if foreign and (buffer := self._buffer):
            expected += len(buffer.call(lambda: buffer.backend.with_heartbeats(foreign)))
        return len(trials) - len(running), expected

    def retry_lapsed(self, of_this_job: Collection[int]) -> None:
        """Fail the trials whose heartbeat has lapsed, and have them run again."""
        interval, now = internals.heartbeat_interval(self._original), time.monotonic()
        if interval is None or now - self._checked_at < min(interval, 5.0):
            return
        # After an outage every heartbeat looks old, until its worker has got through again.
        if self._buffer and now - self._buffer.worker.recovered_at < interval + 1:
            return
        running = self._trials((TrialState.RUNNING,))
        foreign = {internals.trial_id(t) for t in running if t.number not in of_this_job}
        if not foreign:
            return
        self._checked_at = now
        stale = self._on_database(lambda: internals.stale_trial_ids(self._original, self._study_id))
        for trial_id in sorted(foreign.intersection(stale)):
            with contextlib.suppress(UpdateFinishedTrialError):
                self._store_end(trial_id, Verdict(_LAPSED))

    def start(self, *, in_turn: bool) -> tuple[Trial, Path | None]:
        """Start a trial. With `in_turn`, other groups wait to start theirs until this returns."""
        trial_id = self._running = internals.claim_or_create_trial(self.study)
        self.count_as_own()
        if self._buffer is None:
            self._beating.enter_context(internals.heartbeat_thread(self._original, trial_id))
        self._reseed_if_shared()
        folder = None
        if self._checkpoint_dir is not None:
            frozen = self._storage.get_trial(trial_id)
            folder = self._checkpoint_dir / checkpoints.assign_folder(self.study, frozen)
        trial = Trial(self.study, trial_id)
        if in_turn:
            is_enqueued = "fixed_params" in self._storage.get_trial_system_attrs(trial_id)
            if self._samples_with(QMCSampler) and not is_enqueued:
                # Its place in the sequence is a counter, which two groups would race for.
                _ = trial.relative_params
            self.flush()
        return trial, folder

    def finish(self, trial: Trial, value: Any, verdict: Verdict | None) -> bool:
        """Store the trial's end. Return False if it had been ended for us."""
        trial_id = internals.trial_id(trial)
        with self._ending:
            if self._running is None or self._storage.get_trial(trial_id).state.is_finished():
                ours = False
            else:
                try:
                    self._store_end(trial_id, verdict, lambda s: self.study.tell(trial, value, s))
                    ours = True
                except UpdateFinishedTrialError:
                    ours = False
            self._running = None
        self._beating.close()
        return ours

    def abandon(self, verdict: Verdict, patience: float = math.inf) -> None:
        """From any thread: store the running trial's end, without the sampler. Never raises."""
        if not self._ending.acquire(timeout=min(patience, threading.TIMEOUT_MAX)):
            return
        try:
            if self._running is None:
                return
            limit = self._buffer.worker.at_most(patience) if self._buffer else None
            with limit or contextlib.nullcontext(), contextlib.suppress(UpdateFinishedTrialError):
                self._store_end(self._running, verdict)
            self._running = None
        except Exception as error:
            logger.error(f"The running trial's end could not be stored. {error}")
        finally:
            self._ending.release()

    def abandon_anothers(
        self, trial_id: int, started: datetime.datetime | None, verdict: Verdict
    ) -> None:
        """Store the end of a trial that another rank started, if this is really its database."""
        trial = self._storage.get_trial(trial_id)
        if trial.state == TrialState.RUNNING and trial.datetime_start == started:
            self._store_end(trial_id, verdict)

    def frozen(self, trial: Trial) -> FrozenTrial:
        return self._storage.get_trial(internals.trial_id(trial))

    def _store_end(
        self,
        trial_id: int,
        verdict: Verdict | None,
        tell: Callable[[TrialState], object] | None = None,
    ) -> None:
        failure = verdict and verdict.failure
        state = (
            TrialState.FAIL if failure else TrialState.PRUNED if verdict else TrialState.COMPLETE
        )
        if failure:
            # First, since a finished trial takes no more attributes.
            self._storage.set_trial_user_attr(trial_id, FAILURE_ATTR, failure.record())
        if tell is None:
            self._storage.set_trial_state_values(trial_id, state)
        else:
            if self._samples_with(GridSampler, BruteForceSampler):
                # They stop the study once every point is done, and a stale view would miss that.
                self.try_refresh(patience=1.0)
            tell(state)
        if failure and failure.interrupted and (retry := internals.stale_callback(self._original)):
            lost = copy.deepcopy(self._storage.get_trial(trial_id))
            lost.user_attrs.pop(FAILURE_ATTR, None)
            retry(self.study, lost)

    def _reseed_if_shared(self) -> None:
        """A seed would repeat the points of whoever else has used it on this study."""
        sampler = self.study.sampler
        if self._may_reseed and sampler is not self._vetted_sampler:
            self._vetted_sampler = sampler
            if len(self._trials(_STARTED)) > self._own_trials:
                sampler.reseed_rng()

    def _trials(self, states: tuple[TrialState, ...]) -> list[FrozenTrial]:
        return self._storage.get_all_trials(self._study_id, deepcopy=False, states=states)

    def _on_database(self, function: Callable[[], T]) -> T:
        return self._buffer.call(function) if self._buffer else function()

    def _samples_with(self, *kinds: type[BaseSampler]) -> bool:
        """Whether the sampler is of one of these kinds, or wraps one that is."""
        sampler = self.study.sampler
        return any(isinstance(part, kinds) for part in (sampler, *vars(sampler).values()))
