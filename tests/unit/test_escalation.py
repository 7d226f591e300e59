"""The watchdog's decisions and the choice of first cause, on a made-up clock."""

import dataclasses
import random

import pytest

from optuna_mn._failure import Failure
from optuna_mn._lockstep.first_cause import Alarm, RankReport, first_cause
from optuna_mn._lockstep.phases import Finished, Idle, Leaving, Rebuilding, Returning, Running
from optuna_mn._lockstep.watchdog import escalation as e
from optuna_mn._options import Limits
from optuna_mn._outcome import Completed, Failed, Pruned

GRACE = 30
SIGNAL = Failure.of_signal(15, 0)


def failed(rank=1, error=ValueError, caught=False):
    return Failed(Failure.of(error("why"), rank, catch=(error,) * caught))


ALARM = Alarm(7, failed())


def timeline(phase, events):
    """When each kind of action is first taken, if nothing changes for a minute."""
    state, first = e.Healthy(), {}
    for now in (tick / 4 for tick in range(240)):
        state, actions = e.escalate(state, phase, events, now, GRACE)
        for action in actions:
            first.setdefault(type(action).__name__, (now, action))
    return first


def times(phase, events):
    return {name: now for name, (now, _) in timeline(phase, events).items()}


ENDING = {"InterruptMainThread": GRACE, "CallRoll": GRACE + 1.5, "EndJob": GRACE + 3}


@pytest.mark.parametrize(
    ("phase", "events", "first"),
    [
        (Leaving(7), e.Events(own=ALARM, waiting=True), {"SendAlarm": 0.25}),
        (Running(7), e.Events(heard=ALARM), {"FreePeers": 0}),
        (Returning(7), e.Events(heard=ALARM, waiting=True), {}),
        (Running(7), e.Events(timed_out=True), {"FreePeers": 0}),
        (Running(7), e.Events(timed_out=True, waiting=True), {}),
        (Running(7), e.Events(SIGNAL), {"FreePeers": 0, "Record": 0}),
        (Running(7), e.Events(SIGNAL, may_save=True), {"Record": 0}),
        (Running(7), e.Events(SIGNAL, may_save=True, heard=ALARM), {"FreePeers": 0, "Record": 0}),
        (Returning(7), e.Events(SIGNAL, waiting=True), {"Record": 0.25}),
        (Idle(), e.Events(SIGNAL), {"InterruptSearch": 0, "Record": 0}),
        (Finished(7, Completed(1)), e.Events(SIGNAL), {"InterruptSearch": 1, "Record": 1}),
        (Rebuilding(7, ALARM.outcome), e.Events(), {}),
    ],
)
def test_what_is_done_when(phase, events, first):
    assert times(phase, events) == first | ENDING


def test_a_signal_after_all_have_returned_records_the_value():
    done = timeline(Finished(7, Completed(0.5)), e.Events(SIGNAL))

    assert done["Record"][1] == e.Record(Completed(0.5))


@pytest.mark.parametrize(
    ("events", "cause"),
    [
        (e.Events(SIGNAL, heard=ALARM), Failed(SIGNAL)),
        (e.Events(own=Alarm(7, failed(0), secondary=True), heard=ALARM), ALARM.outcome),
        (e.Events(timed_out=True, heard=Alarm(7, failed(0), secondary=True)), None),
    ],
)
def test_the_cause_that_ends_the_job(events, cause):
    assert timeline(Running(7), events)["EndJob"][1] == e.EndJob(cause)


def test_a_later_rank_leaves_the_ending_to_the_first():
    assert times(Running(7), e.Events(heard=ALARM, deference=2))["EndJob"] == GRACE + 5


def life(rng, trial, has_failed):
    outcome = ALARM.outcome if has_failed else rng.choice([Completed(1), Pruned()])
    middle = [Leaving(trial), Rebuilding(trial, outcome)] if has_failed else []
    return [Idle(), Running(trial), Returning(trial), *middle, Finished(trial, outcome)]


@pytest.mark.parametrize("seed", range(4))
def test_a_healthy_trial_is_never_acted_on_however_slow_it_is(seed):
    rng, state, now = random.Random(seed), e.Healthy(), 0.0
    for phase in (phase for trial in range(100) for phase in life(rng, trial, False)):
        for _ in range(rng.randint(1, 5)):
            now += rng.choice([0.05, 1, 1e6])
            events = e.Events(waiting=rng.random() < 0.5, deference=rng.choice([0, 2]))
            state, actions = e.escalate(state, phase, events, now, rng.choice([0, GRACE]))
            assert (state, actions) == (e.Healthy(), [])


