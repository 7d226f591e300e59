"""``--first``: the parameters of the baseline."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from optuna_mn._cli.run.distributions import Flag
from optuna_mn._cli.run.placeholders import Template
from optuna_mn._cli.usage import UsageError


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
