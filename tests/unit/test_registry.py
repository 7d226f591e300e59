"""The rules by which jobs stop, leave and end a search."""

import dataclasses
import json

import pytest

from optuna_mn._jobs.record import JobRecord
from optuna_mn._jobs.registry import Departure, Registry


def job(began, submission="first", index=0, total=10):
    return JobRecord(began=began, submission=submission, index=index, total_trials=total)


def with_jobs(*jobs):
    registry = Registry()
    for each in jobs:
        registry = registry.beginning(each)
    return registry


def stored(registry):
    return Registry.parse(json.loads(json.dumps(registry.as_stored())))


def last_out(registry, last, alive=(), done=10):
    return registry.leaving(last, alive, Departure.GO_ON, ["queued"], done)


A, B = job(1), job(2, index=1)


def test_a_job_waits_until_it_knows_whether_another_is_alive():
    both = with_jobs(A, B)

    assert last_out(both, A).departure_of(A) is Departure.STAY
    assert last_out(both.without([B.key]), A).departure_of(A) is Departure.GO_ON
    assert (after := last_out(both, A, [B.key])).departure_of(A) is Departure.EXIT
    # B has seen A alive too, but that was before A left.
    assert last_out(after, B, [A.key]).departure_of(B) is Departure.GO_ON


def test_a_job_that_was_not_submitted_is_never_left_to_go_on():
    plain = job(3, submission=None)

    after = last_out(with_jobs(A, plain), A, [plain.key])

    assert (after.departure_of(A), list(after.jobs)) == (Departure.GO_ON, [plain.key])


@pytest.mark.parametrize(
    ("later", "departure"),
    [
        (job(3), Departure.GO_ON),
        (B, Departure.EXIT),
        (job(3, "queued"), Departure.EXIT),
        (job(3, "queued", total=11), Departure.STAY),
        (job(3, "submitted since"), Departure.STAY),
    ],
)
def test_what_a_job_does_that_starts_after_the_end(later, departure):
    ended = stored(last_out(with_jobs(A), A))

    assert ended.beginning(later).departure_of(later) is departure


def test_a_requeued_job_does_not_wait_for_its_own_earlier_run():
    assert list(with_jobs(A, again := job(3)).jobs) == [again.key]


@pytest.mark.parametrize(("done", "ended"), [(10, "first lower"), (20, "first higher lower")])
def test_the_end_cancels_only_known_submissions_that_have_their_trials(done, ended):
    others = job(3, "lower", total=5), job(4, "higher", total=20)
    requeued = with_jobs(A, *others).without([each.key for each in others])

    assert last_out(requeued, A, done=done).ended_submissions() == ended.split()


def test_a_job_that_has_been_stopped_neither_goes_on_nor_is_left_to():
    stopped = with_jobs(A).stopping("me", [], is_now=False)
    later = dataclasses.replace(job(3, "submitted since"), stops_before=stopped.stops)

    assert last_out(stopped, A).departure_of(A) is Departure.EXIT
    assert last_out(stopped.beginning(later), later, [A.key]).departure_of(later) is Departure.STAY


def test_study_stop_reaches_a_running_job_with_a_higher_total():
    higher = job(3, "higher", total=20)

    assert with_jobs(A, higher).ending(A, []).end_for(higher)


def test_a_record_with_a_missing_or_an_unknown_field_parses():
    full = json.loads(json.dumps(last_out(with_jobs(A), A).beginning(job(5, "new")).as_stored()))

    for part in (full, full["end"], full["jobs"]["5.000000"]):
        part["of a later release"] = 1
        assert Registry.parse(full).jobs["5.000000"] == job(5, "new")
        for name in list(part):
            value = part.pop(name)
            assert Registry.parse(full).beginning(B).submissions["first"] == 10
            part[name] = value


def test_what_release_0_3_0_stored_parses():
    old = {"name": "7_0", "began": 1.0, "slots": 2, "stopped_by": None, "stops_now": False}

    registry = Registry.parse({"jobs": {"1": old}, "total_trials": 5, "stopped_submissions": ["a"]})

    assert registry == Registry(
        {"1": JobRecord("7_0", began=1.0, slots=2)}, 5, stopped_submissions=["a"]
    )
