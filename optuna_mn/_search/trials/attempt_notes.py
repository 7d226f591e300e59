"""What an attempt at a trial stores as it reports, and what it takes over from earlier ones."""

from __future__ import annotations

import time
from pathlib import Path
from typing import cast

from optuna.trial import FrozenTrial, Trial

from optuna_mn._attributes import SECONDS_ATTR
from optuna_mn._compat import optuna as internals
from optuna_mn._search.checkpoints import trial_folders

# The running time is stored again once it has grown by both of these, so writes stay few.
_LEAST_SECONDS = 0.25
_LEAST_SHARE = 0.01
# A look for the folder costs more than a report, so a burst of reports gets only one.
_LOOK_EVERY = 0.01


class AttemptNotes:
    def __init__(self, trial: Trial, folder: Path | None) -> None:
        held = cast(FrozenTrial, internals.held_by(trial))
        self.earlier_seconds = 0.0
        """How long the attempts ran from which this one has resumed. Its first report tells."""
        self._trial = trial
        self._unmade_folder = folder
        self._look_at = 0.0
        self._first_inherited_step = min(held.intermediate_values, default=None)
        self._stored_seconds = float(held.system_attrs.get(SECONDS_ATTR, 0.0))

    def on_report(self, step: int, seconds_run: float) -> None:
        if self._unmade_folder and time.monotonic() >= self._look_at:
            if trial_folders.note_if_made(self._trial, self._unmade_folder):
                self._unmade_folder = None
            self._look_at = time.monotonic() + _LOOK_EVERY
        if self._first_inherited_step is not None and step > self._first_inherited_step:
            self.earlier_seconds = self._stored_seconds
        self._first_inherited_step = None
        seconds = self.earlier_seconds + seconds_run
        if abs(seconds - self._stored_seconds) >= max(_LEAST_SECONDS, _LEAST_SHARE * seconds):
            self._stored_seconds = seconds
            trial_id = internals.trial_id(self._trial)
            self._trial.storage.set_trial_system_attr(trial_id, SECONDS_ATTR, seconds)
