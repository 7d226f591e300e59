"""A storage that answers reads about one study from memory."""

from __future__ import annotations

import abc
import copy
import threading
from collections.abc import Container, Sequence
from typing import Any

from optuna.distributions import BaseDistribution
from optuna.storages import BaseStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from optuna_mn._compat import optuna as internals
from optuna_mn._storage.table import TrialTable


class Mirror(BaseStorage):
    """Whatever it does not hold, and every write, goes to `_elsewhere`.

    Trials and attribute dicts are replaced, never changed, so a reader may keep what it was given.
    """

    def __init__(self, study_id: int, name: str, directions: Sequence[StudyDirection]) -> None:
        self._study_id = study_id
        self._name = name
        self._directions = list(directions)
        self._attrs: dict[str, dict[str, Any]] = {"user": {}, "system": {}}
        self._trials = TrialTable()
        self._lock = threading.RLock()

    @abc.abstractmethod
    def _elsewhere(self, method: str, *args: Any) -> Any: ...

    @abc.abstractmethod
    def _set_study_attr(self, kind: str, key: str, value: Any) -> None: ...

    def _holds(self, study_id: int) -> bool:
        return study_id == self._study_id

    def changed_since(self, version: int) -> tuple[list[FrozenTrial], int]:
        """The trials that have changed since an earlier call, and the version for the next."""
        with self._lock:
            return self._trials.since(version), self._trials.version

    def waiting_ahead(self) -> list[int]:
        with self._lock:
            return self._trials.waiting_ahead()

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        if not self._holds(study_id):
            return list(self._elsewhere("get_all_trials", study_id, deepcopy, states))
        with self._lock:
            trials = self._trials.select(states)
        return copy.deepcopy(trials) if deepcopy else trials

    def get_n_trials(
        self, study_id: int, state: tuple[TrialState, ...] | TrialState | None = None
    ) -> int:
        if not self._holds(study_id):
            return super().get_n_trials(study_id, state)
        with self._lock:
            if state is None:
                return len(self._trials)
            return self._trials.count((state,) if isinstance(state, TrialState) else state)

    def get_best_trial(self, study_id: int) -> FrozenTrial:
        best = None
        if self._holds(study_id) and len(self._directions) == 1:
            with self._lock:
                best = self._trials.best(self._directions[0])
        return best or super().get_best_trial(study_id)

    def get_trial(self, trial_id: int) -> FrozenTrial:
        held = self._trials.get(trial_id) if self._holds(self._study_id) else None
        return held or self._elsewhere("get_trial", trial_id)

    def get_trial_id_from_study_id_trial_number(self, study_id: int, trial_number: int) -> int:
        if self._holds(study_id) and (trial := self._trials.with_number(trial_number)):
            return internals.trial_id(trial)
        method = "get_trial_id_from_study_id_trial_number"
        return int(self._elsewhere(method, study_id, trial_number))

    def get_study_id_from_name(self, study_name: str) -> int:
        if study_name == self._name:
            return self._study_id
        return int(self._elsewhere("get_study_id_from_name", study_name))

    def get_study_name_from_id(self, study_id: int) -> str:
        return str(self._read(self._name, "get_study_name_from_id", study_id))

    def get_study_directions(self, study_id: int) -> list[StudyDirection]:
        return list(self._read(self._directions, "get_study_directions", study_id))

    def get_study_user_attrs(self, study_id: int) -> dict[str, Any]:
        return dict(self._read(self._attrs["user"], "get_study_user_attrs", study_id))

    def get_study_system_attrs(self, study_id: int) -> dict[str, Any]:
        return dict(self._read(self._attrs["system"], "get_study_system_attrs", study_id))

    def _read(self, held: object, method: str, study_id: int) -> Any:
        return held if self._holds(study_id) else self._elsewhere(method, study_id)

    def set_study_user_attr(self, study_id: int, key: str, value: Any) -> None:
        self._write_study_attr("user", study_id, key, value)

    def set_study_system_attr(self, study_id: int, key: str, value: Any) -> None:
        self._write_study_attr("system", study_id, key, value)

    def _write_study_attr(self, kind: str, study_id: int, key: str, value: Any) -> None:
        if study_id == self._study_id:
            self._set_study_attr(kind, key, value)
        else:
            self._elsewhere(f"set_study_{kind}_attr", study_id, key, value)

    def get_all_studies(self) -> list[Any]:
        return list(self._elsewhere("get_all_studies"))

    def create_new_study(
        self, directions: Sequence[StudyDirection], study_name: str | None = None
    ) -> int:
        return int(self._elsewhere("create_new_study", directions, study_name))

    def delete_study(self, study_id: int) -> None:
        self._elsewhere("delete_study", study_id)

    def set_trial_param(
        self,
        trial_id: int,
        param_name: str,
        param_value_internal: float,
        distribution: BaseDistribution,
    ) -> None:
        self._write_trial(
            "set_trial_param", trial_id, param_name, param_value_internal, distribution
        )

    def set_trial_state_values(
        self, trial_id: int, state: TrialState, values: Sequence[float] | None = None
    ) -> bool:
        return bool(self._write_trial("set_trial_state_values", trial_id, state, values))

    def set_trial_intermediate_value(
        self, trial_id: int, step: int, intermediate_value: float
    ) -> None:
        self._write_trial("set_trial_intermediate_value", trial_id, step, intermediate_value)

    def set_trial_user_attr(self, trial_id: int, key: str, value: Any) -> None:
        self._write_trial("set_trial_user_attr", trial_id, key, value)

    def set_trial_system_attr(self, trial_id: int, key: str, value: Any) -> None:
        self._write_trial("set_trial_system_attr", trial_id, key, value)

    def _write_trial(self, method: str, trial_id: int, *args: Any) -> Any:
        return self._elsewhere(method, trial_id, *args)
