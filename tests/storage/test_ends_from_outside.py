"""Trials that `optuna-mn stop`, the dashboard, `optuna tell` or a signal end while they run."""

import threading

import optuna
import pytest
from harness.jobs import states
from harness.processes import wait_until
from harness.searching import Subclass, extended, logged, open_study, optimize, searching
from optuna.exceptions import UpdateFinishedTrialError

from optuna_mn._failure import Failure
from optuna_mn._outcome import Completed, Failed, Pruned
from optuna_mn._search.trials import external_stop
from optuna_mn._storage import opening
from optuna_mn._storage.write_behind.backends import backend_for, fastest
from optuna_mn._storage.write_behind.commands import End
from optuna_mn._trial_spec import TrialCall

NOTE = "Stopped by me on here, with `optuna-mn stop`."


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["sqlite", "journal", "no heartbeats", *extended("subclass", "postgresql")])
def connect(request):
    kind, opened = request.param, []
    url = request.getfixturevalue("database") if kind == "postgresql" else "sqlite:///study.db"

    def connect():
        storage = Subclass(url) if kind == "subclass" else "a.journal" if kind == "journal" else url
        opened.append(open_study(storage, None if kind == "no heartbeats" else 30))
        return opened[-1]

    yield connect
    for engine in filter(None, (opening.server_of(study._storage) for study in opened)):
        engine.dispose()


def stop(study, number):
    backend = fastest(backend_for(study))
    try:
        external_stop.stop_trial(backend, study.trials[number], "me on here")
    finally:
        backend.disconnect()


def test_a_stopped_trial_is_pruned_at_any_call_and_its_way_out_ends_no_search(connect, tmp_path):
    with logged() as log, searching(connect()) as (store, search):
        for number, outcome in enumerate([Pruned(), Failed(Failure.of(KeyError(), 0))]):
            running = search.start()
            running.answer(TrialCall("report", (0.5, 7)))
            store.flush()

            stop(connect(), number)

            wait_until(running.ended_elsewhere)
            with pytest.raises(optuna.TrialPruned, match="Stopped by me"):
                running.answer(TrialCall("should_prune"))
            ended = search.finish(running, outcome)
            assert (ended.uncaught, ended.will_be_retried) == (None, False)

    trials = connect().trials
    assert [(t.state.name, t.value, t.user_attrs) for t in trials] == [
        ("PRUNED", 0.5, {"optuna_mn:stopped": NOTE})
    ] * 2
    assert log == [f"Trial {number} pruned. {NOTE}" for number in range(2)]
    assert list(tmp_path.glob("unstored-*")) == []


def test_a_value_that_comes_after_the_stop_is_kept_aside(connect, tmp_path):
    def objective(trial):
        stop(connect(), 0)
        return 0.25

    optimize(connect(), objective, 1)

    study = connect()
    attrs = study._storage.get_study_system_attrs(study._study_id)
    assert (states(study.trials), attrs["optuna_mn:second_result:0"]) == (["PRUNED"], [0.25])
    assert list(tmp_path.glob("unstored-*")) == []


def test_an_end_that_is_sent_again_does_not_take_another_jobs_value_for_its_own(connect):
    study = connect()
    ours, theirs = study.ask(), study.ask()
    study.tell(theirs, 12.0)
    backend = fastest(backend_for(study))
    end = End(optuna.trial.TrialState.COMPLETE, (11.0,))

    for _ in range(2):
        backend.store(ours._trial_id, [], end)
    with pytest.raises(UpdateFinishedTrialError):
        backend.store(theirs._trial_id, [], end)
    backend.disconnect()

    assert [trial.value for trial in connect().trials] == [11.0, 12.0]


def test_a_dead_jobs_trial_and_a_waiting_one_are_stopped_for_good(connect):
    with searching(connect()) as (_, search):
        search.start()
    connect().enqueue_trial({"x": 1})

    for number in range(2):
        stop(connect(), number)
    optimize(connect(), lambda trial: 1, total_trials=3)

    trials = connect().trials
    assert states(trials) == ["PRUNED", "PRUNED", "COMPLETE"]
    optuna.create_study().add_trials(trials)
    with pytest.raises(UpdateFinishedTrialError):
        stop(connect(), 2)
    assert connect().trials == trials


def test_a_quiet_trial_hears_that_it_was_told_and_the_log_blames_no_heartbeat(connect):
    with logged() as log, searching(connect()) as (_, search):
        running = search.start()

        connect().tell(0, state=optuna.trial.TrialState.FAIL)

        wait_until(running.ended_elsewhere)
        with pytest.raises(UpdateFinishedTrialError) as refusal:
            running.answer(TrialCall("should_prune"))
        assert search.finish(running, Failed(Failure.of(refusal.value, 0))).uncaught is None
        search.finish(search.start(), Completed(1))

    assert states(connect().trials) == ["FAIL", "COMPLETE"]
    assert "FAIL from outside optuna-mn, as by the dashboard, `optuna tell`" in log[0]
    assert "heartbeat" not in log[0]


def test_a_report_is_refused_while_a_signal_has_the_trials_end_stored():
    is_storing, may_go_on = threading.Event(), threading.Event()
    with searching(open_study("a.journal")) as (store, search):
        trial, real = search.start().trial, store.buffer.backend.store
        store.buffer.backend.store = lambda *a: (is_storing.set(), may_go_on.wait(), real(*a))
        watchdog = threading.Thread(target=store.abandon, args=[Failed(Failure.of_signal(15, 0))])
        watchdog.start()
        try:
            wait_until(lambda: is_storing.is_set() and store.buffer._ending)
            with pytest.raises(UpdateFinishedTrialError):
                trial.report(1, 0)
        finally:
            may_go_on.set()
            watchdog.join()

    assert states(open_study("a.journal").trials) == ["FAIL", "WAITING"]
