"""``--first``: a trial that the user has chosen, which is run once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from optuna.trial import FrozenTrial, TrialState

from optuna_mn._cli.distributions import Flag
from optuna_mn._cli.placeholders import Template
from optuna_mn._cli.usage import UsageError
from optuna_mn._study import MultiNodeStudy


def parse(assignments: Sequence[str], template: Template) -> dict[str, Any]:
    params: dict[str, Any] = {}
    for assignment in assignments:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals or name not in template.space:
            raise UsageError(
                f"--first takes NAME=VALUE, and {assignment!r} sets none of the parameters "
                f"{', '.join(template.space)}."
            )
        if name in params:
            raise UsageError(f"--first sets {name} twice. Together they describe one trial.")
        distribution = template.space[name]
        if (value := distribution.parse(text)) is None:
            values = "true or false" if isinstance(distribution, Flag) else f"one of {distribution}"
            raise UsageError(
                f"In --first, {name} must be {values}, not {text!r}. Give each parameter a --first "
                "of its own."
            )
        params[name] = value
    return params


def enqueue(study: MultiNodeStudy, params: dict[str, Any]) -> None:
    if params and not _has_been_run(study.get_trials(deepcopy=False), params):
        study.enqueue_trial(params)


def _has_been_run(trials: Sequence[FrozenTrial], params: dict[str, Any]) -> bool:
    """While every trial has failed, the line was probably wrong, so none of them counts."""
    if all(trial.state == TrialState.FAIL for trial in trials):
        return False
    return any(trial.system_attrs.get("fixed_params") == params for trial in trials)
