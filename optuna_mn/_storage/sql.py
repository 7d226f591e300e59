"""A back end that writes Optuna's tables on PostgreSQL and SQLite in few statements.

Optuna's own storage takes a transaction and several statements for each value. What is left on
the critical path, ending one trial and starting the next, takes two transactions here. Each one
is atomic, and recognises its own work when it is repeated after a lost reply.
"""

from __future__ import annotations

import contextlib
import datetime
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import optuna
import sqlalchemy as sa
from optuna.distributions import distribution_to_json
from optuna.exceptions import StorageInternalError, UpdateFinishedTrialError
from optuna.storages import BaseStorage, RDBStorage
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.dialects import postgresql, sqlite

from optuna_mn._storage import internals
from optuna_mn._storage.backend import Attrs, Backend, End, Write

_MODELS = internals.models()


def _sql(text: str, *times: str) -> sa.TextClause:
    return sa.text(text).bindparams(*(sa.bindparam(name, type_=sa.DateTime) for name in times))


_SCAN = _sql("""
    SELECT 'trial', trial_id, CAST(state AS TEXT), NULL FROM trials
    WHERE study_id = :study AND (trial_id > :seen OR state IN ('RUNNING', 'WAITING'))
    UNION ALL SELECT 'user', 0, key, value_json FROM study_user_attributes WHERE study_id = :study
    UNION ALL SELECT 'system', 0, key, value_json FROM study_system_attributes
    WHERE study_id = :study""")
# Optuna takes the same lock, which is what keeps trial numbers distinct.
_LOCK_STUDY = _sql("SELECT 1 FROM studies WHERE study_id = :study FOR UPDATE")
_CREATE = _sql(
    """
    INSERT INTO trials (study_id, number, state, datetime_start, datetime_complete)
    VALUES (:study, (SELECT count(*) FROM trials WHERE study_id = :study), :state, :start, :end)
    RETURNING trial_id, number""",
    "start",
    "end",
)
_EXISTS = _sql("SELECT 1 FROM trials WHERE trial_id = :trial")
_CLAIM = _sql(
    """
    UPDATE trials SET state = 'RUNNING', datetime_start = :time
    WHERE trial_id = :trial
    AND (state = 'WAITING' OR (state = 'RUNNING' AND datetime_start = :time))""",
    "time",
)
_HOLD = _sql("UPDATE trials SET state = state WHERE trial_id = :trial AND state = 'RUNNING'")
_END = _sql(
    """
    UPDATE trials SET state = :state, datetime_complete = :time
    WHERE trial_id = :trial AND state IN ('RUNNING', 'WAITING')""",
    "time",
)
_ENDED = _sql("SELECT 1 FROM trials WHERE trial_id = :trial AND datetime_complete = :time", "time")
_BEAT = _sql("""
    INSERT INTO trial_heartbeats (trial_id, heartbeat) VALUES (:trial, CURRENT_TIMESTAMP)
    ON CONFLICT (trial_id) DO UPDATE SET heartbeat = excluded.heartbeat""")

# For each kind of row: its table, the column that names it within a trial, and those it sets.
_TABLES = {
    "param": (_MODELS.TrialParamModel, "param_name", ("param_value", "distribution_json")),
    "report": (
        _MODELS.TrialIntermediateValueModel,
        "step",
        ("intermediate_value", "intermediate_value_type"),
    ),
    "user": (_MODELS.TrialUserAttributeModel, "key", ("value_json",)),
    "system": (_MODELS.TrialSystemAttributeModel, "key", ("value_json",)),
    "value": (_MODELS.TrialValueModel, "objective", ("value", "value_type")),
}
_COLUMNS: dict[str, Callable[[Any], Sequence[Any]]] = {
    "param": lambda value: (value[0], distribution_to_json(value[1])),
    "report": _MODELS.TrialIntermediateValueModel.intermediate_value_to_stored_repr,
    "user": lambda value: (json.dumps(value),),
    "system": lambda value: (json.dumps(value),),
    "value": _MODELS.TrialValueModel.value_to_stored_repr,
}


def _upserts(insert: Callable[[Any], Any]) -> dict[str, Any]:
    statements = {}
    for kind, (model, key, columns) in _TABLES.items():
        statement = insert(model.__table__)
        statements[kind] = statement.on_conflict_do_update(
            index_elements=["trial_id", key],
            set_={column: statement.excluded[column] for column in columns},
        )
    return statements


_UPSERTS = {"postgresql": _upserts(postgresql.insert), "sqlite": _upserts(sqlite.insert)}


def suits(storage: BaseStorage) -> bool:
    """A subclass does not, since its overrides must be called."""
    direct = internals.uncached(storage)
    if type(direct) is not RDBStorage or direct.engine.name not in _UPSERTS:
        return False
    return internals.has_known_schema(direct) and direct.engine.dialect.insert_returning


