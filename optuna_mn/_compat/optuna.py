"""Every use of a private name of Optuna's. Importing this refuses a release that lacks one."""

from __future__ import annotations

import contextlib
import copy
import reprlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.samplers import BruteForceSampler, GridSampler
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import BaseTrial, FrozenTrial, Trial

from optuna_mn._attributes import GRID_POINT_ATTR
from optuna_mn._compat import probing

__all__ = ["CONSTRAINTS_KEY", "ProgressBar", "tell"]


def _require(module: str, names: str) -> None:
    paths = (f"optuna.{module}:{name}" for name in names.split())
    probing.require("Optuna", optuna.__version__, "5.0 or 5.1", *paths)


_require("distributions", "BaseDistribution._contains")
_require("study", "Study._storage Study._study_id Study._stop_flag Study._thread_local")
_require("study", "Study._log_completed_trial")
_require("trial", "Trial._trial_id Trial._suggest Trial._fixed_params FrozenTrial._trial_id")
_require("storages", "RDBStorage._get_trials RDBStorage._get_prepared_new_trial")
_require("storages", "RDBStorage._get_stale_trial_ids JournalStorage._sync_with_backend")
_require("storages", "JournalStorage._backend JournalStorage._thread_lock")
_require("storages", "JournalStorage._replay_result")
_require("storages.journal", "JournalFileBackend._file_path JournalFileBackend._lock")
_require("storages", "_CachedStorage._backend")
_require("storages._heartbeat", "BaseHeartbeat get_heartbeat_thread")
_require("study._tell", "_check_values_are_feasible _tell_with_warning")
_require("study._constrained_optimization", "_CONSTRAINTS_KEY")
_require("progress_bar", "_ProgressBar")

# ruff: noqa: E402
from optuna.progress_bar import _ProgressBar as ProgressBar
from optuna.storages import _CachedStorage
from optuna.storages._heartbeat import BaseHeartbeat, get_heartbeat_thread
from optuna.study._constrained_optimization import _CONSTRAINTS_KEY as CONSTRAINTS_KEY
from optuna.study._tell import _check_values_are_feasible
from optuna.study._tell import _tell_with_warning as tell

# The revision of Optuna's tables that `sql.py` is written for.
_SCHEMA = "v3.2.0.a"

StaleCallback = Callable[[optuna.Study, FrozenTrial], None]


def storage_of(study: optuna.Study) -> BaseStorage:
    return study._storage


def set_storage(study: optuna.Study, storage: BaseStorage) -> None:
    study._storage = storage


def study_id(study: optuna.Study) -> int:
    return study._study_id


def trial_id(trial: Trial | FrozenTrial) -> int:
    return trial._trial_id


def copy_of(trial: FrozenTrial) -> FrozenTrial:
    """As ``copy.copy``, which takes several times as long."""
    copied = object.__new__(type(trial))
    vars(copied).update(vars(trial))
    return copied


def with_ids(trial: FrozenTrial, new_id: int, number: int) -> FrozenTrial:
    trial = copy_of(trial)
    trial._trial_id, trial.number = new_id, number
    return trial


def uncached(storage: BaseStorage) -> BaseStorage:
    return storage._backend if isinstance(storage, _CachedStorage) else storage


def held_by(trial: BaseTrial) -> BaseTrial:
    """An object with `trial`'s parameters and attributes, which does not copy them when read."""
    return trial._cached_frozen_trial if hasattr(trial, "_cached_frozen_trial") else trial


suggest = Trial._suggest
"""What each of Optuna's ``suggest_`` methods ends in."""


def set_suggest(trial: Trial, function: Callable[[str, BaseDistribution], Any]) -> None:
    vars(trial)["_suggest"] = function


def fixed_params(trial: Trial) -> dict[str, Any]:
    """The values that the trial was enqueued with."""
    return dict(trial._fixed_params)


def set_fixed_params(trial: Trial, params: dict[str, Any]) -> None:
    trial._fixed_params = params


@contextlib.contextmanager
def optimizing(study: optuna.Study) -> Iterator[None]:
    """Make ``study.stop()`` legal, as it is during Optuna's own ``optimize``."""
    if study._thread_local.in_optimize_loop:
        raise RuntimeError("`optimize` cannot be called while the study is being optimized.")
    study._stop_flag = False
    study._thread_local.in_optimize_loop = True
    try:
        yield
    finally:
        study._thread_local.in_optimize_loop = False


def with_storage(study: optuna.Study, storage: BaseStorage) -> optuna.Study:
    """A copy of the study that reads `storage`, and whose ``stop`` leaves the original alone."""
    view = copy.copy(study)
    view._storage, view._thread_local, view._stop_flag = storage, study._thread_local, False
    return view


def unfiltered(study: optuna.Study) -> optuna.Study:
    """The whole study, where `HyperbandPruner` shows a sampler only one of its brackets."""
    return study._study if hasattr(study, "_study") else study


