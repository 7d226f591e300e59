"""The failure policy as a pure function, on a made-up clock."""

import collections
import heapq
import itertools
import random

import pytest

from optuna_mn import WorkerLostError
from optuna_mn._failure import Failure
from optuna_mn._search.policy import State, events, step

DEATH = Failure.of(WorkerLostError("it died"), 0)


def after(script):
    """The state after some events, one each second. `crash:7@a` is trial 7's crash on host a."""
    state = State()
    for now, word in enumerate(script.split()):
        kind, _, rest = word.partition(":")
        number, _, hosts = rest.partition("@")
        trial, hosts = int(number or 1000 + now), list(hosts)
        event = {
            "start": events.Started(trial),
            "report": events.Reported(trial, hosts),
            "succeed": events.Succeeded(trial, hosts),
            "raise": events.Raised(trial, True, hosts),
            "uncounted": events.Raised(trial, False, hosts),
            "crash": events.Crashed(trial, True, DEATH, hosts, now),
            "retried": events.Crashed(trial, False, DEATH, hosts, now),
            "silent": events.Crashed(trial, True, DEATH, [], now, lacks_metric=True),
            "earlier": events.ProgressElsewhere(),
        }[kind]
        for each in [event] if number else [events.Started(trial), event]:
            state = step(state, each, now)
    return state


@pytest.mark.parametrize(
    ("script", "doubt"),
    [
        ("raise " * 19, 0),
        ("raise " * 20, 20),
        ("raise crash " * 10, 20),
        ("uncounted " * 30, 0),
        ("raise retried uncounted " * 20, 20),
        ("raise " * 10 + "start:1 " + "raise " * 10, 0),
        ("raise " * 10 + "start:1 " + "raise " * 10 + "retried:1", 20),
        ("raise " * 10 + "start:1 " + "raise " * 9 + "succeed raise:1", 0),
        ("start:1 " + "raise " * 20 + "report:1", 20),
        ("start:1 " + "raise " * 20 + "succeed:1 " + "raise " * 19, 0),
        ("start:1 " + "raise " * 20 + "succeed:1 " + "raise " * 20, 20),
        ("crash " * 4, 0),
        ("crash " * 5, 5),
        ("retried " * 9, 0),
        ("crash " * 4 + "raise crash", 0),
        ("earlier " + "crash " * 19, 0),
        ("report " + "crash " * 19, 0),
        ("start:1 " + "crash " * 5 + "report:1 " + "crash " * 19, 0),
        ("silent", 1),
        ("start:1 raise crash silent crash:1", 1),
        ("earlier " + "silent " * 19, 0),
        ("start:1 silent report:1 " + "silent " * 19, 0),
        ("start:1 silent succeed:1 " + "silent " * 20, 20),
    ],
)
def test_when_a_search_is_in_doubt(script, doubt):
    assert len(after(script).tally.doubt) == doubt


@pytest.mark.parametrize(
    ("script", "kind"), [("crash " * 5, WorkerLostError), ("raise crash " * 10, RuntimeError)]
)
def test_what_it_then_raises(script, kind):
    assert type(after(script).tally.error()) is kind


@pytest.mark.parametrize(
    ("script", "blamed"),
    [
        ("crash:@a " * 5 + "report:@b", "a"),
        ("retried:@a " * 2 + "succeed:@b " + "retried:@a " * 3, "a"),
        ("crash:@ab " * 5 + "report:@c", "ab"),
        ("crash:@a " * 4 + "report:@b", ""),
        ("crash:@a " * 9, ""),
        ("succeed:@b " + "crash:@a " * 5, ""),
        ("crash:@a " * 4 + "succeed:@a crash:@a succeed:@b", ""),
        ("crash:@a " * 4 + "raise:@a crash:@a succeed:@b", ""),
        ("crash:@a report:@a " + "crash:@a " * 4 + "succeed:@b", ""),
        # Between two reports of a trial, any number of others may fail beside it.
        ("start:1 report:1@a " + "crash:@a succeed:@b " * 9, ""),
        ("start:1 report:1@a crash:1@a " + "crash:@a " * 4 + "succeed:@b", "a"),
    ],
)
def test_when_crashes_are_blamed_on_their_host(script, blamed):
    assert "".join(after(script).hosts.rests) == blamed


def failing(state, hosts, began, now):
    return step(state, events.HostFailed(list(hosts), "why", began), now)


