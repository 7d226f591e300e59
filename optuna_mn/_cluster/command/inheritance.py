"""What a retry of a command takes over from its trial's earlier attempts."""

from __future__ import annotations

from typing import Any, cast

from optuna.trial import FrozenTrial, Trial, TrialState

from optuna_mn._attributes import PRINTED_ATTR, UNREPORTED_ATTR
from optuna_mn._compat import optuna as internals
from optuna_mn._metrics import Watch
from optuna_mn._metrics.running_value import RunningValue


def note_printed(trial: Trial, step: int, value: float) -> None:
    """Under a mean, the reports do not tell which numbers a retry has to go on from."""
    _store(trial, f"{PRINTED_ATTR}:{step}", value)


def note_unreported(trial: Trial, value: float) -> None:
    """The value so far is no report. This holds until the trial makes another."""
    _store(trial, UNREPORTED_ATTR, [len(_held(trial).intermediate_values), value])


def printed_earlier(trial: Trial) -> dict[int, float]:
    attrs = _attrs(trial)
    reports = _held(trial).intermediate_values.items()
    return {step: float(attrs.get(f"{PRINTED_ATTR}:{step}", value)) for step, value in reports}


def is_trained(trial: Trial) -> bool:
    """Whether it has got as far as a complete trial, as far as the reports tell."""
    count = len(_held(trial).intermediate_values)
    complete = trial.study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
    return count >= min((len(each.intermediate_values) for each in complete), default=0)


def value_so_far(trial: Trial, watch: Watch) -> float | None:
    earlier = sorted(printed_earlier(trial).items())
    count, unreported = _attrs(trial).get(UNREPORTED_ATTR, (None, 0))
    if count == len(earlier):
        return float(unreported)
    return RunningValue(watch, (value for _, value in earlier)).value if earlier else None


def _held(trial: Trial) -> FrozenTrial:
    return cast(FrozenTrial, internals.held_by(trial))


def _attrs(trial: Trial) -> dict[str, Any]:
    return trial.storage.get_trial_system_attrs(internals.trial_id(trial))


def _store(trial: Trial, key: str, value: Any) -> None:
    trial.storage.set_trial_system_attr(internals.trial_id(trial), key, value)
