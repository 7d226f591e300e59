"""``keep_checkpoints``: which trials' folders are no longer needed.

Only the trials whose folders are on disk compete. An old view of the study, or of the disk, is safe
to decide on: a folder goes only for better ones, which in turn go only for better ones.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import logging
import numbers
import os
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from optuna_mn._attributes import SAVED_ATTR
from optuna_mn._compat import optuna as internals
from optuna_mn._log import logger
from optuna_mn._sampling.ranking import Ranking
from optuna_mn._search.checkpoints import trial_folders
from optuna_mn._search.checkpoints.deletion import Deleter
from optuna_mn._search.trials.first_trials import is_baseline
from optuna_mn._storage import opening, retries
from optuna_mn._storage.follower import Follower
from optuna_mn._storage.rescue import Rescue


@dataclasses.dataclass(frozen=True)
class Keep:
    count: int
    warns: bool = True
    """In a job with groups, only rank 0 warns of a folder that cannot be deleted."""
    rivals_of: Callable[[FrozenTrial], Hashable] | None = None
    """With it, trials compete only with those for which it is equal."""

    @classmethod
    def checked(cls, count: Any, *, has_checkpoints: bool) -> Keep | None:
        if count is None:
            return None
        message = f"`keep_checkpoints` must be a whole number, 1 or more, or None; got {count!r}."
        if isinstance(count, bool) or not isinstance(count, numbers.Integral):
            raise TypeError(message)
        if int(count) < 1:
            raise ValueError(message)
        if not has_checkpoints:
            raise ValueError(
                "`keep_checkpoints` deletes trials' folders, so it needs `checkpoint_dir`."
            )
        return cls(int(count))


class Retention:
    """One thread uses it. `refresh` brings the study's view of other jobs' trials up to date."""

    def __init__(
        self,
        study: optuna.Study,
        checkpoint_dir: Path,
        keep: Keep,
        saved: Rescue,
        retry: retries.Retry | None,
        refresh: Callable[[], None],
    ) -> None:
        self._study = study
        self._root = checkpoint_dir
        self._saved = saved
        self._callback = opening.callback_of(internals.storage_of(study)) or retry
        self._refresh = refresh
        self._rivals_of = keep.rivals_of or (lambda trial: None)
        self._rankings: dict[Hashable, Ranking] = collections.defaultdict(
            lambda: Ranking(keep.count, study.directions)
        )
        self._follower = Follower(study)
        self._unfinished: dict[int, str | None] = {}
        """The folder that each of them names, by the trial's number."""
        self._users: collections.Counter[str | None] = collections.Counter()
        """How many unfinished trials name each folder."""
        self._finished: set[int] = set()
        self._finished_in: dict[str, list[FrozenTrial]] = collections.defaultdict(list)
        self._log_level = logging.WARNING if keep.warns else logging.DEBUG
        self._deleter = Deleter(self._log_level)
        self._has_warned = False

    def sweep(self, running_here: Collection[FrozenTrial] = ()) -> None:
        """Start deleting what is no longer needed. No error here costs a trial.

        Another job may have taken a trial in `running_here` for lost, and finished its retry.
        """
        try:
            unneeded = self._unneeded(running_here, saved=[])
            if any(t.state == TrialState.FAIL for f in unneeded for t in self._finished_in[f]):
                # A saved result's file goes after the result is stored, so files are read first.
                saved = self._saved.files()
                self._refresh()
                unneeded &= self._unneeded(running_here, saved)
            for folder in sorted(unneeded):
                self._deleter.delete(self._root / folder)
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                logger.log(self._log_level, f"No checkpoint folder is deleted for now: {error}")

    def finish(self) -> None:
        """Sweep with what other jobs have finished, and wait until the folders are gone."""
        self._refresh()
        self.sweep()
        self._deleter.wait()

    def _unneeded(self, running_here: Collection[FrozenTrial], saved: Sequence[Path]) -> set[str]:
        parents = trial_folders.study_folders(self._study)
        for trial in self._follower.news():
            self._take_in(trial)
        folders = filter(self._finished_in.__contains__, self._on_disk(parents))
        on_disk = {folder: self._finished_in[folder] for folder in folders}
        rivals = collections.defaultdict(list)
        for trial in itertools.chain(*on_disk.values()):
            rivals[self._rivals_of(trial)].append(trial)
        kept = {n for key, trials in rivals.items() for n in self._rankings[key].best_of(trials)}
        with contextlib.suppress(ValueError):
            if len(self._study.directions) == 1:
                # Among equal trials, storages differ in which they call the best.
                kept.add(self._study.best_trial.number)
        return {
            folder
            for folder, trials in on_disk.items()
            if not self._is_in_use(folder, running_here)
            if not any(trial.number in kept or is_baseline(trial) for trial in trials)
            if not self._awaits_retry(trials) and not self._awaits_result(trials, saved)
        }

    def _take_in(self, trial: FrozenTrial) -> None:
        if trial.number in self._finished:
            return
        folder = trial_folders.folder_of(trial)
        if trial.number in self._unfinished:
            self._users[self._unfinished.pop(trial.number)] -= 1
        if trial.state.is_finished():
            self._finished.add(trial.number)
            if folder:
                self._finished_in[folder].append(trial)
        else:
            self._unfinished[trial.number] = folder
            self._users[folder] += 1

    def _is_in_use(self, folder: str, running_here: Collection[FrozenTrial]) -> bool:
        # A trial that has just started may not have stored its folder yet.
        owner = int(folder.rpartition("-")[2])
        if self._users[folder] or owner in self._unfinished:
            return True
        return any(t.number == owner or trial_folders.folder_of(t) == folder for t in running_here)

    def _on_disk(self, parents: Sequence[str]) -> Iterator[str]:
        for parent in parents:
            with contextlib.suppress(FileNotFoundError):
                yield from (f"{parent}/{name}" for name in os.listdir(self._root / parent))

    def _awaits_retry(self, trials: Sequence[FrozenTrial]) -> bool:
        """`trials` are the finished ones that share a folder."""
        settled = retries.retried_numbers(trials) | {t.system_attrs.get(SAVED_ATTR) for t in trials}
        lost = (t for t in trials if retries.was_lost(t) and t.number not in settled)
        return any(map(self._would_retry, lost))

    def _would_retry(self, lost: FrozenTrial) -> bool:
        """Without a callback that is known here, a later job may still do it."""
        callback = self._callback
        if isinstance(callback, retries.Retry):
            return callback.allows(lost)
        if callback is None or not retries.only_retries(callback):
            return True
        return retries.retry_from(callback, lost) is not None

    def _awaits_result(self, trials: Sequence[FrozenTrial], saved: Sequence[Path]) -> bool:
        return any(
            path.stem.endswith(f"-{trial.number}") and self._saved.is_of(path, trial)
            for path in saved
            for trial in trials
        )
