"""Training goes on while the database is away, and nothing is lost."""

import contextlib
import json
import os
import random
import re
import signal
import sqlite3
import threading
import time

import optuna
import pytest
from harness.jobs import read_notes, states, stored_trials
from harness.postgres import with_driver
from harness.processes import wait_until

from optuna_mn._storage.write_behind import worker


def train_until_released(me, failure_timeout=30, **arguments):
    def objective(trial, comm):
        x, step = trial.suggest_float("x", 0, 1), 0
        while me.sum(me.rank == 0 and not (me.folder / "released").exists(), comm):
            trial.report(x + step, step)
            trial.should_prune()
            me.note(step)
            step += 1
            time.sleep(0.05)
        trial.set_user_attr("steps", step)
        return trial.suggest_float("new", 0, 1)

    study = me.study(**arguments)
    study.optimize(objective, 2, catch=Exception, failure_timeout=failure_timeout)
    return [trial.value for trial in study.trials]


def steps_taken(launch):
    return len(read_notes(launch.folder, 0))


def assert_whole(trials, job):
    assert states(trials) == ["COMPLETE"] * 2
    assert job.value == [trial.params["new"] for trial in trials]
    expected = {step: trials[0].params["x"] + step for step in job.notes[1]}
    assert trials[0].intermediate_values == expected
    assert trials[0].user_attrs == {"steps": len(expected)}


@pytest.mark.extended
def test_postgresql_stopped_for_ten_seconds_in_mid_trial(mpich, server, database):
    running = mpich.start(
        lambda me: train_until_released(me, storage=database, heartbeat_interval=1), 2
    )
    wait_until(lambda: steps_taken(mpich) > 3)
    server.stop()
    try:
        before = steps_taken(mpich)
        time.sleep(8)
        during = steps_taken(mpich) - before
        (mpich.folder / "released").touch()
        time.sleep(2)
    finally:
        server.start()
    job = running.finish()

    assert during > 20
    assert_whole(stored_trials(database), job)
    assert job.output.count("The database is not answering") == 1


@pytest.mark.extended
def test_sqlite_locked_for_some_seconds(mpich):
    running = mpich.start(train_until_released, 2)
    wait_until(lambda: steps_taken(mpich) > 3)
    with contextlib.closing(sqlite3.connect(mpich.folder / "study.db")) as dashboard:
        dashboard.execute("BEGIN EXCLUSIVE")
        before = steps_taken(mpich)
        time.sleep(6)
        during = steps_taken(mpich) - before
    (mpich.folder / "released").touch()
    job = running.finish()

    assert during > 20
    assert_whole(job.trials, job)


@pytest.mark.parametrize("given_as", ["url", "object"])
def test_a_connection_dropped_while_idle(mpich, server, database, given_as):
    def script(me):
        import psycopg2

        def drop(*args):
            if me.rank == 0:
                with contextlib.closing(psycopg2.connect(database)) as admin:
                    admin.cursor().execute(
                        "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
                        "WHERE datname = current_database() AND pid <> pg_backend_pid()"
                    )

        storage = with_driver(database)
        if given_as == "object" and me.rank == 0:
            storage = optuna.storages.RDBStorage(storage)
        study = me.study(storage=storage)
        drop()
        study.optimize(lambda trial, comm: trial.suggest_int("x", 0, 9), 3, callbacks=[drop])
        return states(study.trials)

    assert mpich(script, 2).value == states(stored_trials(database)) == ["COMPLETE"] * 3


@pytest.mark.parametrize("state", ["COMPLETE", pytest.param("FAIL", marks=pytest.mark.extended)])
def test_past_the_limit_the_trial_is_saved_and_the_next_run_adds_it(mpich, server, database, state):
    def script(me):
        def shorten_the_limit():
            me.wait_for("hurry")
            worker.OUTAGE_LIMIT = 1.5

        threading.Thread(target=shorten_the_limit, daemon=True).start()
        train_until_released(me, storage=database)

    running = mpich.start(script, 2)
    wait_until(lambda: steps_taken(mpich) > 3)
    server.stop()
    try:
        if state == "COMPLETE":
            (mpich.folder / "released").touch()
            wait_until(lambda: list(mpich.folder.glob("unstored-*.json")))
        # Only now, since the server alone may take longer than the short limit to stop.
        (mpich.folder / "hurry").touch()
        job = running.finish()
    finally:
        server.start()

    assert job.exit_code != 0
    assert "The database has not answered" in job.error.message
    [path] = re.findall(r"saved in (\S+\.json)", job.error.message)
    assert job.error.type == "DatabaseOutageError"

    def resume(me):
        study = me.study(storage=database, load_if_exists=True)
        study.optimize(lambda trial, comm: 0, 0)

    assert f"saved in {path}, was added" in mpich(resume, 2).output
    added, *retries = stored_trials(database)
    assert added.state.name == state
    assert added.intermediate_values == {step: added.params["x"] + step for step in job.notes[1]}
    assert added.value == added.params.get("new")
    assert states(retries) == ["WAITING"] * (state == "FAIL")


@pytest.mark.extended
def test_sigterm_while_the_database_is_away_saves_the_result(mpich, server, database):
    def script(me):
        (me.folder / f"pid-{me.rank}").write_text(str(os.getpid()))
        train_until_released(me, 1, storage=database)

    running = mpich.start(script, 2)
    wait_until(lambda: steps_taken(mpich) > 3)
    server.stop()
    try:
        (mpich.folder / "released").touch()
        [path] = wait_until(lambda: list(mpich.folder.glob("unstored-*.json")))
        os.kill(int((mpich.folder / "pid-0").read_text()), signal.SIGTERM)
        job = running.finish()
    finally:
        server.start()

    saved = json.loads(path.read_text())
    assert job.exit_code != 0
    assert f"saved in {path}" in job.output
    assert (saved["state"], saved["values"]) == ("COMPLETE", [saved["params"]["new"]])


@pytest.mark.parametrize("storage", ["sqlite", "postgresql", "journal"])
@pytest.mark.extended
def test_after_sigkill_no_finished_trial_lacks_data(mpich, storage, request):
    url = request.getfixturevalue("database") if storage == "postgresql" else None
    url = url or f"sqlite:///{mpich.folder}/study.db"

    path = f"{mpich.folder}/journal.log"

    def journal():
        lock = optuna.storages.journal.JournalFileOpenLock(path, 3)
        backend = optuna.storages.journal.JournalFileBackend(path, lock)
        return optuna.storages.JournalStorage(backend)

    def script(me, delay):
        def objective(trial, comm):
            if not timer.is_alive():
                timer.start()
            for index in range(5):
                trial.suggest_float(f"x{index}", 0, 1)
            for step in range(5):
                trial.report(0, step)
                time.sleep(0.005)
            if trial.number % 2:
                raise optuna.TrialPruned
            return 0

        timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL))
        where = journal() if storage == "journal" else url
        me.study(storage=where, load_if_exists=True).optimize(objective)

    rng = random.Random(0)
    for _ in range(3):
        delay = rng.uniform(0.3, 0.7)
        assert mpich.to_the_end(lambda me, delay=delay: script(me, delay), 1).exit_code != 0

    trials = (
        optuna.load_study(study_name="test", storage=journal()).trials
        if storage == "journal"
        else stored_trials(url)
    )
    finished = [trial for trial in trials if trial.state.name in ("COMPLETE", "PRUNED")]
    assert len(finished) >= 3
    assert {(len(t.params), len(t.intermediate_values), t.value) for t in finished} == {(5, 5, 0)}
