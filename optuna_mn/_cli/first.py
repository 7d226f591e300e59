"""``--first``: a trial that the user has chosen, which is run once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import optuna
from optuna.trial import TrialState

from optuna_mn._attributes import FIRST_ATTR
from optuna_mn._cli.distributions import Flag
from optuna_mn._cli.placeholders import Template
from optuna_mn._cli.usage import UsageError
from optuna_mn._storage import opening
from optuna_mn._storage.write_behind.backends import backend_for
from optuna_mn._storage.write_behind.commands import Create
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
    assert study.delegate is not None
    trials = study.get_trials(deepcopy=False)
    earlier = [trial for trial in trials if trial.system_attrs.get("fixed_params") == params]
    # While every trial has failed, the line was probably wrong, so none of them counts.
    if not params or (earlier and any(trial.state != TrialState.FAIL for trial in trials)):
        return
    # Jobs that start together give it the same mark, so only one of them adds it.
    attrs = {"fixed_params": params, FIRST_ATTR: f"{len(earlier)} {sorted(params.items())}"}
    trial = optuna.create_trial(state=TrialState.WAITING, system_attrs=attrs)
    backend, command = backend_for(study.delegate), Create(trial, unique_attr=FIRST_ATTR)
    opening.in_bounded_time(backend.direct, lambda: backend.create(command))
