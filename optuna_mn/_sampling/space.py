"""A search space, and its points as rows of numbers.

A row has a column for each parameter. A number's range is scaled to [0, 1], a choice is its index,
and a parameter that the trial does not ask for is ``nan``.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

Array = NDArray[Any]
Range = FloatDistribution | IntDistribution

# With this, two choices are as far apart as the ends of half a range.
_CHOICE_WEIGHT = 0.35
# TPE never gives the very end of a float's range, so programs may fail there, as at a beta of 1.
_MARGIN = 1e-6
# A point that is further outside the ranges would only cost the model its precision.
_FAR = 20.0
# A range with fewer values is a list of steps, whose ends are no different from the rest.
_FEWEST_WITH_EDGES = 17


def count_of(distribution: BaseDistribution) -> float:
    """How many values it has, which may be infinite."""
    if isinstance(distribution, CategoricalDistribution):
        return len(distribution.choices)
    assert isinstance(distribution, Range)
    if distribution.step is None:
        return 1 if distribution.single() else math.inf
    return round((distribution.high - distribution.low) / distribution.step) + 1


def value_at(index: int, distribution: BaseDistribution) -> Any:
    """For a distribution with a finite count of values."""
    if isinstance(distribution, CategoricalDistribution):
        return distribution.choices[index]
    if isinstance(distribution, IntDistribution):
        return min(distribution.low + index * distribution.step, distribution.high)
    assert isinstance(distribution, FloatDistribution)
    # In decimals, three steps of 0.1 are 0.3.
    value = Decimal(str(distribution.low)) + index * Decimal(str(distribution.step or 0))
    return min(float(value), distribution.high)


def nearest(number: float, distribution: BaseDistribution) -> float:
    """The value of a range that is nearest to `number`."""
    assert isinstance(distribution, Range)
    inside = min(max(number, distribution.low), distribution.high)
    if distribution.step is None:
        return float(inside)
    value: float = value_at(round((inside - distribution.low) / distribution.step), distribution)
    return value


def stored_number(value: Any, distribution: BaseDistribution) -> float:
    """The number itself, or the index of a choice. It is ``nan`` for a value of another kind."""
    try:
        return float(distribution.to_internal_repr(value))
    except (TypeError, ValueError):
        return math.nan


class Space:
    def __init__(self, distributions: Mapping[str, BaseDistribution]) -> None:
        self.distributions = dict(distributions)
        each = list(self.distributions.values())
        self.counts = np.array([float(count_of(one)) for one in each])
        self.is_choice = np.array([isinstance(one, CategoricalDistribution) for one in each])
        self._low, high, self._step, log = np.array(list(map(_bounds, each)), dtype=float).T
        self._is_log = log > 0
        # A stepped range is widened by half a step, so that its ends are as likely as the rest.
        self._start = self._warped(self._low - self._step / 2)
        width = self._warped(high + self._step / 2) - self._start
        self._width = np.where(width > 0, width, 1.0)
        self._stepped = np.flatnonzero((self._step > 0) & ~self.is_choice)
        sizes = np.where(self.is_choice, self.counts, 1).astype(int)
        self.column_of_feature = np.repeat(np.arange(len(each)), sizes)
        self.is_one_hot = self.is_choice[self.column_of_feature]
        self._choice_of_feature = np.concatenate([np.arange(size) for size in sizes])

    def __len__(self) -> int:
        return len(self.distributions)

    def scaled(self, stored: Array) -> Array:
        """The rows for the values of `stored_number`. Those of an older range may lie outside."""
        return np.where(self.is_choice, stored, (self._warped(stored) - self._start) / self._width)

    def random(self, count: int, rng: np.random.Generator) -> Array:
        shares = rng.random((count, len(self)))
        return np.where(self.is_choice, np.floor(shares * self.counts.clip(max=2**53)), shares)

    def snapped(self, rows: Array) -> Array:
        """The nearest rows that the space has."""
        rows = np.where(
            self.is_choice, rows.clip(max=self.counts - 1), rows.clip(_MARGIN, 1 - _MARGIN)
        )
        if len(stepped := self._stepped):
            numbers, low, step = self._numbers(rows), self._low[stepped], self._step[stepped]
            steps = np.rint((numbers[:, stepped] - low) / step).clip(0, self.counts[stepped] - 1)
            numbers[:, stepped] = low + steps * step
            rows[:, stepped] = self.scaled(numbers)[:, stepped]
        return rows

    def features(self, rows: Array) -> Array:
        """What a model sees: an absent number is in the middle, and a choice is one-hot."""
        values = rows[:, self.column_of_feature]
        one_hot = _CHOICE_WEIGHT * (values == self._choice_of_feature)
        numbers = np.where(np.isnan(values), 0.5, values.clip(-_FAR, _FAR))
        return np.where(self.is_one_hot, one_hot, numbers)

    def edges(self, rows: Array, sharpness: int) -> Array:
        """For each range with many values: 1 at its ends, and nearly 0 elsewhere."""
        has_edges = ~self.is_choice & (self.counts >= _FEWEST_WITH_EDGES)
        offsets = np.nan_to_num(2 * rows[:, has_edges].clip(0, 1) - 1)
        edges: Array = (offsets * offsets) ** (sharpness // 2)
        return edges

    def params(self, row: Array) -> dict[str, Any]:
        numbers = np.where(self.is_choice, row, self._numbers(row)).tolist()
        return {
            name: each.to_external_repr(number)
            if isinstance(each, CategoricalDistribution)
            else nearest(number, each)
            for (name, each), number in zip(self.distributions.items(), numbers, strict=True)
            if not math.isnan(number)
        }

    def _warped(self, numbers: Array) -> Array:
        return np.where(self._is_log, np.log(np.maximum(numbers, np.finfo(float).tiny)), numbers)

    def _numbers(self, rows: Array) -> Array:
        warped = self._start + rows * self._width
        return np.where(self._is_log, np.exp(np.where(self._is_log, warped, 0)), warped)


def _bounds(distribution: BaseDistribution) -> tuple[float, float, float, bool]:
    """Its low end, its high end, its step or 0, and whether it is in logs."""
    if isinstance(distribution, Range):
        return distribution.low, distribution.high, distribution.step or 0, distribution.log
    return 0, 1, 0, False
