"""When a submitted job stops, and whether it is queued again."""

import math
import random
import types

import optuna
import pytest

from optuna_mn._jobs import slurm
from optuna_mn._storage import retries
from optuna_mn._submit.requeueing import Cause, Deadline, History, Polling, decide


@pytest.mark.parametrize(
    ("used", "limit", "stops_in"),
    [
        ("00:00:03", "04:00:00", 4 * 3600 - 3 - 120),
        ("1-00:00:00", "2-00:00:00", 86_400 - 120),
        ("00:00:00", "00:10:00", 540),
        ("00:00:59", "00:01:00", -5),
        ("00:00:10", "UNLIMITED", math.inf),
    ],
)
def test_it_stops_two_minutes_or_a_tenth_before_its_limit(used, limit, stops_in):
    times = slurm.Times(slurm.seconds_in(used), slurm.seconds_in(limit))

    deadline = Deadline.of(times, now=1000)

    assert deadline.stop == 1000 + stops_in
    assert deadline.stop <= deadline.requeue <= 1000 + times.limit - times.used - 2


@pytest.mark.parametrize("cause", Cause)
def test_only_an_interruption_is_queued_again_and_not_for_ever(cause):
    is_interruption = cause in (Cause.TIME_LIMIT, Cause.PREEMPTED, Cause.LOST)

    requeues = [decide(cause, History(runs)).requeues for runs in range(5)]

    assert requeues == [is_interruption] * 3 + [False] * 2
    assert ("3 times in a row" in decide(cause, History(3)).message) == is_interruption


@pytest.mark.parametrize("cause", Cause)
def test_a_job_whose_search_was_stopped_is_never_queued_again(cause):
    assert not decide(cause, History(is_stopped=True)).requeues


def test_trials_that_are_given_up_end_a_job_unless_one_has_completed():
    assert decide(Cause.TIME_LIMIT, History(given_up=2)).requeues
    assert decide(Cause.TIME_LIMIT, History(given_up=9, has_completed=True)).requeues
    ended = decide(Cause.TIME_LIMIT, History(given_up=3))
    assert (ended.requeues, "Raise --time" in ended.message) == (False, True)


@pytest.mark.parametrize("seed", range(5))
def test_trials_that_never_fit_end_their_job_though_their_speed_varies(seed):
    rng, retry = random.Random(seed), retries.Retry(retries.DEFAULT_MAX_RETRIES)
    slots, history, runs = [None] * 8, History(), 0
    while decide(Cause.TIME_LIMIT, history).requeues:
        lost = [
            optuna.create_trial(
                state=optuna.trial.TrialState.FAIL,
                system_attrs=trial and trial.system_attrs,
                intermediate_values=(trial.intermediate_values if trial else {})
                | {rng.randint(90, 110): 0},
            )
            for trial in slots
        ]
        slots, runs = [retries.retry_from(retry, trial) for trial in lost], runs + 1
        stalled = 0 if any(map(retries.has_advanced, lost)) else history.runs_without_progress + 1
        history = History(stalled, history.given_up + slots.count(None))
        assert runs < 10

    assert "given up at time limits" in decide(Cause.TIME_LIMIT, history).message


def requests_in(hours, *, is_answered=True, is_signalled=False):
    polling, deadline, times = Polling(), Deadline(hours * 3600, math.inf), []
    for now in range(hours * 3600 + 1):
        if polling.is_due(now, deadline, was_signalled=is_signalled):
            polling.note_request(now, was_answered=is_answered)
            times.append(now)
    return times


def test_a_job_asks_slurm_a_few_times_an_hour_and_at_its_deadline():
    assert requests_in(1) == [0, 1200, 2400, 3600]
    assert requests_in(1, is_signalled=True)[:5] == [0, 1, 2, 3, 1203]
    assert len(requests_in(4, is_signalled=True)) < 4 * 13
    assert requests_in(1, is_answered=False) == [0, 5, 15, 35, 75, 155, 315, 635, 1275, 2475, 3600]


@pytest.mark.parametrize(("seconds_away", "is_answered"), [(25, True), (700, False)])
def test_a_request_is_made_again_while_the_controller_is_away(
    monkeypatch, seconds_away, is_answered
):
    slept, said = [], []
    clock = types.SimpleNamespace(monotonic=lambda: sum(slept), sleep=slept.append)
    monkeypatch.setattr(slurm, "time", clock)

    def request():
        if sum(slept) < seconds_away:
            raise slurm.ControllerAwayError("Unable to contact slurm controller")
        return "answer"

    if is_answered:
        assert slurm.patiently(request, said.append) == "answer"
    else:
        with pytest.raises(slurm.SlurmError):
            slurm.patiently(request, said.append)
    assert (len(said), sum(slept)) == (1, min(seconds_away, 605))
