"""What a trial's end says about its parameters."""

from __future__ import annotations

import math

from optuna.trial import FrozenTrial, TrialState

from optuna_mn._attributes import FAILURE_ATTR, PLACEMENT_ATTR, STOPPED_ATTR
from optuna_mn._storage import retries

# The failures that come from our own checks or from the storage, whatever the parameters were.
_NOT_THE_TRIALS_DOING = frozenset(
    {
        "CommandError",
        "DatabaseOutageError",
        "LockstepError",
        "OtherMpiError",
        "RetryNotNeeded",
        "StorageInternalError",
        "UnsureResultError",
        "UpdateFinishedTrialError",
    }
)


def teaches_nothing(trial: FrozenTrial) -> bool:
    """Whether the trial was interrupted, or was stopped by the user or by one of our checks."""
    if trial.state == TrialState.PRUNED:
        return STOPPED_ATTR in trial.user_attrs
    record = trial.user_attrs.get(FAILURE_ATTR) if trial.state == TrialState.FAIL else None
    if not isinstance(record, dict):
        return False
    return bool(record.get("interrupted")) or record.get("type") in _NOT_THE_TRIALS_DOING


def cause_of(trial: FrozenTrial) -> str | None:
    """The type and the first line of its recorded failure, if it has one."""
    if not isinstance(record := trial.user_attrs.get(FAILURE_ATTR), dict):
        return None
    return f"{record.get('type')}: {record.get('message', '')}".partition("\n")[0]


def has_failed_by_itself(trial: FrozenTrial) -> bool:
    """Whether the trial has failed by its own doing, or was pruned for ``nan``."""
    if trial.state == TrialState.PRUNED and (step := trial.last_step) is not None:
        has_failed = math.isnan(trial.intermediate_values[step])
    else:
        has_failed = trial.state == TrialState.FAIL
    return has_failed and not teaches_nothing(trial)


def shows_that_it_works(trial: FrozenTrial) -> bool:
    """Until a trial of a call does, that call's failures may be the program's fault."""
    return trial.state == TrialState.COMPLETE or retries.has_advanced(trial)


def call_of(trial: FrozenTrial) -> float | None:
    """When the call of ``optimize`` that ran the trial began. Plain Optuna does not record that."""
    try:
        return float(trial.system_attrs[PLACEMENT_ATTR][-1]["period"][0])
    except (LookupError, TypeError, ValueError):
        return None
