"""A result that cannot be stored is saved to a file, and the next run adds it once."""

import concurrent.futures
import contextlib
import json
import shutil
import sqlite3
import threading
import time
from pathlib import Path

import optuna
import pytest
import sqlalchemy
from harness.jobs import states
from harness.postgres import with_driver
from harness.processes import ROOT, wait_until
from harness.searching import Subclass, extended, journal, logged, open_study, optimize, searching
from optuna.distributions import json_to_distribution
from optuna.exceptions import StorageInternalError
from optuna.trial import TrialState

from optuna_mn import DatabaseOutageError
from optuna_mn._failure import Failure
from optuna_mn._outcome import Completed, Failed
from optuna_mn._search.trials.recovery import Recovery
from optuna_mn._storage import rescue
from optuna_mn._storage.retries import Retry
from optuna_mn._storage.write_behind import worker
from optuna_mn._storage.write_behind.worker import OUTAGE_LIMIT

pytestmark = pytest.mark.filterwarnings("ignore:Heartbeat of storage")

SQLITE = "sqlite:///study.db?timeout=0.1"
LOST = Failure.of(KeyboardInterrupt(), 0)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["sqlite", "path", *extended("journal", "postgresql", "subclass")])
def reopen(request):
    """Opens the same study, as another job would."""
    kind = request.param
    url = with_driver(request.getfixturevalue("database")) if kind == "postgresql" else None
    url = url or "sqlite:///study.db"
    storages = {
        "journal": lambda: journal("journal.log"),
        "path": lambda: "study.journal",
        "subclass": lambda: Subclass(url, heartbeat_stale_trial_callback=Retry(3)),
    }
    return lambda **arguments: open_study(storages.get(kind, lambda: url)(), **arguments)


def files():
    return sorted(Path.cwd().glob("unstored-*.json"))


def train(trial):
    trial.report(trial.suggest_float("x", 0, 1), 0)
    trial.set_user_attr("note", [1])
    return 7.0


def leave_a_saved_result(study):
    """Trial 0's parameter reaches the database. Then the disk is full."""

    def full(*args):
        raise OSError(28, "No space left on device")

    with searching(study) as (store, search):
        running = search.start()
        running.trial.suggest_float("x", 0, 1)
        store.flush()
        study._storage.backend.store = full
        with pytest.raises(OSError, match="No space"):
            search.finish(running, Completed(train(running.trial)))
    [path] = files()
    return path


def results(study):
    """The complete trials, which must be whole."""
    complete = study.get_trials(states=[TrialState.COMPLETE])
    for trial in complete:
        assert (trial.value, trial.user_attrs) == (7.0, {"note": [1]})
        assert trial.intermediate_values == {0: trial.params["x"]}
    return [trial.number for trial in complete]


def fail_as_lost(study):
    Recovery(study, rescue.Rescue("test", None)).fail(study.trials[0]._trial_id, LOST)


def add_with_the_released_script(study, path):
    saved = json.loads(path.read_text())
    study.tell(saved["number"], state=TrialState.FAIL, skip_if_finished=True)
    trial = optuna.create_trial(
        state=TrialState[saved["state"]],
        distributions={k: json_to_distribution(d) for k, d in saved["distributions"].items()},
        intermediate_values=dict(saved["intermediate_values"]),
        **{key: saved[key] for key in ("values", "params", "user_attrs", "system_attrs")},
    )
    study.add_trial(trial)


@pytest.mark.parametrize(
    "meanwhile", ["", "lapsed", "script", *extended("given up", "lapsed, script")]
)
def test_jobs_that_start_together_add_it_once_and_do_not_run_it_again(reopen, meanwhile):
    path = leave_a_saved_result(reopen())
    text = path.read_text()
    if "lapsed" in meanwhile:
        fail_as_lost(reopen())
    if "given up" in meanwhile:
        reopen().tell(0, state=TrialState.FAIL)
    if "script" in meanwhile:
        add_with_the_released_script(reopen(), path)

    with logged() as log, concurrent.futures.ThreadPoolExecutor() as jobs:
        list(jobs.map(lambda study: optimize(study, train, 0), [reopen() for _ in range(3)]))
    after = reopen().trials

    assert len(results(reopen())) == 1
    # The result goes on its own trial, or else on that trial's retry, or else on a new one. If
    # the script has added it beside a waiting retry, that retry is failed as not needed.
    is_journal = Path("journal.log").exists()
    failed = {"": 0, "lapsed, script": 1 if is_journal else 2}.get(meanwhile, 1)
    assert states(after) == ["FAIL"] * failed + ["COMPLETE"]
    assert sum(str(path) in line for line in log) == 1
    assert files() == []
    # As if the job had been killed before it could delete the file.
    path.write_text(text)
    optimize(reopen(), train, 0)
    assert reopen().trials == after


