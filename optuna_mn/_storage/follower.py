"""Learning which of a study's trials have changed, without walking through the others."""

from __future__ import annotations

import optuna
from optuna.trial import FrozenTrial

from optuna_mn._compat import optuna as internals
from optuna_mn._storage.mirror import Mirror
from optuna_mn._storage.table import TrialTable


class Follower:
    def __init__(self, study: optuna.Study) -> None:
        self._study = study
        self._source: Mirror | TrialTable | None = None
        self._version = 0
        """How far the source's changes have been looked at."""

    def news(self) -> list[FrozenTrial]:
        """The trials that may have changed since the last call, by number.

        That is all of them at first, and whenever the study's storage has been swapped.
        """
        storage = internals.storage_of(self._study)
        if isinstance(storage, Mirror):
            version = self._version if self._source is storage else 0
            self._source = storage
            trials, self._version = storage.changed_since(version)
            return trials
        if not isinstance(self._source, TrialTable):
            self._source, self._version = TrialTable(), 0
        self._source.catch_up(storage, internals.study_id(self._study))
        trials, self._version = self._source.since(self._version), self._source.version
        return trials