class SqlBackend(Backend):
    direct: RDBStorage

    def __init__(self, storage: BaseStorage, study_id: int) -> None:
        super().__init__(storage, study_id)
        self._is_sqlite = self.direct.engine.name == "sqlite"
        self._connection: sa.Connection | None = None
        self._seen = -1
        self._parsed: dict[str, Any] = {}

    def read_all(self) -> tuple[list[FrozenTrial], Attrs]:
        trials, attrs = super().read_all()
        self._seen = max(map(internals.trial_id, trials), default=-1)
        return trials, attrs

    def read(
        self, held: Mapping[int, FrozenTrial], own: Collection[int]
    ) -> tuple[list[FrozenTrial], Attrs]:
        states: dict[int, str] = {}
        attrs: Attrs = {"user": {}, "system": {}}
        parsed = {}
        for kind, trial_id, key, text in self._run(_SCAN, study=self.study_id, seen=self._seen):
            if kind == "trial":
                states[trial_id] = key
            else:
                # An unchanged attribute stays the same object, so it is not broadcast again.
                parsed[text] = self._parsed[text] if text in self._parsed else json.loads(text)
                attrs[kind][key] = parsed[text]
        changed = states.keys() - held.keys()
        for trial_id, trial in held.items():
            still_waits = trial.state == TrialState.WAITING and states.get(trial_id) == "WAITING"
            if not (trial.state.is_finished() or still_waits or trial_id in own):
                changed.add(trial_id)
        trials = internals.read_trials(self.direct, self.study_id, changed) if changed else []
        self._seen, self._parsed = max([self._seen, *states]), parsed
        return trials, attrs

    def store(self, trial_id: int, writes: Sequence[Write], end: End | None = None) -> None:
        with self._transaction():
            if end is None:
                is_open = self._run(_HOLD, trial=trial_id).rowcount
            else:
                time = _utc(end.time)
                is_open = self._run(_END, trial=trial_id, state=end.state.name, time=time).rowcount
                if not is_open and self._run(_ENDED, trial=trial_id, time=time).first():
                    return
            if not is_open:
                raise UpdateFinishedTrialError("The trial was finished by another worker.")
            self._insert(trial_id, writes, end.values if end else None)

    def finished(self, trial: FrozenTrial) -> FrozenTrial:
        return trial

    def creation(self, template: FrozenTrial | None) -> Callable[[], FrozenTrial]:
        trial = template or optuna.create_trial(state=TrialState.RUNNING)
        row = {"start": _utc(trial.datetime_start), "end": _utc(trial.datetime_complete)}
        attempt: Any = None

        def create() -> FrozenTrial:
            nonlocal attempt
            with self._transaction():
                if not self._is_sqlite:
                    self._run(_LOCK_STUDY, study=self.study_id)
                # PostgreSQL never gives an id out twice, and SQLite never loses a reply.
                earlier = attempt and not self._is_sqlite
                if not (earlier and self._run(_EXISTS, trial=attempt.trial_id).first()):
                    state = trial.state.name
                    attempt = self._run(_CREATE, study=self.study_id, state=state, **row).one()
                    self._insert(attempt.trial_id, _writes_of(trial), trial.values)
                    if template is None:
                        self.beat(attempt.trial_id)
            if template is not None:
                return self.direct.get_trial(attempt.trial_id)
            return internals.with_ids(trial, attempt.trial_id, attempt.number)

        return create

    def claim(self, trial_id: int) -> Callable[[], bool]:
        time = _utc(datetime.datetime.now())

        def claim() -> bool:
            with self._transaction():
                won = bool(self._run(_CLAIM, trial=trial_id, time=time).rowcount)
                if won:
                    self.beat(trial_id)
            return won

        return claim

    def beat(self, trial_id: int) -> None:
        if self.heartbeat_interval is not None:
            self._run(_BEAT, trial=trial_id)

    def disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            with contextlib.suppress(sa.exc.SQLAlchemyError):
                connection.close()
        super().disconnect()

    def _insert(
        self, trial_id: int, writes: Sequence[Write], values: Sequence[float] | None
    ) -> None:
        rows: dict[str, dict[Any, Any]] = {}
        for _, kind, key, value in writes:
            rows.setdefault(kind, {})[key] = value
        if values is not None:
            rows["value"] = dict(enumerate(values))
        for table, by_key in rows.items():
            _, key_column, columns = _TABLES[table]
            names = ("trial_id", key_column, *columns)
            cells = [(trial_id, key, *_COLUMNS[table](value)) for key, value in by_key.items()]
            upsert = _UPSERTS[self.direct.engine.name][table]
            self._execute(upsert, [dict(zip(names, row, strict=True)) for row in cells])

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        self._run(_sql("BEGIN IMMEDIATE" if self._is_sqlite else "BEGIN"))
        try:
            yield
            self._run(_sql("COMMIT"))
        except BaseException:
            with contextlib.suppress(StorageInternalError):
                self._run(_sql("ROLLBACK"))
            raise

    def _run(self, statement: sa.Executable, **parameters: Any) -> Any:
        return self._execute(statement, parameters)

    def _execute(self, statement: sa.Executable, parameters: Any) -> Any:
        try:
            if self._connection is None:
                # A read then takes one round trip, where a transaction around it would take three.
                connection = self.direct.engine.connect()
                self._connection = connection.execution_options(isolation_level="AUTOCOMMIT")
            return self._connection.execute(statement, parameters)
        except sa.exc.SQLAlchemyError as error:
            reason = str(getattr(error, "orig", error)).strip()
            raise StorageInternalError(f"The database said: {reason}") from error


def _utc(local: datetime.datetime | None) -> datetime.datetime | None:
    return local and local.astimezone(datetime.timezone.utc).replace(tzinfo=None)


def _writes_of(trial: FrozenTrial) -> list[Write]:
    writes = []
    for name, distribution in trial.distributions.items():
        internal = distribution.to_internal_repr(trial.params[name])
        writes.append(Write(None, "param", name, (internal, distribution)))
    writes += [Write(None, "report", *item) for item in trial.intermediate_values.items()]
    writes += [Write(None, "user", *item) for item in trial.user_attrs.items()]
    return writes + [Write(None, "system", *item) for item in trial.system_attrs.items()]
