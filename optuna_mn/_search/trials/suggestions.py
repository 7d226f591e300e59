"""Suggesting a parameter whose range or choices are not those of earlier trials."""

from __future__ import annotations

import contextlib
import json
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
    check_distribution_compatibility,
)
from optuna.trial import Trial

from optuna_mn._attributes import LEARNED_ATTR
from optuna_mn._compat import optuna as internals
from optuna_mn._sampling.space import nearest
from optuna_mn._search.trials import trial_calls
from optuna_mn._stack import call_out


def suggest(trial: Trial, name: str, distribution: BaseDistribution) -> Any:
    """As Optuna's own, except that a learned value is made to fit, and errors give the fix."""
    fixed = internals.fixed_params(trial)
    if name in fixed and LEARNED_ATTR in trial_calls.system_attrs_of(trial):
        others = {key: value for key, value in fixed.items() if key != name}
        internals.set_fixed_params(trial, others | _fitted(name, fixed[name], distribution))
    try:
        return call_out(internals.suggest, trial, name, distribution)
    except ValueError as error:
        if earlier := _incompatible(trial, name, distribution):
            raise ValueError(
                f"The parameter {name!r} is now {_describe(distribution)}, but in earlier trials "
                f"it is {_describe(earlier)}. Within a study, only the bounds of a range may "
                "change. Start a study with another name, and pass it "
                f"`learn_from={trial.study.study_name!r}` to begin with this one's best trials."
            ) from None
        if name in fixed:
            raise ValueError(
                f"The parameter {name!r} is {_describe(distribution)}, so it cannot be "
                f"{fixed[name]!r}, as the baseline or an enqueued trial asks. Give it one of its "
                "values."
            ) from error
        raise


def _fitted(name: str, value: Any, distribution: BaseDistribution) -> dict[str, Any]:
    """The parameter with the value that stands for an earlier study's, if there is one."""
    if isinstance(distribution, CategoricalDistribution):
        # A command's choices are all stored as text as soon as one of them is no number.
        same = [each for each in distribution.choices if each == value or str(each) == str(value)]
        return {name: same[0]} if same else {}
    with contextlib.suppress(TypeError, ValueError):
        return {name: nearest(float(value), distribution)}
    return {}


def _incompatible(trial: Trial, name: str, asked: BaseDistribution) -> BaseDistribution | None:
    """The distribution that the study has for this name, if it conflicts with `asked`."""
    trials = trial.study.get_trials(deepcopy=False)
    earlier = next((t.distributions[name] for t in trials if name in t.distributions), asked)
    try:
        check_distribution_compatibility(earlier, asked)
    except ValueError:
        # A storage turns tuples into lists, which is another error, with advice of its own.
        return earlier if _describe(earlier) != _describe(asked) else None
    return None


def _describe(distribution: BaseDistribution) -> str:
    if isinstance(distribution, CategoricalDistribution):
        return f"one of {json.dumps(distribution.choices, default=repr, ensure_ascii=False)}"
    assert isinstance(distribution, FloatDistribution | IntDistribution)
    kind = "an integer" if isinstance(distribution, IntDistribution) else "a float"
    return f"{kind} from {distribution.low} to {distribution.high}{' in logs' * distribution.log}"