def test_each_failure_on_probation_doubles_the_rest_up_to_ten_minutes():
    state, now, rests = State(), 0, []
    for _ in range(8):
        # The second is of other work that was under way, and does not count.
        state = failing(failing(state, "a", now, now + 1), "a", now, now + 2)
        rests.append(state.hosts.rests["a"].until - (now + 1))
        now = state.hosts.rests["a"].until

    assert rests == [15, 30, 60, 120, 240, 480, 600, 600]


@pytest.mark.parametrize("progress", [events.Reported, events.Succeeded])
def test_progress_clears_a_host_only_after_its_rest(progress):
    state = failing(State(), "a", 0, 0)

    assert [bool(step(state, progress(1, ["a"]), now).hosts.rests) for now in (14, 15)] == [
        True,
        False,
    ]


def test_a_host_that_is_blamed_already_explains_a_failure_of_several():
    assert list(failing(failing(State(), "b", 0, 0), "ab", 20, 21).hosts.rests) == ["b"]


Search = collections.namedtuple("Search", "was_stopped blames")
"""For each blame of a host, `blames` tells whether a running trial had reported there."""


def search(seed, slots, share_of_successes, trials, share_of_crashes=0.5):
    """Run made-up trials on hosts of unequal sizes.

    The first trial of a search that can succeed has done so before the others start.
    """
    rng, state, due = random.Random(seed), State(), []
    blames = []
    free = [f"n{slot // rng.choice([1, 8])}" for slot in range(slots)]
    if share_of_successes:
        state = step(step(state, events.Started(-1), 0), events.Succeeded(-1, free[:1]), 0)
    # Failures are as slow as training, or up to a thousand times as quick.
    failure_seconds, now, started, reporting = rng.choice([1, 30, 1000]), 0.0, 0, {}
    while True:
        for host in list(free) if not state.tally.doubt else ():
            rest = state.hosts.rests.get(host)
            if started == trials or (rest and now < rest.until):
                continue
            free.remove(host)
            state = step(state, events.Started(started := started + 1), now)
            if rng.random() < share_of_successes:
                seconds, end = rng.uniform(100, 1000), events.Succeeded(started, [host])
            else:
                seconds = failure_seconds * rng.expovariate(1)
                crash = events.Crashed(started, rng.random() < 0.8, DEATH, [host], now)
                is_a_crash = rng.random() < share_of_crashes
                end = crash if is_a_crash else events.Raised(started, True, [host])
            heapq.heappush(due, (now + seconds, started, host, end))
            if seconds > 50 and rng.random() < 0.7:
                report = events.Reported(started, [host])
                heapq.heappush(due, (now + rng.uniform(0, seconds), started, host, report))
        if not due and (state.tally.doubt or started == trials):
            return Search(bool(state.tally.doubt), blames)
        if not due:
            now = min(rest.until for rest in state.hosts.rests.values() if rest.until > now)
            continue
        now, trial, host, event = heapq.heappop(due)
        if isinstance(event, events.Reported):
            reporting[trial] = host
        else:
            reporting.pop(trial, None)
            free.append(host)
        before, state = state.hosts.rests, step(state, event, now)
        if state.hosts.rests is not before:
            began = {h: rest.began for h, rest in before.items()}
            blamed = {h for h, rest in state.hosts.rests.items() if began.get(h) != rest.began}
            blames += [host in reporting.values() for host in blamed]


SLOTS = [1, 2, 3, 8, 19, 20, 21, 64, 256, 1024]


@pytest.mark.parametrize("slots", SLOTS)
def test_a_search_in_which_half_the_trials_succeed_is_not_stopped(slots):
    seeds = range(3 if slots > 64 else 10)

    assert [seed for seed in seeds if search(seed, slots, 0.5, 200 + 2 * slots).was_stopped] == []


@pytest.mark.parametrize("slots", SLOTS)
def test_a_search_in_which_none_can_succeed_is_stopped(slots):
    seeds = range(3 if slots > 64 else 10)

    assert [seed for seed in seeds if not search(seed, slots, 0, 50 + 5 * slots).was_stopped] == []


def test_a_host_with_a_reporting_trial_is_never_blamed():
    blames = [
        blame
        for slots, seed in itertools.product(SLOTS, range(3))
        for blame in search(seed, slots, 0.3, 200 + 2 * slots, share_of_crashes=1).blames
    ]

    assert len(blames) > 100
    assert not any(blames)