@pytest.mark.extended
def test_copies_of_a_file_are_added_once_on_a_server(database):
    path = leave_a_saved_result(open_study(database))
    open_study(database).tell(0, state=TrialState.FAIL)
    together = threading.Barrier(3)

    def add(index):
        folder, study = Path(str(index)).absolute(), open_study(database)
        folder.mkdir()
        shutil.copy("copy", folder / path.name)
        with searching(study):
            together.wait(30)
            Recovery(study, rescue.Rescue("test", folder)).add_saved()

    path.rename("copy")
    with concurrent.futures.ThreadPoolExecutor() as jobs:
        list(jobs.map(add, range(3)))

    assert results(open_study(database)) == [1]


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-9],
        lambda text: "[]",
        lambda text: text.replace('"format": 1', '"format": 2'),
        lambda text: text.replace("[7.0]", "[7.0, 8.0]"),
        lambda text: text.replace("[7.0]", "null"),
        lambda text: text.replace('"number": 0', '"number": 1'),
        lambda text: text.replace('{"x": 0.', '{"x": 0.1'),
        None,
    ],
)
def test_a_damaged_file_or_another_studys_is_left_alone(damage):
    path = leave_a_saved_result(study := open_study(SQLITE))
    if damage:
        path.write_text(damage(path.read_text()))
    else:
        study = open_study("sqlite:///same-name.db")
        study.ask().suggest_float("x", 0, 1)
    text = path.read_text()

    with logged() as log:
        optimize(study, train, 0)

    assert sum(f"{path} is left alone" in line for line in log) == 1
    assert (path.read_text(), states(study.trials)) == (text, ["RUNNING"])


@pytest.mark.parametrize("zone", ["UTC", "NPT-5:45"])
def test_a_file_of_the_release_is_added_in_any_time_zone(zone, tmp_path):
    shutil.copytree(ROOT / "tests/release/format_1", tmp_path, dirs_exist_ok=True)
    [path] = tmp_path.glob("checkpoints/unstored-*.json")
    saved = json.loads(path.rename(path.name).read_text())

    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TZ", zone)
            time.tzset()
            optimize(study := open_study(SQLITE, name="format 1"), train, 0)
    finally:
        time.tzset()

    assert states(study.trials) == ["COMPLETE", "FAIL", "COMPLETE", "FAIL", "WAITING"]
    assert study.trials[2].values == saved["values"]


def test_a_full_disk_under_sqlite():
    study = open_study(SQLITE)
    engine = study._storage._backend.engine
    engine.dispose()
    sqlalchemy.event.listen(engine, "connect", lambda db, _: db.execute("PRAGMA max_page_count=1"))

    with pytest.raises(StorageInternalError, match=r"disk is full\. Trial 0 is saved in"):
        optimize(study, lambda trial: trial.set_user_attr("big", "x" * 100_000) or 7.0)

    optimize(study := open_study(SQLITE), train, 0)
    complete = study.get_trials(states=[TrialState.COMPLETE])
    assert [(t.value, len(t.user_attrs["big"])) for t in complete] == [(7.0, 100_000)]


def test_a_server_that_stays_read_only(server, database, monkeypatch):
    def objective(trial):
        value = train(trial)
        server.set_read_only(True)
        monkeypatch.setattr(worker, "OUTAGE_LIMIT", 1.0)
        return value

    try:
        with pytest.raises(DatabaseOutageError, match=r"read-only.*Trial 0 is saved in"):
            optimize(open_study(database), objective)
    finally:
        monkeypatch.setattr(worker, "OUTAGE_LIMIT", OUTAGE_LIMIT)
        server.set_read_only(False)

    optimize(study := open_study(database), train, 0)
    assert results(study) == [0]


class NotingSampler(optuna.samplers.RandomSampler):
    """Writes to a trial as it ends, as samplers with constraints do."""

    def after_trial(self, study, trial, state, values):
        study._storage.set_trial_system_attr(trial._trial_id, "noted", True)


