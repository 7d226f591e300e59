"""Letting a retry go on with the curve that it has inherited."""

from __future__ import annotations

import contextlib
from typing import cast

from optuna.trial import FrozenTrial, Trial

from optuna_mn._attributes import HISTORY_ATTR, REPLACED_ATTR
from optuna_mn._compat import optuna as internals


def continue_curve(trial: Trial) -> None:
    """Optuna's trial would ignore a report of an inherited step, and be pruned on old values."""
    held = cast(FrozenTrial, internals.held_by(trial))
    if HISTORY_ATTR in held.system_attrs and held.intermediate_values:
        curve = _Curve(trial, held.intermediate_values)
        vars(trial).update(report=curve.report, should_prune=curve.should_prune)


class _Curve:
    def __init__(self, trial: Trial, reports: dict[int, float]) -> None:
        self._trial = trial
        self._reports = reports
        """The trial's own dict, which grows with each report."""
        self._inherited = set(reports)
        """The steps that this attempt has not reported itself."""
        self._last_inherited = max(reports)

    def report(self, value: float, step: int) -> None:
        # Optuna says what is wrong with such arguments.
        with contextlib.suppress(TypeError, ValueError):
            value, step = float(value), int(step)
        if not (isinstance(value, float) and isinstance(step, int) and step in self._inherited):
            return Trial.report(self._trial, value, step)
        trial_id = internals.trial_id(self._trial)
        self._trial.storage.set_trial_intermediate_value(trial_id, step, value)
        # A replaced report keeps its row, so other jobs on a SQL database need to be told.
        self._trial.storage.set_trial_system_attr(
            trial_id, REPLACED_ATTR, [self._trial.number, step]
        )
        self._reports[step] = value
        self._inherited.remove(step)

    def should_prune(self) -> bool:
        has_advanced = max(self._reports) > self._last_inherited
        return has_advanced and Trial.should_prune(self._trial)
