"""Describing one of Optuna's trials to the ranks that run it, and answering their calls."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from optuna.trial import BaseTrial, FrozenTrial, Trial

from optuna_mn._compat import optuna as internals
from optuna_mn._stack import call_out
from optuna_mn._storage.values import advise_on_choices, as_sent
from optuna_mn._trial_spec import Answer, Facts, TrialCall, TrialSpec


def spec_of(trial: BaseTrial | None, checkpoint_dir: Path | None = None) -> TrialSpec:
    if not isinstance(trial, BaseTrial):
        raise TypeError(
            f"Rank 0 must pass an Optuna trial, not {type(trial).__name__}. "
            "The other ranks pass None."
        )
    trial_id = internals.trial_id(trial) if isinstance(trial, (Trial, FrozenTrial)) else -1
    return TrialSpec(trial.number, trial_id, trial.datetime_start, checkpoint_dir, facts_of(trial))


def facts_of(trial: BaseTrial) -> Facts:
    held = internals.held_by(trial)
    fields = ("params", "distributions", "user_attrs", "constraints")
    facts = {field: dict(getattr(held, field)) for field in fields}
    return facts | {"system_attrs": system_attrs_of(trial)}


def system_attrs_of(trial: BaseTrial) -> dict[str, Any]:
    if isinstance(trial, Trial) and hasattr(trial, "storage"):
        return dict(trial.storage.get_trial_system_attrs(internals.trial_id(trial)))
    return dict(getattr(trial, "system_attrs", {}))


def answer(trial: BaseTrial, call: TrialCall) -> Answer:
    if call.method == "storage":
        assert isinstance(trial, Trial)
        method, *args = call.args
        return Answer(getattr(trial.storage, method)(*args), {})
    if call.method == "set_user_attr":
        key, value = call.args
        # A value that cannot be sent to the other ranks must not be stored.
        trial.set_user_attr(key, as_sent(key, value))
        return Answer(None, {"user_attrs": {key: value}})
    try:
        result = call_out(getattr(trial, call.method), *call.args, **call.kwargs)
    except (TypeError, ValueError) as error:
        if call.method == "suggest_categorical":
            advise_on_choices(error, *call.args, **call.kwargs)
        raise
    if call.method.startswith("suggest_"):
        held, name = internals.held_by(trial), call.args[0]
        facts: Facts = {
            "params": {name: held.params[name]},
            "distributions": {name: held.distributions[name]},
        }
        return Answer(result, facts)
    if call.method == "set_constraint":
        return Answer(None, {"constraints": trial.constraints})
    return Answer(bool(result) if call.method == "should_prune" else None, {})