@pytest.mark.parametrize("sampler", [optuna.samplers.RandomSampler, NotingSampler])
def test_a_result_returned_after_the_limit_is_saved_as_complete(sampler, monkeypatch):
    def objective(trial):
        value = train(trial)
        dashboard.execute("BEGIN EXCLUSIVE")
        monkeypatch.setattr(worker, "OUTAGE_LIMIT", 0.2)
        wait_until(lambda: trial.study._storage.worker.has_given_up)
        return value

    with (
        contextlib.closing(sqlite3.connect("study.db")) as dashboard,
        pytest.raises(DatabaseOutageError, match="Trial 0 is saved in"),
    ):
        optimize(open_study(SQLITE, sampler=sampler()), objective)

    monkeypatch.setattr(worker, "OUTAGE_LIMIT", OUTAGE_LIMIT)
    optimize(study := open_study(SQLITE), train, 0)
    assert (states(study.trials), results(study)) == (["COMPLETE"], [0])


def test_abandoning_saves_every_trial_while_the_main_thread_waits_to_store_one():
    with searching(open_study(SQLITE)) as (store, search):
        ending, running = search.start(), search.start()
        value, x = train(ending.trial), running.trial.suggest_float("x", 0, 1)
        store.flush()
        dashboard = sqlite3.connect("study.db")
        dashboard.execute("BEGIN EXCLUSIVE")
        with concurrent.futures.ThreadPoolExecutor() as main, contextlib.closing(dashboard):
            main.submit(search.finish, ending, Completed(value))
            wait_until(files)
            store.abandon(Failed(LOST), patience=0.3)
            kept = {path: path.read_text() for path in files()}
            shutil.copy("study.db", "at-the-kill.db")

    assert len(kept) == 2
    for path, text in kept.items():
        path.write_text(text)
    optimize(study := open_study("sqlite:///at-the-kill.db"), train, 0)
    assert states(study.trials) == ["COMPLETE", "FAIL", "WAITING"]
    assert results(study) == [0]
    assert study.trials[2].system_attrs["fixed_params"] == {"x": x}


def test_an_outage_replaces_no_result_that_has_arrived_with_its_running_trial(monkeypatch):
    with searching(open_study(SQLITE)) as (store, search):
        started = [search.start() for _ in range(12)]
        for running in started:
            search.expect(running, Completed(train(running.trial)), {})
        store.save_arrivals(older_than=0)
        with contextlib.closing(sqlite3.connect("study.db")) as dashboard:
            dashboard.execute("BEGIN EXCLUSIVE")
            monkeypatch.setattr(worker, "OUTAGE_LIMIT", 0.5)
            with pytest.raises(DatabaseOutageError, match="So are 4 more"):
                store.refresh()

    monkeypatch.setattr(worker, "OUTAGE_LIMIT", OUTAGE_LIMIT)
    optimize(study := open_study(SQLITE), train, 0)
    assert (files(), states(study.trials)) == ([], ["COMPLETE"] * 12)


def test_a_result_that_arrives_after_its_trial_was_interrupted_takes_the_retrys_place():
    with searching(study := open_study(SQLITE)) as (store, search):
        running = search.start()
        result = Completed(train(running.trial))
        store.abandon(Failed(LOST), patience=60)
        search.expect(running, result, {})
        search.finish(running, result)

    optimize(study, train, 0)
    assert (files(), states(study.trials)) == ([], ["FAIL", "COMPLETE"])


@pytest.mark.parametrize("added_by_another_job", [False, True])
def test_a_slow_end_leaves_no_file_once_it_is_stored(added_by_another_job):
    released = threading.Event()
    with searching(study := open_study(SQLITE)) as (_, search):
        running, backend = search.start(), study._storage.backend
        store = backend.store
        backend.store = lambda *args: released.wait(60) and store(*args)
        with concurrent.futures.ThreadPoolExecutor() as main:
            ended = main.submit(lambda: search.finish(running, Completed(train(running.trial))))
            wait_until(files)
            if added_by_another_job:
                optimize(open_study(SQLITE), train, 0)
            released.set()

    assert ended.result().frozen.value == 7.0
    assert (files(), states(study.trials), results(study)) == ([], ["COMPLETE"], [0])


def test_the_result_of_a_trial_that_was_taken_for_dead_is_kept():
    def objective(trial):
        value = train(trial)
        fail_as_lost(open_study(SQLITE))
        return value

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(worker.Worker, "wake_within", lambda *args: None)
        optimize(study := open_study(SQLITE), objective, 1)

    assert (files(), states(study.trials), results(study)) == ([], ["FAIL", "COMPLETE"], [1])


