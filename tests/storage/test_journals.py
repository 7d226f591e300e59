"""A journal that is given by its path: opening it, its lock, and its heartbeats."""

import concurrent.futures
import os
import pickle
import sqlite3
import threading
import time
from pathlib import Path

import optuna
import pytest
from harness.jobs import states
from harness.processes import wait_until
from harness.searching import NoTrial, journal, logged, open_study, optimize, searching
from optuna.exceptions import StorageInternalError

import optuna_mn
from optuna_mn._failure import Failure
from optuna_mn._outcome import Completed, Failed
from optuna_mn._search.lifecycle import Lifecycle
from optuna_mn._search.trials.first_trials import FirstTrials
from optuna_mn._search.usage.placements import Period
from optuna_mn._storage import heartbeats, opening
from optuna_mn._storage.journal import lock
from optuna_mn._storage.journal.file import file_of

PATH = "study.journal"
LOCK = Path(f"{PATH}.lock")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


def draw(trial):
    return trial.suggest_float("x", 0, 1)


def as_plain_optuna_sees_it(path=PATH):
    return optuna.load_study(study_name="test", storage=journal(os.path.abspath(path)))


@pytest.mark.parametrize(
    ("given", "file"),
    [
        ("a.journal", "a.journal"),
        ("a b.LOG", "a b.LOG"),
        ("~/a.log", "a.log"),
        (Path("any name"), "any name"),
    ],
)
def test_a_path_makes_a_journal_that_plain_optuna_continues(given, file):
    optimize(open_study(given), draw, 2)
    as_plain_optuna_sees_it(file).optimize(draw, 1)
    optimize(study := open_study(given), draw, total_trials=5)

    assert states(study.trials) == ["COMPLETE"] * 5
    assert as_plain_optuna_sees_it(file).trials == study.trials
    assert sorted(map(str, Path().rglob("*"))) == [file, f"{file}.heartbeats"]


def test_an_existing_journal_keeps_its_checkpoint_folders_when_it_is_given_by_its_path():
    assert opening.home_of(open_study(journal(PATH))) == opening.home_of(open_study(PATH))


@pytest.mark.parametrize(
    "content", [b"epoch 1 loss 0.5\n", b"no newline", b'{"loss": 1}\n', b"\n", b"\xff\xfe\0"]
)
def test_another_file_is_refused_untouched(content):
    Path("train.log").write_bytes(content)

    with pytest.raises(ValueError, match=r"train\.log exists, but is not an Optuna journal"):
        open_study("train.log")

    assert {each.name: each.read_bytes() for each in Path().iterdir()} == {"train.log": content}