def test_whatever_the_order_of_events_trouble_passes_or_ends_the_job_in_bounded_time():
    happenings = [
        {"signal": SIGNAL},
        {"timed_out": True},
        {"own": ALARM},
        {"heard": ALARM},
        {"own": dataclasses.replace(ALARM, secondary=True)},
    ]
    # The clock may restart for the rebuild, and then for a signal.
    bound, ends = 3 * (2 + e.UNWIND_SECONDS + e.ANSWER_SECONDS + 3.5 + 1), set()
    for seed in range(500):
        rng, state, now, taken = random.Random(seed), e.Healthy(), 0.0, []
        phases = life(rng, 7, True)[1:]
        phases, events = phases[: rng.randint(1, len(phases))], e.Events(**rng.choice(happenings))
        while not isinstance(state, e.Ending) and now <= bound:
            if rng.random() < 0.05:
                events = dataclasses.replace(events, **rng.choice(happenings))
            if rng.random() < 0.1 and len(phases) > 1:
                phases.pop(0)
            events = dataclasses.replace(
                events, waiting=rng.random() < 0.5, deference=rng.choice([0, 1.5, 3.5])
            )
            state, actions = e.escalate(state, phases[0], events, now, 2)
            taken += map(type, actions)
            now += rng.uniform(0.01, 0.25)
            if isinstance(state, e.Healthy):
                assert isinstance(phases[0], Finished) and not events.signal, seed
                break
        ends.add(type(state))
        assert isinstance(state, e.Healthy | e.Ending), seed
        if isinstance(state, e.Ending):
            steps = [kind for kind in taken if kind.__name__ in ENDING]
            assert steps[-3:] == [e.InterruptMainThread, e.CallRoll, e.EndJob], seed
            assert e.escalate(state, phases[0], events, now + 99, 2) == (state, [])
    assert ends == {e.Healthy, e.Ending}


def cause_of(*reports):
    outcome = first_cause([RankReport(rank, "call", **r) for rank, r in enumerate(reports)], 7, ())
    return (outcome.failure.type, outcome.failure.rank) if isinstance(outcome, Failed) else outcome


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ({"outcome": failed(0)}, {"outcome": failed(1)}, ("ValueError", 0)),
        ({"outcome": failed(0, caught=True)}, {"outcome": failed(1, KeyError)}, ("KeyError", 1)),
        ({"outcome": failed(0), "secondary": True}, {"outcome": failed(1)}, ("ValueError", 1)),
        ({"outcome": failed(0), "heard": failed(1)}, {"outcome": failed(1)}, ("ValueError", 1)),
        ({"outcome": failed(1)}, {"outcome": Failed(SIGNAL)}, ("SystemExit", 0)),
        ({"outcome": Pruned("p")}, {"outcome": failed(1, caught=True)}, ("ValueError", 1)),
        ({"outcome": Pruned("p")}, {"outcome": failed(1), "secondary": True}, Pruned("p")),
        ({"timeout": "outlasted"}, {"outcome": failed(1)}, ("ValueError", 1)),
        ({"outcome": failed(0), "secondary": True}, {"timeout": "x"}, ("TrialTimeoutError", 0)),
        ({"found_deadlock": True}, {"outcome": failed(), "secondary": True}, ("LockstepError", 0)),
        ({"heard": failed(1)}, {}, ("ValueError", 1)),
        ({}, {}, ("LockstepError", 0)),
    ],
)
def test_the_first_cause(first, second, cause):
    assert cause_of(first, second) == cause


@pytest.mark.parametrize(
    ("quiet_since", "now", "limit"),
    [
        (100, 109.9, None),
        (100, 110, "made no trial call for stall_timeout=10 s"),
        (150, 159, None),
        (None, 159, None),
        (None, 160, "outlasted trial_timeout=60 s"),
    ],
)
def test_the_timeouts(quiet_since, now, limit):
    assert Limits(trial_timeout=60, stall_timeout=10).passed_limit(100, quiet_since, now) == limit
    assert Limits().passed_limit(100, quiet_since, now) is None