def contains(distribution: BaseDistribution, value: Any) -> bool:
    try:
        return distribution._contains(distribution.to_internal_repr(value))
    except ValueError:
        return False


def stop(study: optuna.Study) -> None:
    """As ``study.stop()``, from any thread."""
    study._stop_flag = True


def was_stopped(study: optuna.Study) -> bool:
    return study._stop_flag


def forget_trials(study: optuna.Study) -> None:
    """Drop the list that Optuna keeps for the length of a trial."""
    study._thread_local.cached_all_trials = None


def why_unacceptable(study: optuna.Study, value: Any) -> str | None:
    """Why an objective's return value would fail its trial, if it would."""
    try:
        return _check_values_are_feasible(study, value if isinstance(value, Sequence) else [value])
    except Exception as error:
        # Optuna's check itself raises for some, such as a text with digits or a huge integer.
        return f"The value {reprlib.repr(value)} is not a number: {error}"


def grid_points_left(sampler: GridSampler, trials: Sequence[FrozenTrial]) -> int:
    _require("samplers", "GridSampler._all_grids GridSampler._same_search_space")
    attrs = (trial.system_attrs for trial in trials if GRID_POINT_ATTR in trial.system_attrs)
    taken = {
        each[GRID_POINT_ATTR] for each in attrs if sampler._same_search_space(each["search_space"])
    }
    return len(sampler._all_grids) - len(taken)


def open_branches(sampler: BruteForceSampler, trials: list[FrozenTrial]) -> int:
    """How many choices no trial has made yet. Each leads to one point or more.

    Raises:
        ValueError: If the trials are not of one search space.
    """
    _require("samplers._brute_force", "_TreeNode BruteForceSampler._populate_tree")
    from optuna.samplers._brute_force import _TreeNode

    tree = _TreeNode()
    sampler._populate_tree(tree, trials, {})
    return tree.count_unexpanded(exclude_running=True)


def log_completion(study: optuna.Study, trial: FrozenTrial) -> None:
    study._log_completed_trial(trial.values, trial.number, trial.params)


def heartbeat_interval(storage: BaseStorage) -> float | None:
    return storage.get_heartbeat_interval() if isinstance(storage, BaseHeartbeat) else None


def stale_callback(storage: BaseStorage) -> StaleCallback | None:
    if not isinstance(storage, BaseHeartbeat):
        return None
    return storage.get_heartbeat_stale_trial_callback()


def stale_trial_ids(storage: BaseStorage, of_study: int) -> list[int]:
    assert isinstance(storage, BaseHeartbeat)
    return storage._get_stale_trial_ids(of_study)


def record_heartbeat(storage: BaseStorage, of_trial: int) -> None:
    assert isinstance(storage, BaseHeartbeat)
    storage.record_heartbeat(of_trial)


@contextlib.contextmanager
def heartbeat_thread(storage: BaseStorage, of_trial: int) -> Iterator[None]:
    with get_heartbeat_thread(of_trial, storage):
        yield


def models() -> Any:
    """Optuna's tables. Importing them loads SQLAlchemy's ORM, which most ranks never need."""
    from optuna.storages._rdb import models

    return models


def has_known_schema(storage: RDBStorage) -> bool:
    keeps_utc = hasattr(models().TrialModel, "_datetime_start_utc")
    return keeps_utc and storage.get_current_version() == _SCHEMA


def read_trials(
    storage: RDBStorage, of_study: int, ids: Collection[int], above: int = (1 << 31) - 1
) -> list[FrozenTrial]:
    """The trials with these ids, and all whose ids are `above` that one."""
    return storage._get_trials(of_study, None, set(ids), trial_id_greater_than=above)


def insert_trial(storage: RDBStorage, session: Any, of_study: int, template: FrozenTrial) -> Any:
    """Add a trial within the session's transaction, and return its row."""
    return storage._get_prepared_new_trial(of_study, template, session)


def journal_file(storage: BaseStorage) -> tuple[str, Any] | None:
    """The path and the lock, if the storage is a journal file."""
    if isinstance(storage, JournalStorage) and isinstance(storage._backend, JournalFileBackend):
        return storage._backend._file_path, storage._backend._lock
    return None


def journal_backend(storage: BaseStorage) -> object:
    return storage._backend if isinstance(storage, JournalStorage) else None


def set_journal_thread_lock(storage: Any, lock: Any) -> None:
    storage._thread_lock = lock


def catch_up(storage: Any) -> None:
    """Have a journal read its new lines."""
    storage._sync_with_backend()


def set_journal_lock(storage: Any, lock: Any) -> None:
    storage._backend._lock = lock


def journal_claim(storage: BaseStorage) -> int | None:
    """The id of the trial that this thread last started in a journal."""
    return storage._replay_result.owned_trial_id if isinstance(storage, JournalStorage) else None
