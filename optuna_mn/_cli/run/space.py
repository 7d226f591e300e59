"""The search space of ``optuna-mn run``, to which a sweep file and the placeholders both add."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

from optuna.trial import BaseTrial

from optuna_mn._cli.run.distributions import Constant, Distribution
from optuna_mn._sampling.points import Condition, is_met


@dataclasses.dataclass(frozen=True)
class Declaration:
    """Where a sweep file has a parameter."""

    place: str
    """The start of a message about it."""
    path: tuple[str, ...]
    """The groups that it is nested in, and its own key."""


class SearchSpace(dict[str, Distribution]):
    """The distributions by name. A parameter comes after those that its condition names."""

    def __init__(self) -> None:
        super().__init__()
        self.conditions: dict[str, Condition] = {}
        """Each one includes the conditions of the parameters that it names."""
        self.declared: dict[str, Declaration] = {}

    @property
    def constants(self) -> dict[str, str]:
        return {name: str(each) for name, each in self.items() if isinstance(each, Constant)}

    @property
    def tuned(self) -> set[str]:
        return self.keys() - self.constants.keys()

    def suggest(self, trial: BaseTrial) -> dict[str, Any]:
        """The values of the active parameters, as the program gets them."""
        values: dict[str, Any] = {}
        stored: dict[str, Any] = {}
        for name, each in self.items():
            condition = self.conditions.get(name, {})
            # Optuna copies all of a trial's parameters at each read.
            if any(parent in values and parent not in stored for parent in condition):
                stored = trial.params
            if is_met(condition, stored):
                values[name] = each.suggest(trial, name)
        return values

    def describe(self, name: str, *, with_bounds: bool = True) -> str:
        each = self[name]
        if isinstance(each, Constant):
            # In this form, a secret is known by its name.
            text = f"{name}={each}"
        else:
            text = f"{name} ~ {each if with_bounds else each.fixed_part}"
        return f"{text} when {self.condition_of(name)}" if name in self.conditions else text

    def condition_of(self, name: str) -> str:
        return " and ".join(
            f"{parent} is {' or '.join(sorted(map(json.dumps, values)))}"
            for parent, values in sorted(self.conditions[name].items())
        )
