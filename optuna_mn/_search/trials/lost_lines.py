"""The results in lines that a journal has lost: saving them, and giving them a place again."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Callable
from typing import TypeVar

import optuna
from optuna.storages import JournalStorage
from optuna.trial import FrozenTrial, TrialState

from optuna_mn._attributes import (
    CHECKPOINT_ATTR,
    CHECKPOINT_ROOT_ATTR,
    FIRST_ATTEMPT_ATTR,
    HISTORY_ATTR,
    RESUMED_ATTR,
    SAVED_ATTR,
    SEED_ATTR,
)
from optuna_mn._compat import optuna as internals
from optuna_mn._search.trials.seeds import seed_of
from optuna_mn._storage import opening
from optuna_mn._storage.journal.file import JournalFile, ReadablePart, file_of
from optuna_mn._storage.rescue import Rescue
from optuna_mn._storage.write_behind.buffer import Buffer

T = TypeVar("T")

# These tie a trial to others by their numbers, which may now be those of quite different trials.
_OF_EARLIER_ATTEMPTS = (FIRST_ATTEMPT_ATTR, HISTORY_ATTR, RESUMED_ATTR, SAVED_ATTR)


class LostLines:
    def __init__(self, study: optuna.Study, file: JournalFile) -> None:
        self._study = study
        self._study_id = internals.study_id(study)
        self._direct = internals.storage_of(study)
        self._file = file

    @classmethod
    def watching(cls, study: optuna.Study, saved: Rescue) -> LostLines | None:
        """Have results saved once their lines are found to be lost, if this is a journal."""
        if (file := file_of(internals.storage_of(study))) is None:
            return None
        lost_lines = cls(study, file)
        # This tells the study from its copies, and from one that has taken its place.
        identity = ascii((file.first_line, opening.home_of(study), study.study_name))
        saved.origin = hashlib.sha256(identity.encode()).hexdigest()[:32]
        file.save_lost[internals.study_id(study)] = lambda: saved.save_lost(
            lost_lines._results_not_in_the_file()
        )
        return lost_lines

    def renew(self) -> None:
        """A trial must not pass for lost because this host's view of the file is old."""
        self._in_the_lock(lambda: None)

    def earlier_attempt(self, saved: FrozenTrial) -> FrozenTrial | None:
        """The latest attempt before `saved` that the journal still has."""
        history: list[int] = saved.system_attrs.get(HISTORY_ATTR, [])
        trials = self._study.get_trials(deepcopy=False)
        for trial in (trials[number] for number in reversed(history) if number < len(trials)):
            has_started = trial.state != TrialState.WAITING
            if has_started and trial.params and has_all_of(saved.params, trial.params):
                return trial
        return None

    def add(self, saved: FrozenTrial) -> int | None:
        """Add a result as a new trial, and return its number, unless the study has it."""

        def add() -> int | None:
            trials = self._direct.get_all_trials(self._study_id, deepcopy=False)
            if any(_is_copy(trial, saved) for trial in trials):
                return None
            result = on_its_own(saved, len(trials))
            if saved.datetime_start and saved.datetime_complete:
                result.datetime_complete = max(saved.datetime_start, saved.datetime_complete)
            folder = saved.system_attrs.get(CHECKPOINT_ATTR)
            if any(trial.system_attrs.get(CHECKPOINT_ATTR) == folder for trial in trials):
                # Another trial had the same number at the same time, and so the same folder.
                for key in (CHECKPOINT_ATTR, CHECKPOINT_ROOT_ATTR):
                    result.system_attrs.pop(key, None)
            self._direct.create_new_trial(self._study_id, result)
            return result.number

        number = self._in_the_lock(add)
        if isinstance(storage := internals.storage_of(self._study), Buffer):
            storage.refresh()
        return number

    def _in_the_lock(self, function: Callable[[], T]) -> T:
        if isinstance(storage := internals.storage_of(self._study), Buffer):
            return storage.call(lambda: self._file.exclusively(function))
        return self._file.exclusively(function)

    def _results_not_in_the_file(self) -> list[FrozenTrial]:
        """They include other jobs' results, since those jobs may have ended."""
        results = (TrialState.COMPLETE, TrialState.PRUNED)
        stored: dict[int, FrozenTrial] = {}
        with contextlib.suppress(OSError, KeyError):
            now = JournalStorage(ReadablePart(self._file.path))
            stored = {t.number: t for t in now.get_all_trials(self._study_id, False, results)}
        known = self._direct.get_all_trials(self._study_id, False, results)
        return [trial for trial in known if stored.get(trial.number) != trial]


def on_its_own(saved: FrozenTrial, number: int) -> FrozenTrial:
    """A copy under another number, which keeps its seed and names no other trial."""
    copied, attrs = internals.copy_of(saved), saved.system_attrs
    copied.number = number
    copied.system_attrs = {key: attrs[key] for key in attrs if key not in _OF_EARLIER_ATTEMPTS}
    copied.system_attrs[SEED_ATTR] = seed_of(saved.number, attrs)
    return copied


def has_all_of(params: dict[str, object], others: dict[str, object]) -> bool:
    """It compares texts, so that NaN equals itself."""
    return all(json.dumps(params.get(name)) == json.dumps(each) for name, each in others.items())


def _is_copy(trial: FrozenTrial, saved: FrozenTrial) -> bool:
    """If only its first line was overwritten, by another trial's, it has that trial's start."""
    return (
        (trial.datetime_start == saved.datetime_start or trial.number == saved.number)
        and (trial.state, trial.values) == (saved.state, saved.values)
        and has_all_of(trial.params, saved.params)
    )
