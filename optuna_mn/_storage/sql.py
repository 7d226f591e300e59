"""A back end that writes Optuna's tables on PostgreSQL and SQLite in few statements.

Optuna's own storage takes a transaction and several statements for each value. What is left on
the critical path, ending one trial and starting the next, takes two transactions here. Each one
is atomic, and recognises its own work when it is repeated after a lost reply.
"""

from __future__ import annotations

import contextlib
import datetime
import itertools
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import optuna
import sqlalchemy as sa
from optuna.distributions import distribution_to_json
from optuna.exceptions import StorageInternalError, UpdateFinishedTrialError
from optuna.storages import BaseStorage, RDBStorage
from optuna.trial import FrozenTrial, TrialState

from optuna_mn._storage import internals
from optuna_mn._storage.backend import Attrs, Backend, End, Write

_MODELS = internals.models()
_PLACEHOLDERS = {"pysqlite": "?", "psycopg2": "%s", "psycopg": "%s"}
_ROWS_AT_ONCE = 1_000

_SCAN = """
    SELECT 'trial', trial_id, CAST(state AS TEXT), NULL FROM trials
    WHERE study_id = ? AND (trial_id > ? OR state IN ('RUNNING', 'WAITING'))
    UNION ALL SELECT 'user', 0, key, value_json FROM study_user_attributes WHERE study_id = ?
    UNION ALL SELECT 'system', 0, key, value_json FROM study_system_attributes WHERE study_id = ?"""
# Optuna takes the same lock, which is what keeps trial numbers distinct.
_LOCK_STUDY = "SELECT 1 FROM studies WHERE study_id = ? FOR UPDATE"
_CREATE = """
    INSERT INTO trials (study_id, number, state, datetime_start, datetime_complete)
    VALUES (?, (SELECT count(*) FROM trials WHERE study_id = ?), ?, ?, ?)
    RETURNING trial_id, number"""
_EXISTS = "SELECT 1 FROM trials WHERE trial_id = ?"
_CLAIM = """
    UPDATE trials SET state = 'RUNNING', datetime_start = ?
    WHERE trial_id = ? AND (state = 'WAITING' OR (state = 'RUNNING' AND datetime_start = ?))"""
_HOLD = "UPDATE trials SET state = state WHERE trial_id = ? AND state = 'RUNNING'"
_END = """
    UPDATE trials SET state = ?, datetime_complete = ?
    WHERE trial_id = ? AND state IN ('RUNNING', 'WAITING')"""
_ENDED = "SELECT 1 FROM trials WHERE trial_id = ? AND datetime_complete = ?"
_BEAT = """
    INSERT INTO trial_heartbeats (trial_id, heartbeat) VALUES (?, CURRENT_TIMESTAMP)
    ON CONFLICT (trial_id) DO UPDATE SET heartbeat = excluded.heartbeat"""


def _typed(to_stored: Callable[[float], tuple[Any, Any]]) -> Callable[[Any], Sequence[Any]]:
    """A number as Optuna stores it, with a second column that tells infinity and NaN."""

    def cells(value: Any) -> Sequence[Any]:
        number, kind = to_stored(float(value))
        return number, kind.name

    return cells


class _Table(NamedTuple):
    name: str
    key: str
    """The column that names a row within its trial."""
    columns: tuple[str, ...]
    cells: Callable[[Any], Sequence[Any]]

    def upsert(self, rows: int) -> str:
        row = f"(?, ?{', ?' * len(self.columns)})"
        return (
            f"INSERT INTO {self.name} (trial_id, {self.key}, {', '.join(self.columns)}) "
            f"VALUES {', '.join([row] * rows)} ON CONFLICT (trial_id, {self.key}) DO UPDATE SET "
            + ", ".join(f"{column} = excluded.{column}" for column in self.columns)
        )


_TABLES = {
    "param": _Table(
        "trial_params",
        "param_name",
        ("param_value", "distribution_json"),
        lambda value: (float(value[0]), distribution_to_json(value[1])),
    ),
    "report": _Table(
        "trial_intermediate_values",
        "step",
        ("intermediate_value", "intermediate_value_type"),
        _typed(_MODELS.TrialIntermediateValueModel.intermediate_value_to_stored_repr),
    ),
    "user": _Table("trial_user_attributes", "key", ("value_json",), lambda v: [json.dumps(v)]),
    "system": _Table("trial_system_attributes", "key", ("value_json",), lambda v: [json.dumps(v)]),
    "value": _Table(
        "trial_values",
        "objective",
        ("value", "value_type"),
        _typed(_MODELS.TrialValueModel.value_to_stored_repr),
    ),
}


def suits(storage: BaseStorage) -> bool:
    """A subclass does not, since its overrides must be called."""
    direct = internals.uncached(storage)
    if type(direct) is not RDBStorage or direct.engine.driver not in _PLACEHOLDERS:
        return False
    return internals.has_known_schema(direct) and direct.engine.dialect.insert_returning


