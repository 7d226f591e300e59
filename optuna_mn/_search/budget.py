"""How many more trials one call of ``optimize`` may start."""

from __future__ import annotations

import math

from optuna.trial import TrialState

from optuna_mn._options import Limits

MAX_FAILURES_IN_A_ROW = 20


class Budget:
    """Counts trials against `n_trials` and `timeout`. The caller says what time it is."""

    def __init__(self, limits: Limits, now: float) -> None:
        self._trials_left = math.inf if limits.n_trials is None else limits.n_trials
        self._deadline = math.inf if limits.timeout is None else now + limits.timeout
        self._limits_failures = limits.total_trials is not None
        self._failures_in_a_row = 0
        self._stopped = False

    @property
    def trials_left(self) -> float:
        return self._trials_left

    def allows_another(self, now: float) -> bool:
        return not self._stopped and self._trials_left > 0 and now < self._deadline

    def count_start(self) -> None:
        self._trials_left -= 1

    def count_end(self, state: TrialState) -> RuntimeError | None:
        """Return the error that ends the search, if failures keep `total_trials` out of reach."""
        self._failures_in_a_row = self._failures_in_a_row + 1 if state == TrialState.FAIL else 0
        if not self._limits_failures or self._failures_in_a_row != MAX_FAILURES_IN_A_ROW:
            return None
        self.stop()
        return RuntimeError(
            f"{MAX_FAILURES_IN_A_ROW} trials in a row have failed, so `total_trials` may never "
            "be reached. Each trial's user attribute 'optuna_mn:failure' gives its cause."
        )

    def stop(self) -> None:
        self._stopped = True
