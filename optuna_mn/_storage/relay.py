"""A storage that holds nothing, and passes every call on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from optuna.trial import FrozenTrial

from optuna_mn._storage.mirror import Mirror

_NO_STUDY = -1


class Relay(Mirror):
    """`forward` gets the name of each method that is called, and its arguments."""

    def __init__(self, forward: Callable[[str, tuple[Any, ...]], Any]) -> None:
        super().__init__(_NO_STUDY, "", [])
        self._forward = forward

    def _elsewhere(self, method: str, *args: Any) -> Any:
        return self._forward(method, args)

    def _set_study_attr(self, kind: str, key: str, value: Any) -> None:
        self._elsewhere(f"set_study_{kind}_attr", _NO_STUDY, key, value)

    def get_study_id_from_name(self, study_name: str) -> int:
        return int(self._elsewhere("get_study_id_from_name", study_name))

    def create_new_trial(self, study_id: int, template_trial: FrozenTrial | None = None) -> int:
        return int(self._elsewhere("create_new_trial", study_id, template_trial))
