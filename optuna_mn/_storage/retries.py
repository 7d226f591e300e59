"""Running a lost trial again."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import cast

import optuna
from optuna.storages import RetryFailedTrialCallback, RetryHeartbeatStaleTrialCallback
from optuna.trial import FrozenTrial, TrialState

from optuna_mn._attributes import (
    FAILURE_ATTR,
    FIRST_ATTEMPT_ATTR,
    FIXED_PARAMS_ATTR,
    HEARTBEAT_ATTR,
    HISTORY_ATTR,
    OF_TRAINING,
    RESUMED_ATTR,
)
from optuna_mn._compat import optuna as internals
from optuna_mn._failure import LAPSED
from optuna_mn._log import logger

DEFAULT_MAX_RETRIES = 3


@dataclasses.dataclass(frozen=True)
class Retry:
    """A storage's stale-trial callback. It keeps the same history as Optuna's own does."""

    max_retries: int

    def allows(self, lost: FrozenTrial) -> bool:
        return self.max_retries > 0 and _stalls(lost) <= self.max_retries

    def __call__(self, study: optuna.Study, lost: FrozenTrial) -> None:
        history = [*lost.system_attrs.get(HISTORY_ATTR, ()), lost.number]
        if not self.allows(lost):
            count = f"{_stalls(lost)} time(s) with no new step" if self.max_retries else "once"
            logger.warning(
                f"Trial {lost.number} is given up: it was lost {count}, and "
                f"max_retries={self.max_retries}."
            )
            return
        # A constraint can be set only once, so the retry must start without any.
        attrs = {
            key: value
            for key, value in lost.system_attrs.items()
            if not key.startswith((internals.CONSTRAINTS_KEY, HEARTBEAT_ATTR))
        }
        # `GridSampler` gives no point to a trial that has this attribute, even an empty one.
        if lost.params:
            attrs[FIXED_PARAMS_ATTR] = attrs.get(FIXED_PARAMS_ATTR, {}) | lost.params
        attrs[FIRST_ATTEMPT_ATTR] = history[0]
        attrs[HISTORY_ATTR] = history
        attrs[RESUMED_ATTR] = {"last_step": lost.last_step, "stalls": _stalls(lost)}
        study.add_trial(
            optuna.create_trial(
                state=TrialState.WAITING,
                user_attrs=lost.user_attrs,
                system_attrs=attrs,
                intermediate_values=lost.intermediate_values,
            )
        )
        logger.info(f"Trial {lost.number} will be run again.")


def untrained(trial: FrozenTrial) -> FrozenTrial:
    """A copy of a retry, without what its earlier attempts' training has left on it."""
    copied = internals.copy_of(trial)
    copied.intermediate_values = {}
    copied.system_attrs = {
        key: value for key, value in trial.system_attrs.items() if not key.startswith(OF_TRAINING)
    }
    return copied


def has_advanced(trial: FrozenTrial) -> bool:
    """Whether this attempt has reported a step beyond those that it inherited."""
    inherited = trial.system_attrs.get(RESUMED_ATTR, {}).get("last_step")
    return trial.last_step is not None and (inherited is None or trial.last_step > inherited)


def _stalls(lost: FrozenTrial) -> int:
    """How many attempts, up to this one, were lost before they reached a new step."""
    attrs = lost.system_attrs
    # Releases up to 0.2.0 counted every attempt.
    before: int = attrs.get(RESUMED_ATTR, {}).get("stalls", len(attrs.get(HISTORY_ATTR, ())))
    return before + (not has_advanced(lost))


class _Collector(list[FrozenTrial]):
    """Stands in for the study, to see what a callback would add."""

    add_trial = list.append


def only_retries(callback: internals.StaleCallback) -> bool:
    """Whether the callback is known to do nothing but add a retry, so that it may be repeated."""
    return type(callback) in (Retry, RetryHeartbeatStaleTrialCallback, RetryFailedTrialCallback)


def retry_from(callback: internals.StaleCallback, lost: FrozenTrial) -> FrozenTrial | None:
    """The trial that a callback which `only_retries` would add."""
    added = _Collector()
    callback(cast(optuna.Study, added), lost)
    return next(iter(added), None)


def was_lost(trial: FrozenTrial) -> bool:
    failure = trial.user_attrs.get(FAILURE_ATTR) if trial.state == TrialState.FAIL else None
    return isinstance(failure, dict) and bool(failure.get("interrupted"))


def has_lapsed(trial: FrozenTrial) -> bool:
    """Whether another worker has failed the trial because its heartbeat had stopped."""
    failure = trial.user_attrs.get(FAILURE_ATTR)
    return isinstance(failure, dict) and failure.get("type") == LAPSED


def retried_numbers(trials: Iterable[FrozenTrial]) -> set[int]:
    return {number for trial in trials for number in trial.system_attrs.get(HISTORY_ATTR, ())}


def lacking_a_retry(
    trials: Sequence[FrozenTrial], callback: internals.StaleCallback
) -> list[FrozenTrial]:
    """The lost trials that have neither been retried nor given up."""
    retries = [trial for trial in trials if HISTORY_ATTR in trial.system_attrs]
    retried = retried_numbers(retries)

    def is_owed_one(lost: FrozenTrial) -> bool:
        if lost.number in retried or (isinstance(callback, Retry) and not callback.allows(lost)):
            return False
        # Trials that were copied from another study have new numbers, but the same parameters.
        later = (retry for retry in retries if retry.number > lost.number)
        return not (lost.params and any(retry.params == lost.params for retry in later))

    return [trial for trial in trials if was_lost(trial) and is_owed_one(trial)]
