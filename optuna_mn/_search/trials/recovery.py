"""Making up for what a job could not store: its results, and the retries of its lost trials."""

from __future__ import annotations

import copy
import datetime
from collections.abc import Collection, Sequence
from pathlib import Path

import optuna
from optuna.exceptions import UpdateFinishedTrialError
from optuna.trial import FrozenTrial, TrialState

from optuna_mn._attributes import FAILURE_ATTR, HISTORY_ATTR, SAVED_ATTR, SECOND_RESULT_ATTR
from optuna_mn._compat import optuna as internals
from optuna_mn._failure import Failure
from optuna_mn._log import logger
from optuna_mn._search.trials.lost_lines import LostLines, has_all_of, on_its_own
from optuna_mn._storage import opening, rescue, retries
from optuna_mn._storage.follower import Follower
from optuna_mn._storage.write_behind.backend import Backend
from optuna_mn._storage.write_behind.buffer import Buffer
from optuna_mn._storage.write_behind.commands import End, Write, writes_of
from optuna_mn.exceptions import DatabaseOutageError

_RESULTS = (TrialState.COMPLETE, TrialState.PRUNED)

# The failures that are the database's fault. Release 0.1.0 called an outage "Outage".
_OF_THE_DATABASE = ("Outage", "DatabaseOutageError", "StorageInternalError")
_CUT_SHORT = Failure(
    None, None, "DatabaseOutageError", "The job lost the database in mid-trial.", interrupted=True
)
_ADDED, _PRESENT = "was added to the study", "is in the study already"
_NOT_NEEDED = Failure(None, None, "RetryNotNeeded", "The lost trial's result has been added.")


