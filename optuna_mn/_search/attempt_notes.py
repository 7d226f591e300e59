"""What an attempt at a trial stores as it reports, for the sake of its retry."""

from __future__ import annotations

from pathlib import Path

from optuna.trial import Trial

from optuna_mn._search import checkpoints


class AttemptNotes:
    def __init__(self, trial: Trial, folder: Path | None) -> None:
        self._trial = trial
        self._unmade_folder = folder

    def on_report(self) -> None:
        if self._unmade_folder and checkpoints.note_if_made(self._trial, self._unmade_folder):
            self._unmade_folder = None
