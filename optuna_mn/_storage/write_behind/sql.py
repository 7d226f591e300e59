"""A back end that writes Optuna's tables on PostgreSQL and SQLite in few statements.

Optuna's own storage takes a transaction and several statements for each value. What is left on
the critical path, ending one trial and starting the next, takes two transactions here. Each one
is atomic, and recognises its own work when it is repeated after a lost reply.
"""

from __future__ import annotations

import datetime
import itertools
import json
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

from optuna.distributions import distribution_to_json
from optuna.exceptions import UpdateFinishedTrialError
from optuna.storages import BaseStorage, RDBStorage
from optuna.trial import FrozenTrial

from optuna_mn._compat import optuna as internals
from optuna_mn._storage.write_behind.backend import Attrs
from optuna_mn._storage.write_behind.commands import Claim, Create, End, Write, writes_of
from optuna_mn._storage.write_behind.orm import OrmBackend
from optuna_mn._storage.write_behind.sql_connection import PLACEHOLDERS, SqlConnection
from optuna_mn._storage.write_behind.sql_progress import Progress

_MODELS = internals.models()
_ROWS_AT_ONCE = 1_000

# The "+ 0" keeps the planner off the index on `study_id`, which would visit the whole study.
_NEW_TRIALS = "trials WHERE trial_id > ? AND study_id + 0 = ?"
_SCAN = f"""
    SELECT 'trial', trial_id, CAST(state AS TEXT), NULL FROM {_NEW_TRIALS}
    UNION ALL SELECT 'trial', trial_id, CAST(state AS TEXT), NULL FROM trials
        WHERE trial_id IN ({{unfinished}})
    UNION ALL SELECT 'study', 0, study_name, NULL FROM studies WHERE study_id = ?
    UNION ALL SELECT 'user', 0, key, value_json FROM study_user_attributes WHERE study_id = ?
    UNION ALL SELECT 'system', 0, key, value_json FROM study_system_attributes WHERE study_id = ?"""
_IDENTITY = """
    SELECT study_name, (SELECT datetime_start FROM trials WHERE trial_id = ?)
    FROM studies WHERE study_id = ?"""
# Optuna takes the same lock, which keeps trial numbers distinct and a study's ids in order.
_LOCK_STUDY = "SELECT 1 FROM studies WHERE study_id = ? FOR UPDATE"
_CREATE = f"""
    INSERT INTO trials (study_id, number, state, datetime_start, datetime_complete)
    VALUES (?, ? + (SELECT count(*) FROM {_NEW_TRIALS}), ?, ?, ?)
    RETURNING trial_id, number"""
_EXISTS = "SELECT 1 FROM trials WHERE trial_id = ? AND study_id = ? AND number = ?"
_CLAIM = """
    UPDATE trials SET state = 'RUNNING', datetime_start = ?
    WHERE trial_id = ? AND (state = 'WAITING' OR (state = 'RUNNING' AND datetime_start = ?))"""
_HOLD = "UPDATE trials SET state = state WHERE trial_id = ? AND state = 'RUNNING'"
_END = """
    UPDATE trials SET state = ?, datetime_complete = ?
    WHERE trial_id = ? AND state IN ('RUNNING', 'WAITING')"""
