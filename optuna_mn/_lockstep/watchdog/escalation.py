"""What the watchdog does, and when, as a pure function.

From the first sign of trouble, the ranks have ``failure_timeout`` to reach a check-in. Then they
are interrupted. Soon after, the ranks are asked where they are, and the job is ended.
"""

from __future__ import annotations

import dataclasses

from optuna_mn._failure import Failure
from optuna_mn._lockstep.first_cause import Alarm
from optuna_mn._lockstep.phases import (
    Finished,
    Idle,
    Leaving,
    Phase,
    Rebuilding,
    Returning,
    Running,
)
from optuna_mn._outcome import Failed, Outcome

UNWIND_SECONDS = 1.5
ANSWER_SECONDS = 1.5
# After a signal, the last check-in of a trial may be about to succeed.
RETURN_SECONDS = 0.1
# A sampler's `after_trial` may add constraints to a finished trial, and is usually quick.
STORE_SECONDS = 1.0


@dataclasses.dataclass(frozen=True)
class Events:
    """What has happened so far. All but `signal` belong to the current trial."""

    signal: Failure | None = None
    may_save: bool = False
    """The objective handles that signal, and needs its collectives to finish its step."""
    timed_out: bool = False
    own: Alarm | None = None
    heard: Alarm | None = None
    waiting: bool = False
    """This rank is at a check-in."""
    deference: float = 0.0
    """The seconds that this rank leaves to others that are better placed to end the job."""


@dataclasses.dataclass(frozen=True)
class Concern:
    """What the clock is running for. A new concern restarts it."""

    kind: str
    trial: int | None = None


@dataclasses.dataclass(frozen=True)
class Healthy:
    pass


@dataclasses.dataclass(frozen=True)
class _Troubled:
    concern: Concern
    since: float
    until: float


class Grace(_Troubled):
    """The ranks may still reach a check-in by themselves."""


class Interrupted(_Troubled):
    """This rank has been told to leave the objective."""


class Diagnosing(_Troubled):
    """The ranks have been asked where they are."""


@dataclasses.dataclass(frozen=True)
class Ending:
    pass


Escalation = Healthy | Grace | Interrupted | Diagnosing | Ending


@dataclasses.dataclass(frozen=True)
class SendAlarm:
    alarm: Alarm


@dataclasses.dataclass(frozen=True)
class FreePeers:
    """Make collectives on the objective's communicator fail."""


@dataclasses.dataclass(frozen=True)
class Record:
    """Store the trial's end now, since the launcher may kill this rank soon."""

    outcome: Outcome


@dataclasses.dataclass(frozen=True)
class InterruptSearch:
    """Raise the signal's exception in a sampler or a callback."""


@dataclasses.dataclass(frozen=True)
class InterruptMainThread:
    pass


@dataclasses.dataclass(frozen=True)
class CallRoll:
    pass


@dataclasses.dataclass(frozen=True)
class EndJob:
    cause: Outcome | None
    """None if nothing but a timeout is known."""


Action = SendAlarm | FreePeers | Record | InterruptSearch | InterruptMainThread | CallRoll | EndJob


def escalate(
    state: Escalation, phase: Phase, events: Events, now: float, failure_timeout: float
) -> tuple[Escalation, list[Action]]:
    """The next state, and what to do. The actions of `_reactions` come again on every call."""
    concern = _concern(phase, events)
    if isinstance(state, Ending):
        return state, []
    if concern is None:
        return Healthy(), []
    if isinstance(state, Healthy) or state.concern != concern:
        # Most trouble is over by the next call, so this one starts the clock and sends nothing.
        return Grace(concern, now, now + failure_timeout), _reactions(phase, events, 0.0)
    since, actions = state.since, _reactions(phase, events, now - state.since)
    match state:
        case Grace(until=until) if now >= until:
            state = Interrupted(concern, since, now + UNWIND_SECONDS)
            return state, [*actions, InterruptMainThread()]
        case Interrupted(until=until) if now >= until:
            return Diagnosing(concern, since, now + ANSWER_SECONDS), [*actions, CallRoll()]
        case Diagnosing(until=until) if now >= until + events.deference:
            return Ending(), [EndJob(_cause(phase, events))]
    return state, actions


def _concern(phase: Phase, events: Events) -> Concern | None:
    if events.signal:
        return Concern("signal")
    match phase:
        case Rebuilding(trial):
            return Concern("rebuild", trial)
        case Running(trial) | Returning(trial) | Leaving(trial):
            if events.timed_out or events.own or events.heard:
                return Concern("trouble", trial)
    return None


def _reactions(phase: Phase, events: Events, elapsed: float) -> list[Action]:
    actions: list[Action] = []
    if isinstance(phase, Running | Returning | Leaving):
        if elapsed > 0 and events.own and events.own.supersedes(events.heard):
            actions.append(SendAlarm(events.own))
        # A rank that waits at a check-in may yet see the trial end well, so it breaks nothing.
        is_ordered_out = (events.signal and not events.may_save) or events.timed_out
        may_be_blocked = is_ordered_out and not events.waiting
        if not isinstance(phase, Returning) and (events.heard or may_be_blocked):
            actions.append(FreePeers())
    if events.signal:
        match phase:
            case Idle():
                actions += [InterruptSearch(), Record(Failed(events.signal))]
            case Running() | Leaving():
                actions.append(Record(Failed(events.signal)))
            case Returning() if elapsed >= RETURN_SECONDS:
                actions.append(Record(Failed(events.signal)))
            case Rebuilding(outcome=outcome):
                actions.append(Record(outcome))
            case Finished(outcome=outcome) if elapsed >= STORE_SECONDS:
                actions += [InterruptSearch(), Record(outcome)]
    return actions


def _cause(phase: Phase, events: Events) -> Outcome | None:
    if events.signal:
        return Failed(events.signal)
    if isinstance(phase, Rebuilding):
        return phase.outcome
    alarm = events.heard or events.own
    return alarm.outcome if alarm and not (alarm.secondary and events.timed_out) else None
