"""Following other workers' running trials without reading their old reports again."""

from __future__ import annotations

import collections
import copy
import json
from collections.abc import Sequence
from typing import Any

from optuna.distributions import json_to_distribution
from optuna.trial import FrozenTrial

from optuna_mn._attributes import REPLACED_ATTR
from optuna_mn._compat import optuna as internals
from optuna_mn._storage.write_behind.sql_connection import SqlConnection

_REPORT = internals.models().TrialIntermediateValueModel
_TRIALS_AT_ONCE = 200

_DETAILS = """
    SELECT trial_id, 'param', param_id, param_name, distribution_json, param_value
    FROM trial_params WHERE trial_id IN ({ids})
    UNION ALL SELECT trial_id, 'user', 0, key, value_json, NULL
    FROM trial_user_attributes WHERE trial_id IN ({ids})
    UNION ALL SELECT trial_id, 'system', 0, key, value_json, NULL
    FROM trial_system_attributes WHERE trial_id IN ({ids})
    ORDER BY 3, 2, 4"""
# One worker stores a trial's reports one after another, so later ones have higher ids.
_REPORTS = """
    SELECT trial_id, trial_intermediate_value_id, step, intermediate_value, intermediate_value_type
    FROM trial_intermediate_values WHERE {newer} ORDER BY 2"""
_NEWER = "(trial_id = {} AND trial_intermediate_value_id > {})"


class Progress:
    """What has been read of each running trial. `read` changes nothing if it raises."""

    def __init__(self, sql: SqlConnection) -> None:
        self._sql = sql
        self._last_report: dict[int, int] = {}
        self._details: dict[int, list[Any]] = {}

    def read(self, running: Sequence[FrozenTrial]) -> list[FrozenTrial]:
        """New copies of those of the trials that have gained anything."""
        trial_ids = [internals.trial_id(trial) for trial in running]
        last_report = {trial_id: self._last_report.get(trial_id, -1) for trial_id in trial_ids}
        details: dict[int, list[Any]] = {trial_id: [] for trial_id in trial_ids}
        reports: dict[int, dict[int, float]] = collections.defaultdict(dict)
        for start in range(0, len(trial_ids), _TRIALS_AT_ONCE):
            some = trial_ids[start : start + _TRIALS_AT_ONCE]
            for trial_id, *row in self._sql.ask(_DETAILS.format(ids=", ".join(map(str, some)))):
                details[trial_id].append(row)
            for each in some:
                if _replacement(details[each]) != _replacement(self._details.get(each, [])):
                    last_report[each] = -1
            newer = " OR ".join(_NEWER.format(each, last_report[each]) for each in some)
            for trial_id, row_id, step, value, kind in self._sql.ask(_REPORTS.format(newer=newer)):
                stored = (value, _REPORT.TrialIntermediateValueType[kind])
                reports[trial_id][step] = _REPORT.stored_repr_to_intermediate_value(*stored)
                last_report[trial_id] = row_id
        changed = []
        for trial_id, trial in zip(trial_ids, running, strict=True):
            has_new_details = details[trial_id] != self._details.get(trial_id)
            if has_new_details or trial_id in reports:
                changed.append(trial := copy.copy(trial))
                trial.intermediate_values = trial.intermediate_values | reports[trial_id]
            if has_new_details:
                _fill_in(trial, details[trial_id])
        self._last_report, self._details = last_report, details
        return changed


def _replacement(details: list[Any]) -> str | None:
    """It changes whenever a retry replaces a report that it has inherited."""
    return next((text for _, _, key, text, _ in details if key == REPLACED_ATTR), None)


def _fill_in(trial: FrozenTrial, details: list[Any]) -> None:
    trial.params, trial.distributions, trial.user_attrs, trial.system_attrs = {}, {}, {}, {}
    for kind, _, key, text, value in details:
        if kind == "param":
            trial.distributions[key] = json_to_distribution(text)
            trial.params[key] = trial.distributions[key].to_external_repr(value)
        else:
            getattr(trial, f"{kind}_attrs")[key] = json.loads(text)
