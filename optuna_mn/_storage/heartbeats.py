"""Telling a dead worker's trial from a live one's, whatever their time zones."""

from __future__ import annotations

import datetime
from collections.abc import Collection
from typing import NamedTuple

from optuna.storages import RDBStorage

from optuna_mn._storage import internals

# Any two time zones differ by a multiple of a quarter of an hour, and by 26 hours at most.
_ZONE_STEP = 900.0
_WIDEST_GAP = 26 * 3600.0
# How far a heartbeat may seem to lie ahead, as after a failover to a server with another clock.
_SKEW = 30.0


class Beat(NamedTuple):
    time: datetime.datetime
    """As stored: on a server, in the time zone of the session that wrote it."""
    age: float
    """Seconds, which are off by the difference between that zone and ours."""


def read(storage: RDBStorage, trial_ids: Collection[int]) -> dict[int, Beat]:
    import sqlalchemy as sa

    beats = internals.models().TrialHeartbeatModel.__table__.c
    query = sa.select(beats.trial_id, beats.heartbeat, sa.func.now())
    with storage.engine.connect() as connection:
        rows = connection.execute(query.where(beats.trial_id.in_(trial_ids))).all()
    return {
        trial_id: Beat(time, (now.replace(tzinfo=None) - time).total_seconds())
        for trial_id, time, now in rows
    }


class Lapses:
    """A heartbeat has lapsed if it is too old in every time zone, or was seen to stand still."""

    def __init__(self, grace: float, *, has_zones: bool) -> None:
        self._grace = grace
        self._has_zones = has_zones
        self._first_seen: dict[tuple[int, datetime.datetime], float] = {}

    @classmethod
    def of(cls, storage: RDBStorage) -> Lapses:
        grace = storage.grace_period or 2 * (storage.heartbeat_interval or 0)
        return cls(grace, has_zones=storage.engine.name != "sqlite")

    def among(self, beats: dict[int, Beat], now: float) -> list[int]:
        """The ids of the trials that have lapsed. `now` is the time on a monotonic clock."""
        keys = [(trial_id, beat.time) for trial_id, beat in beats.items()]
        self._first_seen = {key: self._first_seen.get(key, now) for key in keys}
        return sorted(
            trial_id
            for (trial_id, _), seen in self._first_seen.items()
            if now - seen > self._grace or self._is_too_old(beats[trial_id].age)
        )

    def _is_too_old(self, age: float) -> bool:
        if not self._has_zones:
            return age > self._grace
        return age > _WIDEST_GAP + self._grace or (age + _SKEW) % _ZONE_STEP > self._grace + _SKEW
