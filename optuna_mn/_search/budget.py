"""How many more trials one call of ``optimize`` may start."""

from __future__ import annotations

import math

from optuna_mn._options import Limits


class Budget:
    """Counts trials against `n_trials` and `timeout`. The caller says what time it is."""

    def __init__(self, limits: Limits, now: float) -> None:
        self._trials_left = math.inf if limits.n_trials is None else limits.n_trials
        self._deadline = math.inf if limits.timeout is None else now + limits.timeout
        self._stopped = False

    @property
    def trials_left(self) -> float:
        return self._trials_left

    def allows_another(self, now: float) -> bool:
        return not self._stopped and self._trials_left > 0 and now < self._deadline

    def count_start(self) -> None:
        self._trials_left -= 1

    def stop(self) -> None:
        self._stopped = True
