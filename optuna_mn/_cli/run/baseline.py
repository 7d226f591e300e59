"""``--first``: the parameters of the baseline."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from optuna_mn._cli.run.distributions import Flag
from optuna_mn._cli.run.space import SearchSpace
from optuna_mn._cli.usage import UsageError
from optuna_mn._sampling.points import is_met


def parse(assignments: Sequence[str], space: SearchSpace) -> dict[str, Any]:
    params: dict[str, Any] = {}
    for assignment in assignments:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals or name not in space:
            raise UsageError(
                f"--first takes NAME=VALUE, and {assignment!r} sets none of the parameters "
                f"{', '.join(space)}."
            )
        if name in params:
            raise UsageError(f"--first sets {name} twice. Together they describe one trial.")
        distribution = space[name]
        try:
            params[name] = distribution.parse(text)
        except KeyError:
            values = "true or false" if isinstance(distribution, Flag) else f"one of {distribution}"
            raise UsageError(
                f"In --first, {name} must be {values}, not {text!r}. Give each parameter a --first "
                "of its own."
            ) from None
    for name in params.keys() & space.conditions.keys():
        if not is_met(space.conditions[name], params):
            raise UsageError(
                f"--first sets {name}, which has a value only when {space.condition_of(name)}. "
                f"Set that with --first too, or leave {name} out."
            )
    tuned = space.tuned
    return {name: value for name, value in params.items() if name in tuned}