class SqlBackend(Backend):
    direct: RDBStorage

    def __init__(self, storage: BaseStorage, study_id: int) -> None:
        super().__init__(storage, study_id)
        self._driver = self.direct.engine.driver
        self._is_sqlite = self.direct.engine.name == "sqlite"
        self._connection: sa.Connection | None = None
        self._unsent: list[tuple[str, Sequence[Any]]] = []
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
        parsed, study = {}, self.study_id
        for kind, trial_id, key, text in self._ask(_SCAN, study, self._seen, study, study):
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
                is_open = self._ask(_HOLD, trial_id).rowcount
            else:
                is_open = self._ask(_END, end.state.name, _utc(end.time), trial_id).rowcount
                if not is_open and self._ask(_ENDED, trial_id, _utc(end.time)).first():
                    return
            if not is_open:
                raise UpdateFinishedTrialError("The trial was finished by another worker.")
            self._insert(trial_id, writes, end.values if end else None)

    def finished(self, trial: FrozenTrial) -> FrozenTrial:
        return trial

    def creation(self, template: FrozenTrial | None) -> Callable[[], FrozenTrial]:
        trial = template or optuna.create_trial(state=TrialState.RUNNING)
        row = (trial.state.name, _utc(trial.datetime_start), _utc(trial.datetime_complete))
        attempt: Any = None

        def create() -> FrozenTrial:
            nonlocal attempt
            with self._transaction():
                if not self._is_sqlite:
                    self._tell(_LOCK_STUDY, self.study_id)
                # PostgreSQL never gives an id out twice, and SQLite never loses a reply.
                earlier = attempt and not self._is_sqlite
                if not (earlier and self._ask(_EXISTS, attempt.trial_id).first()):
                    attempt = self._ask(_CREATE, self.study_id, self.study_id, *row).one()
                    self._insert(attempt.trial_id, _writes_of(trial), trial.values)
                    if template is None:
                        self._first_beat(attempt.trial_id)
            if template is not None:
                return self.direct.get_trial(attempt.trial_id)
            return internals.with_ids(trial, attempt.trial_id, attempt.number)

        return create

    def claim(self, trial_id: int) -> Callable[[], bool]:
        time = _utc(datetime.datetime.now())

        def claim() -> bool:
            with self._transaction():
                won = bool(self._ask(_CLAIM, time, trial_id, time).rowcount)
                if won:
                    self._first_beat(trial_id)
            return won

        return claim

    def beat(self, trial_id: int) -> None:
        self._ask(_BEAT, trial_id)

    def disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            with contextlib.suppress(sa.exc.SQLAlchemyError):
                connection.close()
        super().disconnect()

    def _first_beat(self, trial_id: int) -> None:
        """In the transaction that starts the trial, since one without a beat never lapses."""
        if self.heartbeat_interval is not None:
            self._tell(_BEAT, trial_id)

    def _insert(
        self, trial_id: int, writes: Sequence[Write], values: Sequence[float] | None
    ) -> None:
        latest: dict[str, dict[Any, Any]] = {"value": dict(enumerate(values or ()))}
        for _, kind, key, value in writes:
            latest.setdefault(kind, {})[key] = value
        for name, by_key in latest.items():
            table = _TABLES[name]
            rows = [(trial_id, key, *table.cells(value)) for key, value in by_key.items()]
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                some = rows[start : start + _ROWS_AT_ONCE]
                self._tell(table.upsert(len(some)), *itertools.chain(*some))

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        self._tell("BEGIN IMMEDIATE" if self._is_sqlite else "BEGIN")
        try:
            yield
            self._ask("COMMIT")
        except BaseException:
            self._unsent.clear()
            with contextlib.suppress(StorageInternalError):
                self._ask("ROLLBACK")
            raise

    def _tell(self, statement: str, *values: Any) -> None:
        """Run a statement along with the next one whose result is needed."""
        self._unsent.append((statement, values))

    def _ask(self, statement: str, *values: Any) -> Any:
        batch, self._unsent = [*self._unsent, (statement, values)], []
        if self._driver == "psycopg2":
            # It takes several statements in one round trip.
            texts, all_values = zip(*batch, strict=True)
            batch = [(";".join(texts), list(itertools.chain(*all_values)))]
        try:
            if self._connection is None:
                # A read then takes one round trip, where a transaction around it would take three.
                connection = self.direct.engine.connect()
                self._connection = connection.execution_options(isolation_level="AUTOCOMMIT")
            for text, its_values in batch:
                marked = text.replace("?", _PLACEHOLDERS[self._driver])
                result = self._connection.exec_driver_sql(marked, tuple(its_values))
            return result
        except sa.exc.SQLAlchemyError as error:
            reason = str(getattr(error, "orig", error)).strip()
            raise StorageInternalError(f"The database said: {reason}") from error


def _utc(local: datetime.datetime | None) -> str | None:
    if local is None:
        return None
    return local.astimezone(datetime.timezone.utc).strftime("%Y-%m-%d %H:%M:%S.%f")


def _writes_of(trial: FrozenTrial) -> list[Write]:
    writes = []
    for name, distribution in trial.distributions.items():
        internal = distribution.to_internal_repr(trial.params[name])
        writes.append(Write(None, "param", name, (internal, distribution)))
    writes += [Write(None, "report", int(k), v) for k, v in trial.intermediate_values.items()]
    writes += [Write(None, "user", *item) for item in trial.user_attrs.items()]
    return writes + [Write(None, "system", *item) for item in trial.system_attrs.items()]
