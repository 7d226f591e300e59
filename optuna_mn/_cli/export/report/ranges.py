"""Each parameter's one range, which covers all that it has had."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial

from optuna_mn._sampling.space import Range


def ranges_of(trials: Sequence[FrozenTrial]) -> dict[str, BaseDistribution]:
    """Only of the parameters that have had several values. Choices become text."""
    values = collections.defaultdict[str, list[Any]](list)
    asked = collections.defaultdict[str, list[BaseDistribution]](list)
    for trial in trials:
        params = trial.params
        for name, distribution in trial.distributions.items():
            if name in params:
                values[name].append(params[name])
                asked[name].append(distribution)
    return {
        name: _covering(asked[name], its)
        for name, its in sorted(values.items())
        if any(str(value) != str(its[0]) for value in its)
    }


def has(trial: FrozenTrial, name: str) -> bool:
    return name in trial.distributions and name in trial.params


def value_of(trial: FrozenTrial, name: str, covering: BaseDistribution) -> Any:
    value = trial.params[name]
    return str(value) if isinstance(covering, CategoricalDistribution) else value


def _covering(distributions: Sequence[BaseDistribution], values: Sequence[Any]) -> BaseDistribution:
    """A baseline may lie outside its range, so the values count too."""
    ranges = [each for each in distributions if isinstance(each, Range)]
    if len(ranges) < len(distributions) or not all(map(math.isfinite, values)):
        declared = getattr(distributions[0], "choices", ())
        places = {str(choice): place for place, choice in enumerate(declared)}
        seen = sorted(set(map(str, values)), key=lambda text: (places.get(text, math.inf), text))
        return CategoricalDistribution(seen)
    low = min(*values, *(each.low for each in ranges))
    high = max(*values, *(each.high for each in ranges))
    log = low > 0 and all(each.log for each in ranges)
    if all(isinstance(each, IntDistribution) for each in ranges):
        step = math.gcd(int(high - low), *(int(value - low) for value in values))
        return IntDistribution(low, high, log=log, step=1 if log else step)
    return FloatDistribution(low, high, log=log)