def test_other_wrong_paths_say_what_to_write():
    sqlite3.connect("study.db").execute("CREATE TABLE t (x)").connection.close()
    Path("folder.log").mkdir()

    for given, words in [
        (Path("study.db"), "Pass 'sqlite:////.*study.db'"),
        ("study.txt", r"ends in \.journal or \.log"),
        ("folder.log", "is not a file"),
        ("missing/study.journal", "folder of the journal .* does not exist"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=words):
            open_study(given)
    with pytest.raises(FileNotFoundError, match=r"study\.journal does not exist"):
        opening.open_existing(PATH)
    assert sorted(os.listdir()) == ["folder.log", "study.db"]


@pytest.mark.parametrize("cut", [b"", b'{"op_', b'{"op_code":0,"worker'])
def test_a_journal_whose_first_line_was_cut_is_used(cut):
    Path(PATH).write_bytes(cut)

    optimize(open_study(PATH), draw, 1)

    assert states(open_study(PATH).trials) == states(as_plain_optuna_sees_it().trials)
    assert states(open_study(PATH).trials) == ["COMPLETE"]


def test_a_journal_that_another_host_makes_in_the_same_instant_is_used(monkeypatch):
    def lose_the_race(path, mode):
        monkeypatch.delattr(name)
        Path(path).touch()
        raise FileExistsError

    monkeypatch.setattr(
        name := "optuna_mn._storage.journal.file.open", lose_the_race, raising=False
    )

    assert open_study(PATH).study_name == as_plain_optuna_sees_it().study_name


def test_a_reader_that_is_paused_while_a_cut_line_is_mended_reads_on():
    optimize(study := open_study(PATH), draw, 1)
    with open(PATH, "ab") as file:
        file.write(b'{"op_code":4,"wor')
    lines = file_of(study._storage).read_logs(0)
    next(lines)

    optimize(open_study(PATH), draw, 2)

    assert all("op_code" in log for log in lines)
    assert states(study.trials) == ["COMPLETE"] * 3


def test_a_job_does_not_write_to_a_new_journal_of_the_same_name():
    old = open_study(PATH)
    os.remove(PATH)
    open_study(PATH)
    before = Path(PATH).read_bytes()

    with pytest.raises(StorageInternalError, match="was deleted while it was in use"):
        old.set_user_attr("a", 1)

    assert Path(PATH).read_bytes() == before


def test_its_study_is_pickled_as_plain_optunas():
    optimize(study := open_study(PATH), draw, 1)

    assert b"optuna_mn." not in pickle.dumps(study)
    assert pickle.loads(pickle.dumps(study)).trials == study.trials


def test_a_trials_data_and_its_end_take_few_appends(monkeypatch):
    study, syncs = open_study(PATH), []
    monkeypatch.setattr(os, "fsync", syncs.append)

    optimize(study, lambda trial: [trial.report(0, step) for step in range(200)] and 0, 1)

    assert len(study.trials[0].intermediate_values) == 200
    assert len(syncs) < 20


def test_a_trial_does_not_end_without_a_parameter_that_the_journal_refuses():
    study = open_study(PATH)
    with searching(study) as (store, search):
        running = search.start()
        running.trial.suggest_float("x", 0, 1)
        store.flush()

        def race():
            running.trial.suggest_float("y", 0, 1)
            as_plain_optuna_sees_it().ask().suggest_int("y", 0, 1)
            search.finish(running, Completed(1))

        with pytest.raises(ValueError, match="distribution"):
            # On the storage's own thread, so that nothing is stored in between.
            study._storage.call(race)

    assert states(study.trials) == ["FAIL", "RUNNING"]


# The lock.


@pytest.mark.parametrize("left", ["ours", "Optuna's", "a dangling link"])
def test_a_lock_that_was_left_behind_is_broken(left, monkeypatch):
    monkeypatch.setattr(lock, "BREAK_AFTER", 0.3)
    study = open_study(PATH)
    if left == "ours":
        lock.Lock(os.path.abspath(PATH)).acquire()
    else:
        LOCK.symlink_to(PATH if left == "Optuna's" else "folder/study.journal")

    with logged() as log:
        optimize(study, draw, 1)

    assert states(study.trials) == ["COMPLETE"]
    assert sum("It is broken" in line for line in log) == 1
    assert not os.path.lexists(LOCK)


def test_a_holder_whose_lock_was_broken_reads_again_and_leaves_the_new_lock(monkeypatch):
    monkeypatch.setattr(lock, "BREAK_AFTER", 0.3)
    ours, theirs, seen = open_study(PATH), open_study(PATH), []

    def count():
        seen.append(ours.user_attrs.get("count", 0))
        if len(seen) == 1:
            theirs.set_user_attr("count", 10)
        ours.set_user_attr("count", seen[-1] + 1)

    file_of(ours._storage).exclusively(count)
    assert (seen, theirs.user_attrs) == ([0, 10], {"count": 11})

    paused, successor = (lock.Lock(os.path.abspath(PATH)) for _ in range(2))
    paused.acquire()
    successor.acquire()
    paused.release()
    assert LOCK.exists()


def test_our_lock_and_optunas_exclude_each_other():
    ours, plain = open_study(PATH), as_plain_optuna_sees_it()
    theirs = optuna.storages.journal.JournalFileSymlinkLock(os.path.abspath(PATH))

    for holder, study in ((lock.Lock(os.path.abspath(PATH)), plain), (theirs, ours)):
        holder.acquire()
        with concurrent.futures.ThreadPoolExecutor() as pool:
            write = pool.submit(study.set_user_attr, "a", 1)
            is_held_up = not concurrent.futures.wait([write], 0.3).done
            holder.release()
        assert is_held_up
        assert write.exception() is None


# Heartbeats.


def test_a_dead_jobs_trial_is_retried_and_a_live_or_plain_one_is_not():
    def study():
        return open_study(PATH, heartbeat_interval=0.4)

    open_study(journal(PATH)).ask()
    with searching(study()) as (_, live_search):
        live = live_search.start()
        with searching(study()) as (store, dead_search):
            x = draw(dead_search.start().trial)
            store.flush()
        with searching(study(), total_trials=2) as (_, search):
            size = os.path.getsize(PATH)
            assert search.start() is NoTrial.NOT_YET
            time.sleep(1)
            assert os.path.getsize(PATH) == size
            retry = wait_until(lambda: search.room() and search.begin(), 60)
            assert draw(retry.trial) == x
        live_search.finish(live, Completed(0))

    assert states(study().trials) == ["RUNNING", "COMPLETE", "FAIL", "RUNNING"]


def test_a_job_that_waits_for_the_lock_goes_on_beating():
    with searching(open_study(PATH, heartbeat_interval=0.1)) as (store, search):
        trial, holder = search.start().trial, lock.Lock(os.path.abspath(PATH))
        [beat] = Path(f"{PATH}.heartbeats").iterdir()
        holder.acquire()
        draw(trial)
        (waiting := threading.Thread(target=store.flush)).start()
        before = int(beat.read_text())
        try:
            wait_until(lambda: int(beat.read_text()) > before + 2, 20)
            assert waiting.is_alive()
        finally:
            holder.release()
            waiting.join()


def test_a_reader_that_is_paused_takes_no_heartbeat_for_lapsed_or_for_new():
    watch, beat = heartbeats.Watch(150), heartbeats.Beat

    watch.note({"a": beat(1), "b": beat(1)}, 0, 1000)
    watch.note({"a": beat(1), "b": beat(1)}, 1005, 2000)
    assert watch.lapsed() == set()

    for now in (2005, 2065):
        watch.note({"a": beat(1), "b": beat(None)}, now, now)
    watch.note({"a": beat(2), "b": beat(None)}, 2095, 2095)
    assert (watch.lapsed(), watch.alive(2065), watch.alive(2066)) == ({"b"}, {"a"}, set())


def test_jobs_with_many_slots_do_not_each_use_up_the_same_room():
    with searching(open_study(PATH), 6) as (_, a), searching(open_study(PATH), 6) as (_, b):
        jobs = [Lifecycle(search, Period(0, 6), None, bool) for search in (a, b)]
        assert [job.room() for job in jobs] == [6, 6]
        for job in jobs * 6:
            job.start()

    assert states(open_study(PATH).trials) == ["RUNNING"] * 6


def test_a_retry_that_a_killed_job_did_not_queue_is_run_by_one_that_goes_on():
    with searching(open_study(PATH), 1) as (_, search):
        assert search.room() == 1
        with searching(open_study(PATH, max_retries=0)) as (_, killed):
            running = killed.start()
            x = draw(running.trial)
            killed.finish(running, Failed(Failure.of(KeyboardInterrupt(), 0)))

        assert search.start().spec.facts["system_attrs"]["fixed_params"] == {"x": x}


def test_a_busy_job_has_watched_a_dead_ones_trial_by_the_time_it_has_room():
    with searching(open_study(PATH, heartbeat_interval=0.1)) as (_, dead):
        dead.start()

    with searching(open_study(PATH, heartbeat_interval=0.1)) as (store, search):
        wait_until(store._counts._watch.lapsed, 60)

        assert search.start().spec.facts["system_attrs"]["retry_history"] == [0]


@pytest.mark.parametrize("storage", [PATH, "sqlite:///study.db"])
def test_jobs_that_start_together_enqueue_the_first_trial_once(storage):
    cluster = optuna_mn.Cluster("torch", ranks=1)
    arguments = {"storage": storage, "study_name": "test", "load_if_exists": True, "comm": cluster}

    for study in [optuna_mn.create_study(**arguments) for _ in range(3)]:
        FirstTrials.checked({"x": 0.5}, None, None, "test").add_to(study.delegate)

    assert [t.system_attrs["fixed_params"] for t in open_study(storage).trials] == [{"x": 0.5}]
