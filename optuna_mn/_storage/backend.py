"""What the write-behind buffer needs from a database, done through Optuna's storage interface."""

from __future__ import annotations

import dataclasses
import datetime
import errno
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from optuna.exceptions import UpdateFinishedTrialError
from optuna.storages import BaseStorage, RDBStorage
from optuna.trial import FrozenTrial, TrialState

from optuna_mn._storage import internals

Attrs = dict[str, dict[str, Any]]

_PASSING_OS_ERRORS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.EHOSTUNREACH)
# PostgreSQL's classes for a lost connection, a deadlock, too many clients, a lock and a shutdown.
_PASSING_SQL_STATES = ("08", "40", "53300", "55P03", "57")
_LASTING_REFUSALS = ("authentication failed", "access denied", "does not exist", "pg_hba.conf")


class Write(NamedTuple):
    trial_id: int | None
    """None for an attribute of the study."""
    kind: Literal["param", "report", "user", "system"]
    key: Any
    value: Any
    """For a parameter, its internal value and its distribution."""


@dataclasses.dataclass
class End:
    state: TrialState
    values: Sequence[float] | None
    time: datetime.datetime = dataclasses.field(default_factory=datetime.datetime.now)
    attempts: int = 0


class Backend:
    """Used by one thread. A call that failed in passing is repeated with the same arguments."""

    def __init__(self, storage: BaseStorage, study_id: int) -> None:
        self.cached = storage
        self.direct = internals.uncached(storage)
        self.study_id = study_id
        self.heartbeat_interval = internals.heartbeat_interval(storage)

    def read_all(self) -> tuple[list[FrozenTrial], Attrs]:
        return self.cached.get_all_trials(self.study_id, deepcopy=False), {
            "user": self.direct.get_study_user_attrs(self.study_id),
            "system": self.direct.get_study_system_attrs(self.study_id),
        }

    def read(
        self, held: Mapping[int, FrozenTrial], own: Collection[int]
    ) -> tuple[list[FrozenTrial], Attrs]:
        """At least the trials that differ from those `held`, except one's `own`."""
        return self.read_all()

    def store(self, trial_id: int, writes: Sequence[Write], end: End | None = None) -> None:
        if end is not None:
            end.attempts += 1
        try:
            for _, kind, key, value in writes:
                if kind == "param":
                    self.direct.set_trial_param(trial_id, key, *value)
                elif kind == "report":
                    self.direct.set_trial_intermediate_value(trial_id, key, value)
                else:
                    getattr(self.direct, f"set_trial_{kind}_attr")(trial_id, key, value)
            if end is not None:
                self.direct.set_trial_state_values(trial_id, end.state, end.values)
        except UpdateFinishedTrialError:
            # An earlier attempt may have arrived although its reply did not.
            if not end or end.attempts == 1 or self.direct.get_trial(trial_id).state != end.state:
                raise

    def finished(self, trial: FrozenTrial) -> FrozenTrial:
        """`trial`, which has just been stored whole, as the database now has it."""
        return self.direct.get_trial(internals.trial_id(trial))

    def creation(self, template: FrozenTrial | None) -> Callable[[], FrozenTrial]:
        """A call that adds one trial, and may be repeated."""
        made: list[int] = []

        def create() -> FrozenTrial:
            if not made:
                made.append(self.direct.create_new_trial(self.study_id, template))
            if template is None:
                self.beat(made[0])
            return self.direct.get_trial(made[0])

        return create

    def claim(self, trial_id: int) -> Callable[[], bool]:
        """A call that starts a waiting trial unless another worker has, and may be repeated."""
        won: list[bool] = []

        def claim() -> bool:
            if not won:
                won.append(self.direct.set_trial_state_values(trial_id, TrialState.RUNNING))
            if won[0]:
                self.beat(trial_id)
            return won[0]

        return claim

    def beat(self, trial_id: int) -> None:
        if self.heartbeat_interval is not None:
            internals.record_heartbeat(self.direct, trial_id)

    def with_heartbeats(self, trial_ids: Collection[int]) -> set[int]:
        """Those of the trials that will lapse if their worker is dead."""
        if not isinstance(self.direct, RDBStorage) or self.heartbeat_interval is None:
            return set()
        beats = internals.models().TrialHeartbeatModel.__table__
        with self.direct.engine.connect() as connection:
            rows = connection.execute(beats.select().where(beats.c.trial_id.in_(trial_ids)))
            return {row.trial_id for row in rows}

    def disconnect(self) -> None:
        self.direct.remove_session()

    def may_pass(self, error: BaseException | None) -> bool:
        """Whether trying again could help."""
        if error is None:
            return False
        if isinstance(error, OSError):
            return isinstance(error, ConnectionError) or error.errno in _PASSING_OS_ERRORS
        if not isinstance(self.direct, RDBStorage):
            return False
        import sqlalchemy.exc

        if not isinstance(error, sqlalchemy.exc.DBAPIError):
            return self.may_pass(error.__cause__)
        reason = str(error.orig).lower()
        if self.direct.engine.name == "sqlite":
            return "locked" in reason or "busy" in reason
        if error.connection_invalidated:
            return True
        state = getattr(error.orig, "pgcode", None) or getattr(error.orig, "sqlstate", None)
        if state and self.direct.engine.name == "postgresql":
            return str(state).startswith(_PASSING_SQL_STATES)
        refused = any(sign in reason for sign in _LASTING_REFUSALS)
        return isinstance(error, sqlalchemy.exc.OperationalError) and not refused
