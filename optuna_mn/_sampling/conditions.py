"""Guessing which parameters a point has, where an objective asks for some only after a choice."""

from __future__ import annotations

import numpy as np

from optuna_mn._sampling.space import Array, Space

# A parameter with more values is seldom a switch, and would explain anything by chance.
_MOST_VALUES = 16
# It stands for ``nan``, which does not equal itself.
_ABSENT = -1e9


class Conditions:
    """For each parameter that some trials lack, it finds the one whose value best explains that."""

    def __init__(self, space: Space, rows: Array) -> None:
        self._rules: list[tuple[int, int, Array]] = []
        """A parameter's column, its parent's, and the parent's values under which it is absent."""
        is_absent = np.isnan(rows)
        self.is_explained: Array = is_absent.sum(axis=0) == 0
        """For each column, whether `applied` knows when it is absent."""
        if not len(children := np.flatnonzero(~self.is_explained)):
            return
        absences = is_absent[:, children].astype(float)
        least_doubt = np.full(len(children), np.inf)
        rules = {}
        for parent in np.flatnonzero((space.counts <= _MOST_VALUES) & (space.counts > 1)).tolist():
            values, groups = np.unique(_labels(rows[:, parent]), return_inverse=True)
            members = groups == np.arange(len(values))[:, None]
            absent = members @ absences
            present = members.sum(axis=1)[:, None] - absent
            # Of two parents that make equally few mistakes, the one with fewer values wins.
            doubt = np.minimum(absent, present).sum(axis=0) + len(values) / (_MOST_VALUES + 2)
            # A parameter is not explained by another that is merely absent with it.
            is_rule = ((present == 0) & (values != _ABSENT)[:, None]).any(axis=0)
            for index in np.flatnonzero(is_rule & (doubt < least_doubt)).tolist():
                least_doubt[index] = doubt[index]
                rules[int(children[index])] = (parent, values[present[:, index] == 0])
        self._rules = [(child, *rules[child]) for child in sorted(rules)]
        self.is_explained[list(rules)] = True

    def applied(self, rows: Array) -> Array:
        """`rows`, in which the parameters that their parents switch off are made absent."""
        for child, parent, values in self._rules:
            rows[(_labels(rows[:, parent])[:, None] == values).any(axis=1), child] = np.nan
        return rows


def _labels(column: Array) -> Array:
    return np.where(np.isnan(column), _ABSENT, column.round(9))