class Recovery:
    """Every step may be cut short and repeated, and several jobs may take it at once."""

    def __init__(
        self, study: optuna.Study, saved: rescue.Rescue, retry: retries.Retry | None = None
    ) -> None:
        """`retry` serves for a storage that has no callback of its own for lost trials."""
        self._study = study
        self._study_id = internals.study_id(study)
        self._saved = saved
        self._callback = opening.callback_of(internals.storage_of(study)) or retry
        self._warned_of: set[Path] = set()
        self._follower = Follower(study)
        self._lost_lines = LostLines.watching(study, saved)

    def fail(self, trial_id: int, failure: Failure) -> None:
        """End a trial whose worker is gone, and have it run again if it was interrupted."""
        self._store_failure(trial_id, failure)
        if failure.interrupted:
            self.retry(trial_id)

    def retry(self, trial_id: int) -> None:
        """Call the storage's callback for a lost trial, which has been marked as failed."""
        if self._callback is None:
            return
        lost = copy.deepcopy(internals.storage_of(self._study).get_trial(trial_id))
        lost.user_attrs.pop(FAILURE_ATTR, None)
        if not retries.only_retries(self._callback):
            self._callback(self._study, lost)
        elif retry := retries.retry_from(self._callback, lost):
            self._add_once(retry, HISTORY_ATTR)

    def start_afresh(self, retry: FrozenTrial, gone: Path) -> None:
        """Replace a retry that has nothing to resume from, since no report can be deleted."""
        message = (
            f"The checkpoint folder of trial {retry.number}, {gone}, is missing, so its training "
            "and its curve start afresh. Keep `checkpoint_dir` on a disk that every job sees."
        )
        logger.warning(message)
        # This counts as an attempt with no new step, or a disk that is always lost would never end.
        if not isinstance(callback := self._callback, retries.Retry):
            callback = retries.Retry(retries.DEFAULT_MAX_RETRIES)
        if fresh := retries.retry_from(callback, retries.untrained(retry)):
            self._add_once(fresh, HISTORY_ATTR)
        failure = Failure(None, None, "CheckpointMissing", message, interrupted=True)
        self._store_failure(internals.trial_id(retry), failure)

    def queue_missing_retries(self) -> None:
        """A job may have been killed between storing a failure and storing its retry."""
        if self._callback is None or not retries.only_retries(self._callback):
            return
        trials = self._trials()
        results = {trial.system_attrs.get(SAVED_ATTR) for trial in trials}
        for lost in retries.lacking_a_retry(trials, self._callback):
            if lost.number not in results:
                self.retry(internals.trial_id(lost))

    def follow(self) -> None:
        """Queue the retry of a trial that another job has just failed, before a new one starts."""
        news = self._follower.news()
        retried = retries.retried_numbers(news)
        if any(retries.was_lost(trial) and trial.number not in retried for trial in news):
            self.queue_missing_retries()

    def add_saved(self, numbers: Collection[int] | None = None) -> None:
        """Add the study's saved trials, or only those with these numbers."""
        for path in self._saved.files():
            if numbers is not None and not any(path.stem.endswith(f"-{n}") for n in numbers):
                continue
            try:
                with rescue.opened(path) as file:
                    if file is not None:
                        self._add(path, *file)
            except DatabaseOutageError:
                raise
            except Exception as error:
                if path not in self._warned_of:
                    self._warned_of.add(path)
                    logger.warning(f"The saved trial {path} is left alone: {error}")

    def _add(self, path: Path, saved: FrozenTrial, origin: str | None) -> None:
        lost_lines = self._lost_lines if origin == self._saved.origin else None
        try:
            did = self._add_now(path, saved, lost_lines)
        except UpdateFinishedTrialError:
            # Its heartbeat has lapsed just now.
            did = self._add_now(path, saved, lost_lines)
        rescue.remove(path)
        logger.warning(f"Trial {saved.number}, saved in {path}, {did}. The file is deleted.")

    def _add_now(self, path: Path, saved: FrozenTrial, lost_lines: LostLines | None) -> str:
        """Say what was done. There are `lost_lines` if the file is known to be this journal's."""
        if lost_lines:
            lost_lines.renew()
        if isinstance(storage := internals.storage_of(self._study), Buffer):
            storage.refresh()
        row = next((trial for trial in self._trials() if trial.number == saved.number), None)
        if row is None or not self._saved.is_of(path, row):
            mismatch = "no trial of this study has its number and its start time."
        elif not has_all_of(saved.params, row.params):
            mismatch = f"its parameters are not those of this study's trial {row.number}."
        else:
            self._check_values(saved)
            return _ADDED if self._add_to(row, saved) else _PRESENT
        if lost_lines is None:
            raise ValueError(mismatch)
        self._check_values(saved)
        if saved.state == TrialState.FAIL:
            return "has no result, and the journal has lost its start"
        if earlier := lost_lines.earlier_attempt(saved):
            return _ADDED if self._add_to(earlier, on_its_own(saved, earlier.number)) else _PRESENT
        if (number := lost_lines.add(saved)) is None:
            return _PRESENT
        return f"{_ADDED} as trial {number}, since the journal had lost its start"

    def _check_values(self, saved: FrozenTrial) -> None:
        n_values = len(saved.values or ())
        if (n_values or saved.state == TrialState.COMPLETE) and n_values != len(
            self._study.directions
        ):
            raise ValueError(f"it has {n_values} values, which is not one for each objective.")

    def _add_to(self, row: FrozenTrial, saved: FrozenTrial) -> bool:
        """Return whether the study lacked the trial."""
        if row.state == TrialState.RUNNING:
            self._finish(row, saved)
            return True
        if saved.state == TrialState.FAIL:
            return False
        # The job that has failed the trial may be about to queue its retry.
        self.queue_missing_retries()
        attempts = _attempts_of(row, trials := self._trials())
        is_new = not any(_holds_result(t, saved) for t in trials if t.number > row.number)
        if done := next((t for t in attempts if t.state in _RESULTS), None):
            if is_new and done.values != saved.values:
                self._keep_aside(saved, done)
            return False
        result = copy.copy(saved)
        result.system_attrs = saved.system_attrs | {SAVED_ATTR: row.number}
        # The row is closed for good, so an unfinished retry takes the result in its place.
        if (retry := next((t for t in attempts if not t.state.is_finished()), None)) is None:
            result.datetime_start = row.datetime_start
            result.datetime_complete = _end_time(row, saved)
            return is_new and self._add_once(result, SAVED_ATTR)
        retry_id = internals.trial_id(retry)
        if retry.state == TrialState.WAITING:
            internals.storage_of(self._study).set_trial_state_values(retry_id, TrialState.RUNNING)
        if is_new:
            result.system_attrs.pop(HISTORY_ATTR, None)
            self._end(retry_id, writes_of(result, retry_id), End(saved.state, saved.values))
        else:
            self.fail(retry_id, _NOT_NEEDED)
        return is_new

    def _keep_aside(self, saved: FrozenTrial, done: FrozenTrial) -> None:
        """A second result of one trial must not count towards the total, nor be thrown away."""
        key = f"{SECOND_RESULT_ATTR}:{saved.number}"
        if isinstance(storage := internals.storage_of(self._study), Buffer):
            # It must not wait in the buffer, since the file with its only copy is deleted next.
            write = Write(None, "system", key, saved.values)
            storage.call(lambda: storage.backend.store_study_attrs([write]))
        else:
            storage.set_study_system_attr(self._study_id, key, saved.values)
        logger.warning(
            f"Trial {saved.number} came to {saved.values}, but trial {done.number} holds that "
            f"trial's end already. The values are kept in the study's system attribute {key!r}."
        )

    def _finish(self, row: FrozenTrial, saved: FrozenTrial) -> None:
        trial_id = internals.trial_id(row)
        if saved.state == TrialState.FAIL:
            record = saved.user_attrs.setdefault(FAILURE_ATTR, _CUT_SHORT.record())
            record["interrupted"] |= record["type"] in _OF_THE_DATABASE
        end = End(saved.state, saved.values, _end_time(row, saved))
        self._end(trial_id, writes_of(saved, trial_id), end)
        if retries.was_lost(saved):
            self.retry(trial_id)

    def _store_failure(self, trial_id: int, failure: Failure) -> None:
        record = Write(trial_id, "user", FAILURE_ATTR, failure.record())
        self._end(trial_id, [record], End(TrialState.FAIL, None))

    def _end(self, trial_id: int, writes: Sequence[Write], end: End) -> None:
        if isinstance(storage := internals.storage_of(self._study), Buffer):
            storage.end_with(trial_id, writes, end)
        else:
            Backend(storage, self._study_id, self._study.study_name).store(trial_id, writes, end)

    def _add_once(self, trial: FrozenTrial, unique_attr: str) -> bool:
        if isinstance(storage := internals.storage_of(self._study), Buffer):
            return storage.add_once(trial, unique_attr)
        storage.create_new_trial(self._study_id, trial)
        return True

    def _trials(self) -> list[FrozenTrial]:
        return self._study.get_trials(deepcopy=False)


def _attempts_of(row: FrozenTrial, trials: Sequence[FrozenTrial]) -> list[FrozenTrial]:
    """The trial, its retries, and the trials that were added for their saved results."""
    retried = (t for t in trials if row.number in t.system_attrs.get(HISTORY_ATTR, ()))
    numbers = {row.number, *retries.retried_numbers([row]), *(t.number for t in retried)}
    return [
        trial
        for trial in trials
        if trial.number in numbers or trial.system_attrs.get(SAVED_ATTR) in numbers
    ]


def _end_time(row: FrozenTrial, saved: FrozenTrial) -> datetime.datetime:
    """When the file was written, unless its file system's clock is behind."""
    return max(filter(None, (row.datetime_start, saved.datetime_complete)))


def _holds_result(trial: FrozenTrial, saved: FrozenTrial) -> bool:
    if trial.system_attrs.get(SAVED_ATTR) == saved.number:
        return trial.state.is_finished()
    # The script in release 0.1.0's manual added a copy that starts and ends at the same moment.
    return (
        trial.datetime_start == trial.datetime_complete
        and (trial.state, trial.values) == (saved.state, saved.values)
        and has_all_of(trial.params, saved.params)
    )
