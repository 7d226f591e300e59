"""The records of running jobs in a real storage, and the requests to stop them."""

import time

import pytest
import sqlalchemy
from harness.processes import wait_until
from harness.records import Job, present
from harness.searching import extended, open_study, searching

from optuna_mn._failure import Failure
from optuna_mn._jobs import liveness, registry
from optuna_mn._options import Limits
from optuna_mn._outcome import Failed
from optuna_mn._storage.write_behind import buffer
from optuna_mn._storage.write_behind.backends import backend_for


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["a.journal", "sqlite:///a.db", *extended("postgresql")])
def storage(request):
    return request.getfixturevalue("database") if request.param == "postgresql" else request.param


@pytest.fixture
def outside(storage):
    backend = backend_for(open_study(storage, None))
    yield backend
    backend.disconnect()


def records_in(backend):
    return list(registry.read(backend).jobs.values())


def stop(backend, *, now=False):
    registry.change(backend, lambda before: before.stopping("me", [], is_now=now))


def take_all_for_dead(backend):
    registry.change(backend, lambda before: before.without(before.jobs))


def test_a_request_reaches_the_jobs_that_are_there_and_no_later_one(storage, outside):
    with present(open_study(storage)) as one, present(open_study(storage)) as two:
        stop(outside)
        assert [job.lifecycle.room() for job in (one, two)] == [None, None]
        wait_until(lambda: one.requests and two.requests)
        stop(outside, now=True)
        stop(outside)
        with present(open_study(storage), total_trials=3) as later:
            wait_until(lambda: len(one.requests + two.requests) == 4)
            assert later.lifecycle.room() == 3

    assert [job.requests for job in (one, two, later)] == [[False, True], [False, True], []]
    assert (records_in(outside), registry.read(outside).total_trials) == ([], 3)


def test_a_request_that_comes_as_the_job_leaves_is_heard_but_interrupts_nothing(
    storage, outside, monkeypatch
):
    monkeypatch.setattr(buffer.Worker, "wake_within", lambda *args: None)

    with present(open_study(storage)) as job:
        stop(outside, now=True)

    assert (job.requests, job.running.request.who) == ([False], "me")


@pytest.mark.parametrize("is_removed_first", [False, True])
def test_a_paused_job_hears_a_request_though_its_record_was_removed(
    storage, outside, monkeypatch, is_removed_first
):
    monkeypatch.setattr(buffer.Worker, "wake_within", lambda *args: None)

    with present(open_study(storage)) as paused:
        for act in (take_all_for_dead, stop) if is_removed_first else (stop, take_all_for_dead):
            act(outside)
        with present(open_study(storage), total_trials=3) as later:
            assert (paused.lifecycle.room(), later.lifecycle.room()) == (None, 3)

    assert (paused.requests, later.requests) == ([False], [])


def test_an_idle_job_shows_that_it_lives_and_a_killed_one_falls_silent(
    storage, outside, monkeypatch
):
    with searching(open_study(storage, 1)) as (store, search):
        Job(store, search, 7, Limits()).running.__enter__()
        later = time.time() + records_in(outside)[0].grace + 0.5
        wait_until(lambda: not liveness.silence_of(records_in(outside)[0], outside.direct, later))
        take_all_for_dead(outside)
        wait_until(lambda: records_in(outside))

    [killed] = records_in(outside)
    assert liveness.silence_of(killed, outside.direct, killed.seen + 60) == pytest.approx(60)
    monkeypatch.setattr(time, "time", lambda: killed.seen + 60)
    with present(open_study(storage), slots=2):
        assert [job.slots for job in records_in(outside)] == [2]


@pytest.mark.parametrize("end", ["leaves", "is killed"])
def test_a_retry_waits_while_the_job_of_its_earlier_attempt_saves(storage, end):
    with present(open_study(storage, 1), total_trials=2) as other:
        with searching(open_study(storage, 1)) as (store, search):
            (saving := Job(store, search, 1, Limits())).running.__enter__()
            assert saving.lifecycle.room()
            saving.start()
            store.abandon(Failed(Failure.of_signal(15, 0)), 60)

            assert other.lifecycle.room() == 1
            assert "retry_history" not in other.start().spec.facts["system_attrs"]
            assert other.lifecycle.room() == 0
            if end == "leaves":
                saving.running.leave(60)

        assert wait_until(other.lifecycle.room) == 1
        assert other.start().spec.facts["system_attrs"]["retry_history"] == [0]


@pytest.mark.parametrize("url", ["sqlite:///a.db", *extended("postgresql")])
def test_listening_adds_no_statement_to_a_trial_or_to_the_time_that_it_runs(
    url, request, monkeypatch
):
    def statements(is_listening):
        study, sent = open_study(url, 3600, name=str(is_listening)), []
        engine = study._storage._backend.engine
        sqlalchemy.event.listen(engine, "before_cursor_execute", lambda *args: sent.append(args[2]))
        with searching(study) as (store, search):
            job = Job(store, search, 1, Limits())
            if is_listening:
                job.running.__enter__()
            else:
                monkeypatch.setattr(search, "was_told_to_stop", lambda: False)
                monkeypatch.setattr(store.buffer, "_find_taken", lambda: None)
            for _ in range(2):
                sent.clear()
                assert job.lifecycle.room()
                running = job.start()
                for _ in range(3):
                    store.buffer.worker.call(store.buffer._routine)
                job.finish(running, 0)
            return len(sent)

    url = request.getfixturevalue("database") if url == "postgresql" else url
    # The test takes the routine's turns itself, so that the counts do not depend on speed.
    monkeypatch.setattr(buffer.Worker, "wake_within", lambda *args: None)
    monkeypatch.setattr(buffer, "_READ_INTERVAL", 0)

    assert statements(is_listening=True) == statements(is_listening=False) > 5