_ENDED = "SELECT 1 FROM trials WHERE trial_id = ? AND datetime_complete = ?"
_BEAT = """
    INSERT INTO trial_heartbeats (trial_id, heartbeat) VALUES {rows}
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
    if type(direct) is not RDBStorage or direct.engine.driver not in PLACEHOLDERS:
        return False
    return internals.has_known_schema(direct) and direct.engine.dialect.insert_returning


class SqlBackend(OrmBackend):
    def __init__(self, storage: BaseStorage, study_id: int, study_name: str) -> None:
        super().__init__(storage, study_id, study_name)
        self._sql = SqlConnection(self.direct.engine)
        self._progress = Progress(self._sql)
        self._parsed: dict[str, Any] = {}
        self._watched: dict[int, bool] = {}
        """The trials that `ended` was last asked about, and whether each has been seen to end."""

    def read(
        self, unfinished: Sequence[FrozenTrial], held: Container[int]
    ) -> tuple[list[FrozenTrial], Attrs]:
        before = {internals.trial_id(trial): trial for trial in unfinished}
        states, attrs = self._scan([*before, *self._watched])
        self._watched = {each: states.get(each, "RUNNING") != "RUNNING" for each in self._watched}
        moved = [
            trial_id
            for trial_id, state in states.items()
            if trial_id not in held or (trial_id in before and before[trial_id].state.name != state)
        ]
        trials = internals.read_trials(self.direct, self.study_id, moved) if moved else []
        self._verify_on_sqlite()
        running = [t for i, t in before.items() if t.state.name == states.get(i) == "RUNNING"]
        # This comes last, since it does not give the same reports twice.
        trials += self._progress.read(running)
        self._note_as_read(list(states))
        return trials, attrs

    def ended(self, trial_ids: Sequence[int]) -> list[int]:
        """It takes no statement, since the next `read` looks at these trials too."""
        self._watched = {each: self._watched.get(each, False) for each in trial_ids}
        return [each for each, has_ended in self._watched.items() if has_ended]

    def verify(self) -> None:
        anchor = self._anchor if self._is_sqlite else None
        rows = self._sql.ask(_IDENTITY, internals.trial_id(anchor) if anchor else -1, self.study_id)
        name, started = rows[0] if rows else (None, None)
        if name != self.study_name or (anchor and _local(started) != anchor.datetime_start):
            raise self._deleted()

    def store(self, trial_id: int, writes: Sequence[Write], end: End | None = None) -> None:
        with self._sql.transaction():
            self._verify_on_sqlite()
            if end is None:
                is_open = self._sql.ask(_HOLD, trial_id)
            else:
                is_open = self._sql.ask(_END, end.state.name, _utc(end.time), trial_id)
                if not is_open and self._sql.ask(_ENDED, trial_id, _utc(end.time)):
                    return
            if not is_open:
                raise UpdateFinishedTrialError("The trial was finished by another worker.")
            self._insert(trial_id, writes, end.values if end else None)

    def finished(self, trial: FrozenTrial) -> FrozenTrial:
        return trial

    def create(self, command: Create) -> FrozenTrial | None:
        if command.unique_attr:
            return super().create(command)
        if not command.committed:
            with self._sql.transaction():
                self._insert_trial(command)
            command.committed = True
        assert command.trial_id is not None
        if command.starts_here:
            trial = internals.with_ids(command.trial, command.trial_id, command.number)
            return self._anchored(trial)
        return self._anchored(self.direct.get_trial(command.trial_id))

    def claim(self, command: Claim) -> bool:
        if not command.won:
            time = _utc(command.time)
            with self._sql.transaction():
                self._verify_on_sqlite()
                won = bool(self._sql.ask(_CLAIM, time, command.trial_id, time))
                if won:
                    self._first_beat(command.trial_id)
            command.won = won
        return command.won

    def beat(self, trial_ids: Sequence[int]) -> None:
        with self._sql.transaction():
            self._verify_on_sqlite()
            self._sql.tell(_beats(trial_ids))

    def disconnect(self) -> None:
        self._sql.close()
        super().disconnect()

    def _scan(self, unfinished: Sequence[int]) -> tuple[dict[int, str], Attrs]:
        """The states of these trials and of all new ones, and the study's attributes."""
        statement = _SCAN.format(unfinished=", ".join(map(str, [-1, *unfinished])))
        states: dict[int, str] = {}
        attrs: Attrs = {"user": {}, "system": {}}
        name, parsed = None, {}
        rows = self._sql.ask(statement, self._last_id, *[self.study_id] * 4)
        for kind, trial_id, key, text in rows:
            if kind == "trial":
                states[trial_id] = key
            elif kind == "study":
                name = key
            else:
                # An unchanged attribute stays the same object, so it is not broadcast again.
                parsed[text] = self._parsed[text] if text in self._parsed else json.loads(text)
                attrs[kind][key] = parsed[text]
        if name != self.study_name:
            raise self._deleted()
        self._parsed = parsed
        return states, attrs

    def _verify_on_sqlite(self) -> None:
        """On PostgreSQL no id is used twice, so a write to a deleted study fails by itself."""
        if self._is_sqlite:
            self.verify()

    def _insert_trial(self, command: Create) -> None:
        trial, study = command.trial, self.study_id
        if self._is_sqlite:
            self.verify()
        else:
            self._sql.tell(_LOCK_STUDY, study)
            # PostgreSQL never gives an id out twice, and SQLite never loses a reply.
            if command.trial_id and self._sql.ask(_EXISTS, command.trial_id, study, command.number):
                return
        row = (trial.state.name, _utc(trial.datetime_start), _utc(trial.datetime_complete))
        [(trial_id, number)] = self._sql.ask(
            _CREATE, study, self._count, self._last_id, study, *row
        )
        command.trial_id, command.number = trial_id, number
        self._insert(trial_id, writes_of(trial), trial.values)
        if command.starts_here:
            self._first_beat(trial_id)

    def _first_beat(self, trial_id: int) -> None:
        if self.heartbeat_interval is not None:
            self._sql.tell(_beats([trial_id]))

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
                self._sql.tell(table.upsert(len(some)), *itertools.chain(*some))


def _beats(trial_ids: Sequence[int]) -> str:
    return _BEAT.format(rows=", ".join(f"({each}, CURRENT_TIMESTAMP)" for each in trial_ids))


def _utc(local: datetime.datetime | None) -> str | None:
    if local is None:
        return None
    return local.astimezone(datetime.timezone.utc).strftime("%Y-%m-%d %H:%M:%S.%f")


def _local(utc: object) -> datetime.datetime | None:
    if utc is None:
        return None
    time = datetime.datetime.fromisoformat(str(utc)).replace(tzinfo=datetime.timezone.utc)
    return time.astimezone().replace(tzinfo=None)
