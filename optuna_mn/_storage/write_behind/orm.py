"""A back end for any SQL database, and for subclasses of `RDBStorage`, on Optuna's own models.

Starting a trial is done here rather than by Optuna, which neither stores the first heartbeat with
the trial nor recognises a commit whose reply was lost.
"""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sqlalchemy as sa
from optuna.exceptions import StorageInternalError
from optuna.storages import BaseStorage, RDBStorage
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.orm import Session

from optuna_mn._compat import optuna as internals
from optuna_mn._storage.write_behind import errors
from optuna_mn._storage.write_behind.backend import Attrs, Backend
from optuna_mn._storage.write_behind.commands import Claim, Create, End, Write

_MODELS = internals.models()
# About as long as Optuna's own storage goes on trying.
_PAUSES = (0.0, 0.5, 1.0, 2.0)


class OrmBackend(Backend):
    direct: RDBStorage

    def __init__(self, storage: BaseStorage, study_id: int, study_name: str) -> None:
        super().__init__(storage, study_id, study_name)
        self._dialect = self.direct.engine.name
        self._is_sqlite = self._dialect == "sqlite"
        self._anchor: FrozenTrial | None = None
        """SQLite gives a deleted study's ids out again. This trial's start tells the two apart."""

    def read_all(self) -> tuple[list[FrozenTrial], Attrs]:
        trials, attrs = super().read_all()
        started = (t for t in trials if t.datetime_start and t.state != TrialState.WAITING)
        self._anchor = next(started, None)
        self.verify()
        return trials, attrs

    def ended(self, trial_ids: Sequence[int]) -> list[int]:
        trials = _MODELS.TrialModel.__table__.c
        is_over = trials.trial_id.in_(trial_ids), trials.state != TrialState.RUNNING
        with self._session() as session:
            return list(session.scalars(sa.select(trials.trial_id).where(*is_over)))

    def verify(self) -> None:
        super().verify()
        if self._is_sqlite and self._anchor is not None:
            with self._session() as session:
                row = session.get(_MODELS.TrialModel, internals.trial_id(self._anchor))
                if row is None or row.datetime_start != self._anchor.datetime_start:
                    raise self._deleted()

    def store(self, trial_id: int, writes: Sequence[Write], end: End | None = None) -> None:
        with translated():
            super().store(trial_id, writes, end)

    def create(self, command: Create) -> FrozenTrial | None:
        if not command.committed:
            self.verify()
            self._create(command)
            command.committed = True
        if command.trial_id is None:
            return None
        return self._anchored(self.direct.get_trial(command.trial_id))

    def add_unbuffered(self, template: FrozenTrial) -> int:
        """Add a trial outside ``optimize``, where no worker repeats commands, and return its id."""
        command = Create(template)
        for pause in (*_PAUSES, None):
            try:
                self._create(command)
                break
            except StorageInternalError as error:
                if pause is None or not self.may_pass(error):
                    raise
                self.disconnect()
                time.sleep(pause)
        assert command.trial_id is not None
        return command.trial_id

    def claim(self, command: Claim) -> bool:
        if command.won:
            return True
        self.verify()
        # MySQL keeps whole seconds.
        coarse = self._dialect in ("mysql", "mariadb")
        start = command.time.replace(microsecond=0) if coarse else command.time
        trials = _MODELS.TrialModel.__table__
        update = trials.update().where(trials.c.trial_id == command.trial_id)
        with self._session() as session:
            # This takes the row's lock on SQLite too, which ignores FOR UPDATE.
            session.execute(update.values(state=trials.c.state))
            row = _MODELS.TrialModel.find_or_raise_by_id(command.trial_id, session)
            if won := row.state == TrialState.WAITING:
                row.state, row.datetime_start, command.sent = TrialState.RUNNING, start, True
                self._add_first_beat(session, command.trial_id)
            else:
                won = command.sent and row.datetime_start == start
        command.won = bool(won)
        return command.won

    def change_study_attr(self, key: str, change: Callable[[Any], Any]) -> Any:
        studies, attrs = _MODELS.StudyModel.__table__, _MODELS.StudySystemAttributeModel
        update = studies.update().where(studies.c.study_id == self.study_id)
        with self._session() as session:
            # This takes the row's lock on SQLite too, which ignores FOR UPDATE.
            session.execute(update.values(study_name=studies.c.study_name))
            row = session.query(attrs).filter_by(study_id=self.study_id, key=key).one_or_none()
            row = row or attrs(study_id=self.study_id, key=key, value_json="null")
            row.value_json = json.dumps(after := change(json.loads(row.value_json)))
            session.add(row)
        return after

    def disconnect(self) -> None:
        super().disconnect()
        if not self._is_sqlite:
            # After a failover, the pool's other connections lead to the old server too.
            self.direct.engine.dispose()

    def may_pass(self, error: BaseException) -> bool:
        return errors.may_pass(error, self._dialect)

    def _read_changes(self, unfinished: Sequence[FrozenTrial]) -> list[FrozenTrial]:
        trial_ids = [internals.trial_id(trial) for trial in unfinished]
        return internals.read_trials(self.direct, self.study_id, trial_ids, self._last_id)

    def _create(self, command: Create) -> None:
        with self._session() as session:
            # Optuna takes the same lock, which is what keeps trial numbers distinct.
            _MODELS.StudyModel.find_or_raise_by_id(self.study_id, session, for_update=True)
            # A server never gives an id out twice, and SQLite never loses a reply.
            if command.trial_id is not None and not self._is_sqlite:
                row = session.get(_MODELS.TrialModel, command.trial_id)
                if row and (row.study_id, row.number) == (self.study_id, command.number):
                    return
            command.trial_id = None
            row = internals.insert_trial(self.direct, session, self.study_id, command.trial)
            # This comes after the insert, which is when SQLite takes its lock.
            if command.unique_attr and self._holders(session, command) > 1:
                session.rollback()
                return
            command.trial_id, command.number = row.trial_id, row.number
            if command.starts_here:
                self._add_first_beat(session, row.trial_id)

    def _holders(self, session: Session, command: Create) -> int:
        """How many of the study's trials have the command's value of its unique attribute."""
        trials, attrs = _MODELS.TrialModel, _MODELS.TrialSystemAttributeModel
        value = json.dumps(command.trial.system_attrs[command.unique_attr or ""])
        query = session.query(attrs).join(trials).filter(trials.study_id == self.study_id)
        return int(
            query.filter(attrs.key == command.unique_attr, attrs.value_json == value).count()
        )

    def _add_first_beat(self, session: Session, trial_id: int) -> None:
        """In the transaction that starts the trial, since one without a beat never lapses."""
        if self.heartbeat_interval is not None:
            session.add(_MODELS.TrialHeartbeatModel(trial_id=trial_id))

    def _anchored(self, trial: FrozenTrial) -> FrozenTrial:
        if self._anchor is None and trial.datetime_start and trial.state != TrialState.WAITING:
            self._anchor = trial
        return trial

    @contextlib.contextmanager
    def _session(self) -> Iterator[Session]:
        with translated(), Session(self.direct.engine) as session:
            yield session
            session.commit()


@contextlib.contextmanager
def translated() -> Iterator[None]:
    """Raise SQLAlchemy's errors as Optuna's, in the database's own words."""
    try:
        yield
    except (sa.exc.SQLAlchemyError, StorageInternalError) as error:
        # Optuna has one message for every error.
        cause = error.__cause__ if isinstance(error, StorageInternalError) else error
        if not isinstance(cause, sa.exc.SQLAlchemyError):
            raise
        reason = str(getattr(cause, "orig", cause)).strip()
        raise StorageInternalError(f"The database said: {reason}") from cause
