"""The copy of the study that every rank reads, and the changes that keep it current."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import optuna
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial

from optuna_mn._comm import Transport
from optuna_mn._compat import optuna as internals
from optuna_mn._ranks.unread import UnreadTrials
from optuna_mn._search.trials.store import TrialStore
from optuna_mn._storage import opening
from optuna_mn._storage.follower import Follower
from optuna_mn._storage.mirror import Mirror
from optuna_mn._storage.table import TrialTable
from optuna_mn._storage.values import as_json, as_sent

_BYTES_IN_A_BATCH = 1 << 19
# Roughly, in a pickle.
_BYTES_FOR_A_TRIAL = 1000
_BYTES_FOR_A_REPORT = 12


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
    finished_ids: list[int] = dataclasses.field(default_factory=list)
    finished: bytes = b""
    """The pickled list of those trials."""
    unfinished: list[FrozenTrial] = dataclasses.field(default_factory=list)
    attrs: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)


class Publisher:
    """Works out what snapshots lack, given the finished trials that they had at first."""

    def __init__(self, study: optuna.Study, finished_ids: Iterable[int] = ()) -> None:
        self._study = study
        self._finished_ids = set(finished_ids)
        self._unfinished: dict[int, FrozenTrial] = {}
        self._attrs: dict[str, dict[str, Any]] = {"user": {}, "system": {}}
        self._follower = Follower(study)

    def changes(self) -> list[Changes]:
        """One part or more. They are sent one by one, so that no rank needs memory for all."""
        storage, study_id = internals.storage_of(self._study), internals.study_id(self._study)
        finished, unfinished, attrs = [], [], {}
        for trial in self._follower.news():
            if (trial_id := internals.trial_id(trial)) in self._finished_ids:
                continue
            if trial.state.is_finished():
                finished.append(trial)
                self._finished_ids.add(trial_id)
                self._unfinished.pop(trial_id, None)
            elif self._unfinished.get(trial_id) is not trial:
                unfinished.append(trial)
                self._unfinished[trial_id] = trial
        for kind, known in self._attrs.items():
            stored = getattr(storage, f"get_study_{kind}_attrs")(study_id)
            attrs[kind] = {k: v for k, v in stored.items() if known.get(k, self) is not v}
            known.update(stored)
        *earlier, last = (
            Changes(list(map(internals.trial_id, batch)), pickle.dumps(batch))
            for batch in _in_batches(finished)
        )
        return [*earlier, dataclasses.replace(last, unfinished=unfinished, attrs=attrs)]


def _in_batches(trials: Iterable[FrozenTrial]) -> Iterator[list[FrozenTrial]]:
    batch, size = list[FrozenTrial](), 0
    for trial in trials:
        batch.append(trial)
        size += _BYTES_FOR_A_TRIAL + _BYTES_FOR_A_REPORT * len(trial.intermediate_values)
        if size >= _BYTES_IN_A_BATCH:
            yield batch
            batch, size = [], 0
    yield batch


class Writer(Protocol):
    """The way to the real study's storage."""

    def forward(self, method: str, *args: Any) -> Any: ...


class Snapshot(Mirror):
    """A write goes to the real study on a rank that has a `writer`.

    On every rank that makes it, it also shows here provisionally, until the next changes arrive.
    """

    def __init__(self, identity: Identity, writer: Writer | None) -> None:
        super().__init__(identity.study_id, identity.name, identity.directions)
        self._unread = UnreadTrials()
        self._finished_ids: list[int] = []
        self._writer = writer
        self._stored_form = as_json if identity.stores_json else as_sent
        self._confirmed_attrs = self._attrs
        self._provisional: dict[int, FrozenTrial | None] = {}
        """For each trial that shows provisionally, what it hides."""
        self._reads_live = False

    @property
    def writes(self) -> bool:
        return self._writer is not None

    @property
    def _trials(self) -> TrialTable:
        """Finished trials are loaded only once something reads them."""
        with self._lock:
            for trial in self._unread.take():
                self._table.put(trial)
        return self._table

    @_trials.setter
    def _trials(self, table: TrialTable) -> None:
        self._table = table

    def publisher(self, study: optuna.Study) -> Publisher:
        """A publisher of what `study` has beyond this snapshot."""
        return Publisher(study, self._finished_ids)

    def apply(self, changes: Changes) -> None:
        with self._lock:
            while self._provisional:
                trial_id, hidden = self._provisional.popitem()
                if hidden is None:
                    self._table.remove(trial_id)
                else:
                    self._table.put(hidden)
            for trial_id in filter(self._table.__contains__, changes.finished_ids):
                self._table.remove(trial_id)
            if changes.finished_ids:
                self._finished_ids += changes.finished_ids
                self._unread.add(changes.finished)
            for trial in changes.unfinished:
                self._table.put(trial)
            self._attrs = self._confirmed_attrs = {
                kind: attrs | changes.attrs.get(kind, {})
                for kind, attrs in self._confirmed_attrs.items()
            }

    def catch_up(self, job: Transport, label: str, read: Callable[[], list[Changes]]) -> None:
        """Collective: apply the changes that rank 0 reads."""
        parts: list[Changes] = []

        def next_part() -> tuple[Changes, int]:
            parts[:] = parts or read()
            return parts.pop(0), len(parts)

        parts_left = 1
        while parts_left:
            changes, parts_left = job.check_in.from_first(label, next_part)
            self.apply(changes)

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

    def identify() -> Identity:
        assert store is not None
        return Identity.of(store.study)

    def read() -> list[Changes]:
        assert store is not None
        storage = internals.storage_of(store.study)
        return opening.in_bounded_time(storage, Publisher(store.study).changes)

    identity = job.check_in.from_first("study", identify)
    snapshot = Snapshot(identity, store if job.rank == 0 else None)
    snapshot.catch_up(job, "snapshot", read)
    return identity.name, snapshot
