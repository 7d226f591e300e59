"""Looking closely at the part of a space where the best trials lie."""

from __future__ import annotations

import numpy as np

from optuna_mn._sampling.space import Array, Space

# About this many standard deviations hold all of a dozen points.
_DEVIATIONS_ACROSS = 3.0


class Frame:
    """A view in which the `leaders` fill the space, even if they lie along a narrow valley.

    It changes only the numbers that all leaders have and that differ between them.
    """

    def __init__(self, space: Space, leaders: Array) -> None:
        differs = (leaders != leaders[:1]).any(axis=0) & ~np.isnan(leaders).any(axis=0)
        self._columns = np.flatnonzero(differs & ~space.is_choice)
        if not (count := len(self._columns)):
            return
        numbers = leaders[:, self._columns]
        self._centre, deviations = numbers.mean(axis=0), numbers.std(axis=0) + 1e-15
        standard = (numbers - self._centre) / deviations
        # Unless there are more leaders than pairs of parameters, they are correlated by chance.
        pairs = count**2 / 2
        doubt = min(1.0, pairs / len(leaders)) ** 2
        correlations = (1 - doubt) * standard.T @ standard / len(leaders) + doubt * np.eye(count)
        variances, axes = np.linalg.eigh(correlations)
        self._stretch = (axes * np.sqrt(variances)) @ axes.T * deviations * _DEVIATIONS_ACROSS
        self._shrink = np.linalg.inv(self._stretch)

    def view(self, rows: Array) -> Array:
        if len(self._columns):
            rows, offsets = rows.copy(), np.nan_to_num(rows[:, self._columns] - self._centre)
            rows[:, self._columns] = 0.5 + offsets @ self._shrink
        return rows

    def steps(self, seen: Array) -> Array:
        """The steps in the space that look like these in the view."""
        if len(self._columns):
            seen[:, self._columns] = seen[:, self._columns] @ self._stretch
        return seen
