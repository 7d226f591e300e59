"""Ending a search once a trial has reached the target of a sweep file's metric."""

from __future__ import annotations

import contextlib

import optuna
from optuna.trial import FrozenTrial

from optuna_mn._log import logger
from optuna_mn._sampling import ranking


class Target:
    """A callback. With no value, it does nothing."""

    def __init__(self, value: float | None) -> None:
        self._value = value
        self._is_reached = False

    def is_reached(self, study: optuna.Study) -> bool:
        """By a complete trial of any job. It is said once."""
        # A study with no complete trial has no best one.
        with contextlib.suppress(ValueError):
            if self._value is not None and not self._is_reached:
                sign = ranking.sign_of(study.direction)
                self._is_reached = sign * study.best_value <= sign * self._value
                if self._is_reached:
                    logger.warning(
                        f"Trial {study.best_trial.number} has reached the target, {self._value}, "
                        "so no more trials start. To search on, change the target or remove it."
                    )
        return self._is_reached

    def __call__(self, study: optuna.Study, trial: FrozenTrial) -> None:
        if self.is_reached(study):
            study.stop()
