"""A back end for a journal that was given by its path. Each command takes the file's lock once."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import Any

from optuna.exceptions import UpdateFinishedTrialError
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState

from optuna_mn._attributes import HEARTBEAT_ATTR
from optuna_mn._compat import optuna as internals
from optuna_mn._storage.journal.beats import Heartbeat
from optuna_mn._storage.journal.file import JournalFile
from optuna_mn._storage.write_behind.backend import Attrs, Backend
from optuna_mn._storage.write_behind.commands import Claim, Create, End, Write


class JournalBackend(Backend):
    def __init__(
        self, storage: BaseStorage, study_id: int, study_name: str, file: JournalFile
    ) -> None:
        super().__init__(storage, study_id, study_name)
        self.heartbeat = Heartbeat(file.path)
        self._file = file

    def read_all(self) -> tuple[list[FrozenTrial], Attrs]:
        if interval := self.heartbeat_interval:
            self.heartbeat.beat()
            # A wait for a dead job's lock must not make this job look dead too.
            self._file.lock.while_waiting = lambda: self.heartbeat.beat_if_older(interval)
        return super().read_all()

    def read(
        self, unfinished: Sequence[FrozenTrial], held: Container[int]
    ) -> tuple[list[FrozenTrial], Attrs]:
        with self._file.one_view():
            return super().read(unfinished, held)

    def ended(self, trial_ids: Sequence[int]) -> list[int]:
        with self._file.one_view():
            return super().ended(trial_ids)

    def store(self, trial_id: int, writes: Sequence[Write], end: End | None = None) -> None:
        def store() -> None:
            self.verify()
            if (stored := self.direct.get_trial(trial_id)).state.is_finished():
                if end and end.sent and end.matches(stored):
                    return
                raise UpdateFinishedTrialError("The trial was finished by another worker.")
            # A parameter may be refused as it is read back, and the trial must not end without it.
            if end and any(write.kind == "param" for write in writes):
                self._append(trial_id, writes, None)
                self._append(trial_id, (), end)
            else:
                self._append(trial_id, writes, end)

        self._file.exclusively(store)

    def create(self, command: Create) -> FrozenTrial | None:
        if command.starts_here:
            command.trial.system_attrs = self._marks()
        create = super().create

        def create_once() -> FrozenTrial | None:
            if attr := command.unique_attr:
                trials = self.direct.get_all_trials(self.study_id, deepcopy=False)
                if any(
                    t.system_attrs.get(attr) == command.trial.system_attrs[attr] for t in trials
                ):
                    return None
            return create(command)

        return self._file.exclusively(create_once)

    def claim(self, command: Claim) -> bool:
        claim, trial_id = super().claim, command.trial_id

        def mark_and_claim() -> bool:
            if self.direct.get_trial(trial_id).state == TrialState.WAITING:
                for key, value in self._marks().items():
                    self.direct.set_trial_system_attr(trial_id, key, value)
            return claim(command)

        return self._file.exclusively(mark_and_claim)

    def change_study_attr(self, key: str, change: Callable[[Any], Any]) -> Any:
        store = super().change_study_attr
        return self._file.exclusively(lambda: store(key, change))

    def beat(self, trial_ids: Sequence[int]) -> None:
        self.heartbeat.beat()

    def close(self) -> None:
        self._file.lock.while_waiting = lambda: None
        self.heartbeat.remove()

    def _marks(self) -> dict[str, Any]:
        """They are stored no later than the trial's start, since one without never lapses."""
        return {HEARTBEAT_ATTR: self.heartbeat.name} if self.heartbeat_interval else {}

    def _append(self, trial_id: int, writes: Sequence[Write], end: End | None) -> None:
        with self._file.in_one_append() as lines:
            super().store(trial_id, writes, end)
        # Optuna raises at each line of ours that it refuses, and goes on after it at the next read.
        refusals = []
        for _ in lines:
            try:
                internals.catch_up(self.direct)
                break
            except (UpdateFinishedTrialError, ValueError) as error:
                refusals.append(error)
        if refusals:
            raise refusals[0]
