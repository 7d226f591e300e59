"""Following a study from outside, without writing to it."""

from __future__ import annotations

from optuna.trial import FrozenTrial

from optuna_mn._storage.table import TrialTable
from optuna_mn._storage.write_behind.backend import Attrs, Backend


class Reader:
    """After the first `refresh`, each reads only the trials that may have changed."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.trials = TrialTable()
        self.attrs: Attrs = {}

    def refresh(self) -> None:
        if not self.attrs:
            return self._merge(*self.backend.read_all())
        for batch in self.trials.to_read_again():
            self._merge(*self.backend.read(batch, self.trials))

    def _merge(self, trials: list[FrozenTrial], attrs: Attrs) -> None:
        self.trials.put_changed(trials)
        self.attrs = attrs