@pytest.mark.parametrize("reopen", ["sqlite", "path", *extended("postgresql")], indirect=True)
@pytest.mark.parametrize("retry_is", ["running", "complete", "lost too"])
def test_a_late_result_finishes_its_trial_once(reopen, retry_is):
    with searching(reopen()) as (store, paused), searching(reopen()) as (_, other):
        late = paused.start()
        result = Completed(train(late.trial))
        store.flush()
        fail_as_lost(reopen())
        retry = other.start()
        train(retry.trial)
        if retry_is != "running":
            other.finish(retry, Completed(8.0) if retry_is == "complete" else Failed(LOST))

        paused.finish(late, result)

        if retry_is == "running":
            other.finish(retry, Completed(8.0))

    study = reopen()
    values = {"running": [None, 7], "complete": [None, 8], "lost too": [None, None, 7]}[retry_is]
    aside = {"running": {"1": [8]}, "complete": {"0": [7]}, "lost too": {}}[retry_is]
    attrs = study._storage.get_study_system_attrs(study._study_id)
    assert ([trial.value for trial in study.trials], files()) == (values, [])
    assert {key.removeprefix("optuna_mn:second_result:"): v for key, v in attrs.items()} == aside


def test_a_second_result_is_in_the_database_before_its_file_is_deleted(monkeypatch):
    remove, stored = rescue.remove, []

    def look_and_remove(path):
        if path.name.startswith("unstored-"):
            stored.append(reader._storage.get_study_system_attrs(reader._study_id))
        remove(path)

    reader = open_study(SQLITE)
    monkeypatch.setattr(worker.Worker, "wake_within", lambda *args: None)
    with searching(open_study(SQLITE)) as (_, paused):
        late = paused.start()
        fail_as_lost(open_study(SQLITE))
        optimize(open_study(SQLITE), lambda trial: 8.0, 1)
        # Writes wait in the buffer only while one of the job's trials runs.
        paused.start()
        monkeypatch.setattr(rescue, "remove", look_and_remove)

        paused.finish(late, Completed(7.0))

    assert stored[0].get("optuna_mn:second_result:0") == [7.0]


def test_a_storage_without_a_buffer_has_its_results_saved_too():
    class Remote(optuna.storages.BaseStorage):
        def __getattribute__(self, name):
            if name == "set_trial_state_values" and away:
                raise ConnectionError("away")
            return type(self) if name == "__class__" else getattr(real, name)

    Remote.__abstractmethods__, real, away = frozenset(), journal("journal.log"), [True]
    with logged() as log, pytest.raises(ConnectionError):
        optimize(open_study(Remote()), train)
    away.clear()
    optimize(study := open_study(Remote()), train, 0)

    assert any("Trial 0 is saved in" in line for line in log)
    assert (files(), results(study)) == ([], [0])


@pytest.mark.parametrize("successor", [None, "test"])
@pytest.mark.parametrize("when", ["in a trial", "between trials"])
def test_a_study_that_is_deleted_while_it_runs(reopen, successor, when):
    theirs = []

    def delete(*args):
        optuna.delete_study(study_name="test", storage=reopen()._storage)
        if successor:
            # On SQLite it gets the same id, and so does its trial.
            reopen(name=successor).ask()
            theirs.extend(reopen(name=successor).trials)

    def objective(trial):
        value = train(trial)
        if when == "in a trial":
            trial.storage.flush()
            delete()
        return value

    with pytest.raises(StorageInternalError, match="'test' was deleted") as caught:
        optimize(reopen(), objective, 2, callbacks=[delete])

    saved = [
        json.loads(path.read_text())["values"] for path in files() if str(path) in str(caught.value)
    ]
    assert saved == [[7.0]] * (when == "in a trial")
    assert reopen(name=successor or "test").trials == theirs


@pytest.mark.parametrize(
    "callback", [Retry(2), *extended(optuna.storages.RetryHeartbeatStaleTrialCallback(2))]
)
def test_a_retry_that_a_kill_kept_from_being_stored_is_queued_once(database, callback):
    def job(callback=callback):
        url = with_driver(database)
        return open_study(optuna.storages.RDBStorage(url, heartbeat_stale_trial_callback=callback))

    def interrupted(trial):
        trial.suggest_float("x", 0, 1)
        raise KeyboardInterrupt

    # A job with no callback stores what one that is killed after the failure does.
    for _ in range(3):
        optimize(job(None), interrupted)
        with concurrent.futures.ThreadPoolExecutor() as jobs:
            list(jobs.map(lambda study: optimize(study, train, 0), [job() for _ in range(3)]))

    trials = job().trials
    assert [t.system_attrs.get("retry_history") for t in trials] == [None, [0], [0, 1]]
    assert len({trial.params["x"] for trial in trials}) == 1
