"""How many more trials one call of ``optimize`` may start."""

from __future__ import annotations

import math

from optuna_mn._options import Limits


class Budget:
    """Counts trials against `n_trials` and `timeout`. The caller says what time it is."""

    def __init__(self, limits: Limits, now: float) -> None:
        self._trials_left = math.inf if limits.n_trials is None else limits.n_trials
        self._deadline = math.inf if limits.timeout is None else now + limits.timeout
        self._owes_a_trial = limits.timeout is not None and limits.timeout > 0
        """As in Optuna, the first trial runs however long it takes to get ready for it."""
        self._stopped = False

    @property
    def trials_left(self) -> float:
        return self._trials_left

    def allows_another(self, now: float) -> bool:
        has_time = now < self._deadline or self._owes_a_trial
        return not self._stopped and self._trials_left > 0 and has_time

    def count_start(self) -> None:
        self._trials_left -= 1
        self._owes_a_trial = False

    def count_wait(self) -> None:
        """The search has to wait for another job or a host, so `timeout` applies from now on."""
        self._owes_a_trial = False

    def stop(self) -> None:
        self._stopped = True
