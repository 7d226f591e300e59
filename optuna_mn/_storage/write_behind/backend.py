"""What the write-behind buffer needs from a database, done through Optuna's storage interface."""

from __future__ import annotations

import json
from collections.abc import Callable, Container, Sequence
from typing import Any

from optuna.exceptions import StorageInternalError, UpdateFinishedTrialError
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState

from optuna_mn._compat import optuna as internals
from optuna_mn._storage import opening, table
from optuna_mn._storage.write_behind import errors
from optuna_mn._storage.write_behind.commands import Claim, Create, End, Write

Attrs = dict[str, dict[str, Any]]


class Backend:
    """Used by one thread. Every method may be repeated with the same arguments."""

    def __init__(self, storage: BaseStorage, study_id: int, study_name: str) -> None:
        self.cached = storage
        self.direct = internals.uncached(storage)
        self.study_id = study_id
        self.heartbeat_interval = opening.interval_of(storage)
        self.study_name = study_name
        self._last_id = -1
        """The highest id of the trials that have been read."""
        self._count = 0
        """How many trials the study has up to that id."""

    def read_all(self) -> tuple[list[FrozenTrial], Attrs]:
        trials, attrs = self.cached.get_all_trials(self.study_id, deepcopy=False), self._attrs()
        self._last_id, self._count = max(map(internals.trial_id, trials), default=-1), len(trials)
        return trials, attrs

    def read(
        self, unfinished: Sequence[FrozenTrial], held: Container[int]
    ) -> tuple[list[FrozenTrial], Attrs]:
        """At least those of the `unfinished` trials that have changed, and new ones not `held`."""
        trials, attrs = self._read_changes(unfinished), self._attrs()
        self.verify()
        self._note_as_read([internals.trial_id(trial) for trial in trials])
        return trials, attrs

    def ended(self, trial_ids: Sequence[int]) -> list[int]:
        """Those of the trials that have finished."""
        return [each for each in trial_ids if self.direct.get_trial(each).state.is_finished()]

    def verify(self) -> None:
        """Raise if the study has been deleted, even if another one now has its id."""
        try:
            if self.direct.get_study_name_from_id(self.study_id) == self.study_name:
                return
        except KeyError:
            pass
        raise self._deleted()

    def store(self, trial_id: int, writes: Sequence[Write], end: End | None = None) -> None:
        self.verify()
        was_sent = end is not None and end.sent
        try:
            for _, kind, key, value in writes:
                if kind == "param":
                    self.direct.set_trial_param(trial_id, key, *value)
                elif kind == "report":
                    self.direct.set_trial_intermediate_value(trial_id, key, value)
                else:
                    getattr(self.direct, f"set_trial_{kind}_attr")(trial_id, key, value)
            if end is not None:
                end.sent = True
                if not self.direct.set_trial_state_values(trial_id, end.state, end.values):
                    raise StorageInternalError("The database refused the trial's end.")
        except UpdateFinishedTrialError:
            if not (end and was_sent and end.matches(self.direct.get_trial(trial_id))):
                raise

    def store_study_attrs(self, writes: Sequence[Write]) -> None:
        self.verify()
        for _, kind, key, value in writes:
            getattr(self.direct, f"set_study_{kind}_attr")(self.study_id, key, value)

    def finished(self, trial: FrozenTrial) -> FrozenTrial:
        """`trial`, which has just been stored whole, as the database now has it."""
        return self.direct.get_trial(internals.trial_id(trial))

    def create(self, command: Create) -> FrozenTrial | None:
        """The new trial, or None if the command's `unique_attr` is taken."""
        if command.sent and command.trial_id is None:
            newer = table.read_changes(self.direct, self.study_id, (), command.number)
            copies = (internals.trial_id(t) for t in newer if _is_copy(t, command.trial))
            command.trial_id = next(copies, None)
        if command.trial_id is None:
            if not command.sent:
                unread = table.read_changes(self.direct, self.study_id, (), self._count)
                command.sent, command.number = True, self._count + len(unread)
            command.trial_id = self.direct.create_new_trial(self.study_id, command.trial)
        return self.direct.get_trial(command.trial_id)

    def claim(self, command: Claim) -> bool:
        if not command.won:
            was_sent, command.sent = command.sent, True
            command.won = self.direct.set_trial_state_values(command.trial_id, TrialState.RUNNING)
            if was_sent and not command.won:
                command.won = internals.journal_claim(self.direct) == command.trial_id
        return command.won

    def change_study_attr(self, key: str, change: Callable[[Any], Any]) -> Any:
        """Replace a system attribute with `change` of it, and return the new value.

        On SQL and on a journal of ours, no other change comes between the read and the write.
        """
        before = self.direct.get_study_system_attrs(self.study_id).get(key)
        if (after := change(before)) != before:
            self.direct.set_study_system_attr(self.study_id, key, after)
        return after

    def beat(self, trial_ids: Sequence[int]) -> None:
        self.verify()
        for trial_id in trial_ids:
            internals.record_heartbeat(self.direct, trial_id)

    def disconnect(self) -> None:
        self.direct.remove_session()

    def close(self) -> None:
        """The buffer is closed, and sends no more heartbeats."""

    def may_pass(self, error: BaseException) -> bool:
        return errors.may_pass(error, None)

    def _read_changes(self, unfinished: Sequence[FrozenTrial]) -> list[FrozenTrial]:
        return table.read_changes(self.direct, self.study_id, unfinished, self._count)

    def _note_as_read(self, trial_ids: Sequence[int]) -> None:
        new = {trial_id for trial_id in trial_ids if trial_id > self._last_id}
        self._last_id, self._count = max(new, default=self._last_id), self._count + len(new)

    def _attrs(self) -> Attrs:
        return {
            "user": self.direct.get_study_user_attrs(self.study_id),
            "system": self.direct.get_study_system_attrs(self.study_id),
        }

    def _deleted(self) -> errors.StudyDeletedError:
        return errors.StudyDeletedError(
            f"The study {self.study_name!r} was deleted from its database while it was running."
        )


def _is_copy(stored: FrozenTrial, template: FrozenTrial) -> bool:
    if template.state != TrialState.WAITING:
        return stored.datetime_start == template.datetime_start and stored.state == template.state
    # Another worker may have started it since, and added attributes.
    pairs = [(template.user_attrs, stored.user_attrs), (template.system_attrs, stored.system_attrs)]
    return all(
        json.dumps(value) == json.dumps(held.get(key))
        for given, held in pairs
        for key, value in given.items()
    )
