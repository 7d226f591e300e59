"""The progress bar of one call of ``optimize``."""

from __future__ import annotations

import time

from optuna.trial import TrialState

from optuna_mn._compat import optuna as internals
from optuna_mn._options import Limits
from optuna_mn._search.trials.store import COUNTED, TrialStore


class Progress:
    """Shows nothing before `open`, or if no bar was asked for."""

    def __init__(self, store: TrialStore, limits: Limits) -> None:
        self._store = store
        self._limits = limits
        self._began = time.monotonic()
        self._bar: internals.ProgressBar | None = None

    def open(self) -> None:
        limits = self._limits
        if not limits.show_progress_bar:
            return
        counts = [] if limits.n_trials is None else [limits.n_trials]
        if limits.total_trials is not None:
            counts.append(max(0, limits.total_trials - self._store.count_done()))
        if (length := min(counts, default=None)) != 0:
            self._bar = internals.ProgressBar(True, length, limits.timeout)

    def advance(self, state: TrialState) -> None:
        if self._bar is not None and (state in COUNTED or self._limits.total_trials is None):
            self._bar.update(time.monotonic() - self._began, self._store.study)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
