"""Telling a dead worker's trial from a live one's, whatever their clocks and time zones."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Mapping
from typing import Generic, NamedTuple, TypeVar

from optuna.storages import BaseStorage, RDBStorage

from optuna_mn._compat import optuna as internals
from optuna_mn._storage import opening

Key = TypeVar("Key", bound=Hashable)

# Any two time zones differ by a multiple of a quarter of an hour, and by 26 hours at most.
_ZONE_STEP = 900.0
_WIDEST_GAP = 26 * 3600.0
# How far a heartbeat may seem to lie ahead, as after a failover to a server with another clock.
_SKEW = 30.0
# The share of the grace that the time between two readings counts for at most. That is two
# intervals of the five, so a job that was stalled with its reader has two more in which to beat.
_LONGEST_GAP = 0.4


class Beat(NamedTuple):
    mark: object
    """It changes with each beat: a server's time, or a counter. It is None if that is missing."""
    age: float = 0.0
    """Seconds by a server's clock, off by the gap between the writer's time zone and ours."""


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


def grace_of(storage: BaseStorage) -> float:
    """The seconds without a beat after which a worker counts as dead."""
    interval, direct = opening.interval_of(storage) or 0, internals.uncached(storage)
    if isinstance(direct, RDBStorage):
        return direct.grace_period or 2 * interval
    return opening.BEATS_BEFORE_LAPSE * interval


class _Seen(NamedTuple):
    beat: Beat
    first: float
    """When it had been read for the first time."""
    last: float
    """When its latest reading began."""
    beat_after: float
    """The beat is known to have come after this time."""
    still_for: float = 0.0
    """For how long it has been watched standing still."""


class Watch(Generic[Key]):
    """Follows heartbeats on this process's own monotonic clock.

    One has lapsed if it is too old in every time zone, or was seen to stand still. A long gap
    between two readings counts only in part, since whatever held up the reader may have held up
    the writer too. So a lapse takes at least four readings. One thread calls `note`, and any may
    ask.
    """

    def __init__(self, grace: float, *, has_zones: bool = False) -> None:
        self._grace = grace
        self._has_zones = has_zones
        self._seen: dict[Key, _Seen] = {}

    @classmethod
    def of(cls, storage: BaseStorage) -> Watch[Key]:
        return cls(grace_of(storage), has_zones=opening.server_of(storage) is not None)

    def note(self, beats: Mapping[Key, Beat], began: float, ended: float) -> None:
        """These are all the heartbeats now. They were read at some point between the two times."""
        seen = {}
        for key, beat in beats.items():
            if (old := self._seen.get(key)) is None:
                seen[key] = _Seen(beat, ended, began, -math.inf)
            elif beat.mark in (old.beat.mark, None):
                gap = max(0.0, began - max(old.first, old.last))
                still_for = old.still_for + min(gap, _LONGEST_GAP * self._grace)
                aged = old.beat._replace(age=beat.age)
                seen[key] = old._replace(beat=aged, last=began, still_for=still_for)
            else:
                seen[key] = _Seen(beat, ended, began, old.last)
        self._seen = seen

    def lapsed(self) -> set[Key]:
        return {
            key
            for key, seen in self._seen.items()
            if seen.still_for > self._grace or self._is_too_old(seen.beat.age)
        }

    def alive(self, since: float) -> set[Key]:
        """Those that have been seen to beat since then, and have not lapsed."""
        return {key for key, seen in self._seen.items() if seen.beat_after >= since} - self.lapsed()

    def _is_too_old(self, age: float) -> bool:
        if not self._has_zones:
            return age > self._grace
        return age > _WIDEST_GAP + self._grace or (age + _SKEW) % _ZONE_STEP > self._grace + _SKEW
