"""The copy of the study that every rank reads, and the changes that keep it current."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from typing import Any, Protocol

import optuna
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial

from optuna_mn._comm import Transport
from optuna_mn._search.store import TrialStore
from optuna_mn._storage import internals, opening
from optuna_mn._storage.follower import Follower
from optuna_mn._storage.mirror import Mirror
from optuna_mn._storage.values import as_json, as_sent


@dataclasses.dataclass(frozen=True)
class Identity:
    study_id: int
    name: str
    directions: list[StudyDirection]
    stores_json: bool

    @classmethod
    def of(cls, study: optuna.Study) -> Identity:
        stores_json = opening.kind_of(study) != "objects"
        return cls(internals.study_id(study), study.study_name, study.directions, stores_json)


@dataclasses.dataclass(frozen=True)
class Changes:
    trials: list[FrozenTrial]
    attrs: dict[str, dict[str, Any]]


class Publisher:
    """Works out what snapshots lack, given what they held at first and what was sent since."""

    def __init__(self, study: optuna.Study, held: dict[int, FrozenTrial] | None = None) -> None:
        self._study = study
        self._trials = dict(held or {})
        self._attrs: dict[str, dict[str, Any]] = {"user": {}, "system": {}}
        self._follower = Follower(study)

    def changes(self) -> Changes:
        storage, study_id = internals.storage_of(self._study), internals.study_id(self._study)
        changes = Changes([], {})
        for trial in self._follower.news():
            sent = self._trials.get(internals.trial_id(trial))
            if sent is not trial and (sent is None or not sent.state.is_finished()):
                changes.trials.append(trial)
                self._trials[internals.trial_id(trial)] = trial
        for kind, known in self._attrs.items():
            attrs = getattr(storage, f"get_study_{kind}_attrs")(study_id)
            changes.attrs[kind] = {k: v for k, v in attrs.items() if known.get(k, self) is not v}
            known.update(attrs)
        return changes


class Writer(Protocol):
    """The way to the real study's storage."""

    def forward(self, method: str, *args: Any) -> Any: ...


class Snapshot(Mirror):
    """A write goes to the real study on a rank that has a `writer`.

    On every rank that makes it, it also shows here provisionally, until the next changes arrive.
    """

    def __init__(self, identity: Identity, writer: Writer | None) -> None:
        super().__init__(identity.study_id, identity.name, identity.directions)
        self._writer = writer
        self._stored_form = as_json if identity.stores_json else as_sent
        self._confirmed_attrs = self._attrs
        self._provisional: dict[int, FrozenTrial | None] = {}
        """For each trial that shows provisionally, what it hides."""
        self._reads_live = False

    @property
    def writes(self) -> bool:
        return self._writer is not None

    def publisher(self, study: optuna.Study) -> Publisher:
        """A publisher of what `study` has beyond this snapshot."""
        shown = {internals.trial_id(trial): trial for trial in self._trials.select()}
        return Publisher(study, {key: t for key, t in (shown | self._provisional).items() if t})

    def apply(self, changes: Changes) -> None:
        with self._lock:
            while self._provisional:
                trial_id, hidden = self._provisional.popitem()
                if hidden is None:
                    self._trials.remove(trial_id)
                else:
                    self._trials.put(hidden)
            for trial in changes.trials:
                self._trials.put(trial)
            self._attrs = self._confirmed_attrs = {
                kind: attrs | changes.attrs[kind] for kind, attrs in self._confirmed_attrs.items()
            }

    def show(self, trial: FrozenTrial) -> None:
        """Show the effect of a write to this rank, until the next changes arrive."""
        trial_id = internals.trial_id(trial)
        with self._lock:
            self._provisional.setdefault(trial_id, self._trials.get(trial_id))
            self._trials.put(copy.deepcopy(trial))

    @contextlib.contextmanager
    def writing_to(self, writer: Writer) -> Iterator[None]:
        before, self._writer = self._writer, writer
        try:
            yield
        finally:
            self._writer = before

    @contextlib.contextmanager
    def reading_live(self) -> Iterator[None]:
        self._reads_live = True
        try:
            yield
        finally:
            self._reads_live = False

    def _holds(self, study_id: int) -> bool:
        return super()._holds(study_id) and not self._reads_live

    def _elsewhere(self, method: str, *args: Any) -> Any:
        if self._writer is not None:
            return self._writer.forward(method, *args)
        if method.startswith("get_trial"):
            raise KeyError("There is no such trial in this rank's snapshot of the study.")
        raise RuntimeError(f"`{method}` needs the database, which only rank 0 opens.")

    def _set_study_attr(self, kind: str, key: str, value: Any) -> None:
        # Checked on every rank, so that all raise alike.
        stored = self._stored_form(key, value)
        if self.writes:
            self._elsewhere(f"set_study_{kind}_attr", self._study_id, key, value)
        self._attrs = self._attrs | {kind: self._attrs[kind] | {key: stored}}

    def create_new_trial(self, study_id: int, template_trial: FrozenTrial | None = None) -> int:
        if template_trial is None or study_id != self._study_id:
            return int(self._elsewhere("create_new_trial", study_id, template_trial))
        trial = copy.copy(template_trial)
        trial.user_attrs = {k: self._stored_form(k, v) for k, v in trial.user_attrs.items()}
        trial.system_attrs = {k: self._stored_form(k, v) for k, v in trial.system_attrs.items()}
        trial_id = -1 - len(self._provisional)
        if self.writes:
            trial_id = self._elsewhere("create_new_trial", study_id, template_trial)
        self.show(internals.with_ids(trial, trial_id, len(self._trials)))
        return trial_id


def share_snapshot(job: Transport, store: TrialStore | None) -> tuple[str, Snapshot]:
    """Collective: the name of rank 0's study, and a snapshot of it."""

    def describe() -> tuple[Identity, Changes]:
        assert store is not None
        storage, read = internals.storage_of(store.study), Publisher(store.study).changes
        return Identity.of(store.study), opening.in_bounded_time(storage, read)

    identity, changes = job.check_in.from_first("snapshot", describe)
    snapshot = Snapshot(identity, store if job.rank == 0 else None)
    snapshot.apply(changes)
    return identity.name, snapshot
