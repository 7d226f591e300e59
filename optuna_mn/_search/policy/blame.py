"""Which hosts are blamed, and for how long they rest.

A blamed host first rests, and takes no trial. It is then on probation, and takes one new trial at a
time. A report or a result there clears it, and a failure has it rest for twice as long.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

from optuna_mn._search.policy import events

K = TypeVar("K")
V = TypeVar("V")

MAX_CRASHES_ON_A_HOST = 5
FIRST_REST = 15.0
LONGEST_REST = 600.0
PATIENCE = 600.0
"""The seconds for which a search waits for a host that it cannot do without."""


@dataclasses.dataclass(frozen=True)
class Rest:
    cause: str
    began: float
    seconds: float
    until: float
    failing_since: float
    """Since when this search has seen nothing but failures on the host."""

    @property
    def is_past_patience(self) -> bool:
        return self.began >= self.failing_since + PATIENCE


@dataclasses.dataclass(frozen=True)
class Streak:
    """Crashes in a row on one host."""

    count: int
    since: float


@dataclasses.dataclass(frozen=True)
class Hosts:
    rests: Mapping[str, Rest] = dataclasses.field(default_factory=dict)
    """The latest rest of each host that is blamed. Once that is over, it is on probation."""
    streaks: Mapping[str, Streak] = dataclasses.field(default_factory=dict)
    reporting: Mapping[int, Sequence[str]] = dataclasses.field(default_factory=dict)
    """The hosts of each running trial that has reported. It shows that they work."""
    progress_at: float = -math.inf
    """When a trial on any host last reported or succeeded."""

    def blamed_after(self, host: str, time: float) -> bool:
        return host in self.rests and self.rests[host].began >= time


def step(state: Hosts, event: events.Event, now: float) -> Hosts:
    if isinstance(event, events.Ended):
        reporting = _without(state.reporting, [event.trial])
        state = dataclasses.replace(state, reporting=reporting)
    match event:
        case events.NewSearch():
            rests = {h: dataclasses.replace(r, failing_since=now) for h, r in state.rests.items()}
            return dataclasses.replace(state, rests=rests, reporting={})
        case events.Reported(trial, hosts):
            if state.reporting.get(trial) != hosts:
                state = dataclasses.replace(state, reporting={**state.reporting, trial: hosts})
            return _after_progress(state, hosts, now)
        case events.Succeeded(_, hosts) if hosts:
            return _after_progress(state, hosts, now)
        case events.Raised(hosts=hosts):
            return dataclasses.replace(state, streaks=_without(state.streaks, hosts))
        case events.Crashed():
            return _after_crash(state, event, now)
        case events.HostFailed(hosts, cause, began):
            # A host that is blamed already explains the failure, so the others are spared.
            suspects = [host for host in hosts if host in state.rests] or hosts
            return _resting(state, suspects, cause, began, now)
        case events.ShortOfSlots():
            rests = {host: _hurried(rest) for host, rest in state.rests.items()}
            return dataclasses.replace(state, rests=rests)
    return state


def _after_progress(state: Hosts, hosts: Sequence[str], now: float) -> Hosts:
    rests = state.rests
    for host in filter(rests.__contains__, hosts):
        if now < rests[host].until:
            rests = {**rests, host: dataclasses.replace(rests[host], failing_since=now)}
        else:
            rests = _without(rests, [host])
    streaks = _without(state.streaks, hosts)
    return _judged(Hosts(rests, streaks, state.reporting, now), now)


def _after_crash(state: Hosts, crash: events.Crashed, now: float) -> Hosts:
    working = {host for hosts in state.reporting.values() for host in hosts}
    suspects = [host for host in crash.hosts if host not in working]
    if blamed := [host for host in suspects if host in state.rests]:
        cause = f"Trials keep failing there. The last: {crash.failure.message}"
        return _resting(state, blamed, cause, crash.began, now)
    streaks = dict(state.streaks)
    for host in suspects:
        streak = streaks.get(host, Streak(0, now))
        streaks[host] = Streak(streak.count + 1, streak.since)
    return _judged(dataclasses.replace(state, streaks=streaks), now)


def _judged(state: Hosts, now: float) -> Hosts:
    """Progress on a host ends its streak, so any progress since a streak began was elsewhere."""
    bad = [
        host
        for host, streak in state.streaks.items()
        if streak.count >= MAX_CRASHES_ON_A_HOST and streak.since < state.progress_at
    ]
    if not bad:
        return state
    cause = (
        f"{MAX_CRASHES_ON_A_HOST} trials in a row have died, timed out or had their command fail "
        "there, while trials on other hosts got further."
    )
    return _resting(state, bad, cause, now, now)


def _resting(state: Hosts, hosts: Sequence[str], cause: str, began: float, now: float) -> Hosts:
    rests = dict(state.rests)
    for host in hosts:
        if (last := rests.get(host)) is None:
            rests[host] = Rest(cause, now, FIRST_REST, now + FIRST_REST, now)
        # Work that began before the host's last rest fails for a cause that is counted already.
        elif began >= last.until:
            seconds = min(2 * last.seconds, LONGEST_REST)
            rests[host] = Rest(cause, now, seconds, now + seconds, last.failing_since)
    return dataclasses.replace(state, rests=rests, streaks=_without(state.streaks, hosts))


def _hurried(rest: Rest) -> Rest:
    """A search that cannot go on tries each host soon, and once more before it gives up."""
    if rest.began < rest.failing_since:
        return dataclasses.replace(rest, until=min(rest.until, rest.began + FIRST_REST))
    if rest.is_past_patience:
        return rest
    return dataclasses.replace(rest, until=min(rest.until, rest.failing_since + PATIENCE))


def _without(mapping: Mapping[K, V], keys: Sequence[K]) -> Mapping[K, V]:
    if not any(key in mapping for key in keys):
        return mapping
    return {key: value for key, value in mapping.items() if key not in keys}
