"""The value that a trial would have if it ended now: its last, its best or its mean."""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Iterable

from optuna_mn._metrics import MOST_REPORTS, Watch


def check_value(value: object) -> None:
    match = isinstance(value, str) and re.fullmatch(r"last|best|mean(?::0*([1-9]\d{0,8}))?", value)
    if not match or int(match[1] or 1) > MOST_REPORTS:
        raise ValueError(
            "`value` must be 'last' or 'best', or 'mean', or 'mean:5' for the mean of the last 5 "
            f"reports (at most {MOST_REPORTS}), not {value!r}."
        )


class RunningValue:
    def __init__(self, watch: Watch, earlier: Iterable[float] = ()) -> None:
        self.value = math.nan
        self.rule, _, count = watch.value.partition(":")
        self._sign = 1 if watch.directions[0] == "minimize" else -1
        self._window = collections.deque[float](maxlen=int(count or 0))
        self._total, self._count = 0.0, 0
        for value in earlier:
            self.add(value)

    def add(self, value: float) -> bool:
        """Return whether the running value now comes from this one."""
        if self.rule == "mean" and self._window.maxlen:
            self._window.append(value)
            value = sum(self._window) / len(self._window)
        elif self.rule == "mean":
            self._total, self._count = self._total + value, self._count + 1
            value = self._total / self._count
        elif self.rule == "best" and not self._is_better(value):
            return False
        self.value = value
        return True

    def _is_better(self, value: float) -> bool:
        return math.isnan(self.value) or self._sign * value < self._sign * self.value
