"""When a submitted job stops, and whether it is queued again."""

import math

import pytest

from optuna_mn._jobs import slurm
from optuna_mn._submit.requeueing import Cause, Deadline, decide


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

    requeues = [decide(cause, runs).requeues for runs in range(5)]

    assert requeues == [is_interruption] * 3 + [False] * 2
    assert ("3 times in a row" in decide(cause, 3).message) == is_interruption


@pytest.mark.parametrize("cause", Cause)
def test_a_job_whose_search_was_stopped_is_never_queued_again(cause):
    assert not decide(cause, 0, is_stopped=True).requeues
