"""The work for one trial does not grow with the study. It is counted here, and timed elsewhere."""

import itertools
import pickle
import random
import sys
import threading

import optuna
import pytest
import sqlalchemy
from harness.jobs import states
from harness.postgres import with_driver
from harness.searching import Subclass, extended, journal, open_study, searching
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from optuna_mn._compat import optuna as internals
from optuna_mn._outcome import Completed
from optuna_mn._ranks.snapshot import Publisher
from optuna_mn._search.checkpoints.retention import Keep
from optuna_mn._storage.table import TrialTable
from optuna_mn._storage.write_behind import buffer, sql_connection

EARLIER = optuna.create_trial(
    value=-1, params={"x": 0}, distributions={"x": optuna.distributions.FloatDistribution(0, 1)}
)

QUEUED = optuna.create_trial(state=TrialState.WAITING, system_attrs={"fixed_params": {"x": 0}})


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The reads that a timer starts would make the counts depend on speed.
    monkeypatch.setattr(buffer.Worker, "wake_within", lambda *args: None)


@pytest.mark.parametrize("seed", range(3))
def test_the_table_answers_as_a_plain_list_does(seed):
    rng, table, plain = random.Random(seed), TrialTable(), {}
    version, changed = 0, set()
    for _ in range(300):
        number, state = rng.randrange(30), rng.choice(list(TrialState))
        if number in plain and rng.random() < 0.2:
            table.remove(100 + number)
            del plain[number]
        else:
            value = rng.randrange(5) if state == TrialState.COMPLETE else None
            trial = optuna.create_trial(state=state, value=value)
            plain[number] = internals.with_ids(trial, 100 + number, number)
            table.put(plain[number])
            changed.add(number)
        wanted = rng.sample(list(TrialState), rng.randrange(3))
        expected = [plain[n] for n in sorted(plain) if plain[n].state in wanted]
        assert (table.select(wanted), table.count(wanted)) == (expected, len(expected))
        assert table.with_number(number) is plain.get(number)
        if rng.random() < 0.3:
            complete = [plain[n] for n in sorted(plain) if plain[n].state == TrialState.COMPLETE]
            best = max(complete, key=lambda trial: trial.value, default=None)
            assert table.best(StudyDirection.MAXIMIZE) is best
            assert table.since(version) == [plain[n] for n in sorted(changed & plain.keys())]
            version, changed = table.version, set()


@pytest.mark.parametrize(
    ("kind", "earlier"),
    # In memory, it is Optuna that walks through the waiting trials.
    [("memory", EARLIER), *itertools.product(["sqlite", "journal", "path"], [EARLIER, QUEUED])],
    ids=lambda value: value.state.name if isinstance(value, FrozenTrial) else value,
)
def test_a_trial_takes_no_more_steps_in_a_bigger_study(kind, earlier, tmp_path):
    def steps(size):
        """Lines of Python on every thread, and instructions of SQLite's."""
        counted = []

        def count(*args):
            counted.append(0)
            return count

        def connect(database, record):
            database.execute("PRAGMA synchronous = OFF")
            database.set_progress_handler(lambda: counted.append(0), 1)

        storages = {
            "memory": None,
            "sqlite": f"sqlite:///{size}.db",
            "journal": journal(f"{size}.log"),
            "path": f"{size}.journal",
        }
        study = open_study(storages[kind])
        if kind == "sqlite":
            study._storage._backend.engine.dispose()
            sqlalchemy.event.listen(study._storage._backend.engine, "connect", connect)
        with searching(study):
            study.add_trials([earlier] * size)
        threading.settrace(count)
        try:
            with searching(study, 10_000, checkpoint_dir=tmp_path, keep=Keep(1)) as (_, search):
                publisher = Publisher(study)
                for _ in range(3):
                    counted.clear()
                    sys.settrace(count)
                    running = search.start()
                    sent = publisher.changes()[-1]
                    value = running.trial.suggest_float("x", 0, 1)
                    search.call_back(search.finish(running, Completed(value)))
                    sys.settrace(None)
                first = size if earlier is EARLIER else 0
                trials = [*pickle.loads(sent.finished), *sent.unfinished]
                assert [trial.number for trial in trials] == [first + 1, first + 2]
                return len(counted)
        finally:
            sys.settrace(None)
            threading.settrace(None)

    # One more step for each trial would make 200. A wait that times out adds a few.
    assert min(steps(size) for size in (280, 281)) < steps(80) + 150


@pytest.mark.parametrize("kind", ["sqlite", "subclass", "journal"])
def test_what_another_job_does_to_a_long_queue_is_seen(kind):
    def connect():
        url = "sqlite:///study.db"
        return open_study({"sqlite": url, "subclass": Subclass(url), "journal": journal("j")}[kind])

    def end_out_of_turn(number):
        trial_id = internals.trial_id(theirs.study.trials[number])
        theirs.study._storage.set_trial_state_values(trial_id, TrialState.FAIL)

    retry = optuna.create_trial(state=TrialState.WAITING, system_attrs={"retry_history": [0]})
    with searching(connect()) as (ours, _):
        ours.study.add_trials([*[QUEUED] * 30, retry, *[QUEUED] * 30])
        with searching(connect()) as (theirs, search):
            end_out_of_turn(30)
            for _ in range(19):
                search.finish(search.start(), Completed(1))
            search.start()
            ours.refresh()
            expected = ["COMPLETE"] * 19 + ["RUNNING"] + ["WAITING"] * 10 + ["FAIL"]
            assert states(ours.study.trials) == expected + ["WAITING"] * 30

            end_out_of_turn(45)
            for _ in range(8):
                ours.refresh()
            assert states(ours.study.trials) == states(theirs.study.trials)


@pytest.mark.parametrize("kind", ["sqlite", *extended("psycopg")])
def test_only_what_is_new_in_anothers_running_trial_is_read(kind, request, monkeypatch):
    url = "sqlite:///study.db"
    if kind != "sqlite":
        url = with_driver(request.getfixturevalue("database"), kind)
    rows, ask = [], sql_connection.SqlConnection.ask

    def counting(*args):
        result = ask(*args)
        rows.extend(result if isinstance(result, list) else ())
        return result

    with searching(open_study(url)) as (ours, _), searching(open_study(url)) as (theirs, search):
        trials = [search.start().trial for _ in range(2)]
        for step in range(400):
            trials[step % 2].report(step, step)
        for step in range(1000, 1004):
            trials[0].report([1.5, float("inf")][step % 2], step)
            trials[1].set_user_attr("step", step)
            trials[1].suggest_int(f"x{-step}", 0, 9)
            theirs.flush()
            with monkeypatch.context() as patch:
                if step > 1001:
                    patch.setattr(sql_connection.SqlConnection, "ask", counting)
                    patch.setattr(internals, "read_trials", None)
                ours.refresh()

            assert ours.study.trials == theirs.study.trials
            assert list(ours.study.trials[1].params) == list(trials[1].params)

    assert 0 < len(rows) < 50
