"""Whatever a connection or a server does, the study ends as if nothing had happened."""

import contextlib
import datetime
import errno
import itertools
import random
import sqlite3
import threading

import optuna
import pytest
import sqlalchemy
from harness import servers
from harness.jobs import states, stored_trials
from harness.postgres import Fault, Proxy, with_driver
from harness.processes import wait_until
from harness.searching import Subclass, extended, journal, logged, open_study, optimize, searching
from optuna.exceptions import StorageInternalError
from optuna.trial import TrialState

from optuna_mn import DatabaseOutageError
from optuna_mn._outcome import Completed
from optuna_mn._search.trials.store import TrialStore
from optuna_mn._storage import connections, heartbeats, opening
from optuna_mn._storage.journal import mending
from optuna_mn._storage.retries import Retry
from optuna_mn._storage.write_behind import worker
from optuna_mn._trial_spec import TrialCall

WHOLE = ["COMPLETE", "PRUNED", "FAIL", "WAITING"]
NAMES = map(str, itertools.count())
SETTINGS = {"heartbeat_interval": 600, "heartbeat_stale_trial_callback": Retry(3)}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def short_search(storage, seed=0, arm=lambda: None):
    """Three trials: a complete one, an enqueued one that is pruned, and a lost one with a retry."""

    def objective(trial):
        trial.report(trial.suggest_float("x", 0, 1), 0)
        trial.set_user_attr("number", trial.number)
        if trial.number == 0:
            trial.study.set_user_attr("seed", seed)
            trial.study.enqueue_trial({"x": 0.5})
            return 1.0
        raise [optuna.TrialPruned, KeyboardInterrupt][trial.number - 1]

    study = open_study(storage, name=next(NAMES), sampler=optuna.samplers.RandomSampler(seed))
    arm()
    optimize(study, objective)
    return study.study_name


def contents(storage, name):
    study = optuna.load_study(study_name=name, storage=storage)
    return study.user_attrs, [
        (
            t.number,
            t.state,
            t.values,
            t.params,
            t.intermediate_values,
            t.system_attrs,
            {*t.user_attrs},
        )
        for t in study.trials
    ]


class Breaker:
    """Says yes once, at the given place among the times that it is asked."""

    def __init__(self):
        self.left = None

    def arm(self, place):
        self.left = place

    def __call__(self):
        if self.left is None:
            return False
        self.left = self.left - 1 if self.left else None
        return self.left is None


def break_at_each_place(storage, reader, breaker, stride=1):
    """Repeat the search, breaking it `stride` places further on each time, up to its end."""
    rng = random.Random(0)
    for place in itertools.count(0, stride):
        seed = rng.randrange(1000)
        name = short_search(storage, seed, lambda place=place: breaker.arm(place))
        was_reached, breaker.left = breaker.left is None, None
        untouched = optuna.storages.JournalStorage(InMemoryJournal())
        expected = contents(untouched, short_search(untouched, seed))
        found = contents(reader, name)
        retries = found[1][3:]
        assert (found[0], found[1][:3]) == expected, place
        assert len(retries) == isinstance(storage, optuna.storages.RDBStorage), place
        assert all(retry[5]["fixed_params"] == found[1][2][3] for retry in retries), place
        if not was_reached:
            return place


class InMemoryJournal(optuna.storages.journal.BaseJournalBackend):
    def __init__(self):
        self.logs = []

    def read_logs(self, log_number_from):
        return self.logs[log_number_from:]

    def append_logs(self, logs):
        self.logs += logs


@pytest.mark.extended
@pytest.mark.parametrize("fault", [Fault.DROP, Fault.SWALLOW], ids=["before", "after"])
@pytest.mark.parametrize(("kind", "stride"), [("psycopg2", 1), ("psycopg", 9), ("mariadb", 29)])
def test_the_connection_breaks_at_each_statement_in_turn(kind, stride, fault, request):
    server = request.getfixturevalue("mariadb" if kind == "mariadb" else "server")
    url, breaker = with_driver(server.new_database(), kind), Breaker()
    with contextlib.closing(Proxy(server.port, fault=lambda _: breaker() and fault)) as proxy:
        storage = opening.open_storage(proxy.url(url), 600, 3, must_exist=False)
        reader = optuna.storages.RDBStorage(url)

        assert break_at_each_place(storage, reader, breaker, stride) > 20
        reader.engine.dispose()


@pytest.mark.parametrize(
    ("kind", "stride"),
    [(optuna.storages.RDBStorage, 1), pytest.param(Subclass, 5, marks=pytest.mark.extended)],
)
@pytest.mark.extended
def test_sqlite_is_locked_at_each_statement_in_turn(kind, stride):
    storage, breaker = kind("sqlite:///study.db", **SETTINGS), Breaker()
    storage.engine.dispose()

    def lock(*args):
        if breaker():
            raise sqlite3.OperationalError("database is locked")

    sqlalchemy.event.listen(storage.engine, "do_execute", lock)
    sqlalchemy.event.listen(
        storage.engine, "connect", lambda db, _: db.execute("PRAGMA synchronous = OFF").close()
    )

    assert break_at_each_place(storage, storage, breaker, stride) > 20


def test_a_journal_fails_before_and_after_each_access_in_turn():
    breaker = Breaker()

    class Flaky(InMemoryJournal):
        def read_logs(self, log_number_from):
            self.fail()
            return super().read_logs(log_number_from)

        def append_logs(self, logs):
            self.fail()
            super().append_logs(logs)

        def fail(self):
            if breaker():
                raise OSError(errno.ESTALE, "Stale file handle")

    storage = optuna.storages.JournalStorage(Flaky())

    assert break_at_each_place(storage, storage, breaker) > 20


def test_sqlite_locked_by_another_program_just_after_each_commit():
    storage, locks = optuna.storages.RDBStorage("sqlite:///study.db?timeout=0.02", **SETTINGS), []

    def lock(connection, cursor, statement, *rest):
        if statement == "COMMIT":
            other = sqlite3.connect("study.db", check_same_thread=False)
            other.execute("BEGIN EXCLUSIVE")
            locks.append(threading.Timer(0.06, other.close))
            locks[-1].start()

    sqlalchemy.event.listen(storage.engine, "after_cursor_execute", lock)
    name = short_search(storage)
    locks[-1].join()

    assert states(stored_trials("sqlite:///study.db", name)) == WHOLE


def test_postgresql_is_read_only_for_a_while(server, database):
    def make_writable():
        try:
            wait_until(lambda: any("read-only" in line for line in log), 30)
        finally:
            server.set_read_only(False)

    failover = threading.Thread(target=make_writable)
    with logged() as log:
        name = short_search(database, arm=lambda: (server.set_read_only(True), failover.start()))
    failover.join()

    assert any("read-only" in line for line in log)
    assert states(stored_trials(database, name)) == WHOLE


def once(sign, fault):
    left = [fault]
    return lambda request: left.pop() if left and sign in request else None


@pytest.mark.parametrize("fault", [Fault.DROP, Fault.SWALLOW], ids=["before", "after"])
@pytest.mark.parametrize("kind", ["psycopg2", *extended("psycopg", "mariadb")])
def test_a_trial_that_is_added_outside_optimize_is_stored_once(kind, fault, request):
    server = request.getfixturevalue("mariadb" if kind == "mariadb" else "server")
    url, breaker = with_driver(server.new_database(), kind), Breaker()
    with contextlib.closing(Proxy(server.port, fault=lambda _: breaker() and fault)) as proxy:
        study = open_study(proxy.url(url))
        for place in itertools.count():
            trial = optuna.create_trial(state=TrialState.WAITING, user_attrs={"place": place})
            breaker.arm(place)
            TrialStore(study).forward("create_new_trial", study._study_id, trial)
            was_reached, breaker.left = breaker.left is None, None
            if not was_reached:
                break
        found = [(trial.number, trial.user_attrs["place"]) for trial in study.trials]
        opening.server_of(study._storage).dispose()

    assert place > 5
    assert found == [(number, number) for number in range(place + 1)]


@pytest.mark.parametrize("driver", ["psycopg", *extended("psycopg2")])
@pytest.mark.parametrize("sign", [b"INSERT INTO trials", *extended(b"INSERT INTO study_user")])
def test_one_connection_goes_silent(server, database, monkeypatch, driver, sign):
    monkeypatch.setattr(worker, "RECONNECT_AFTER", 1.0)
    with contextlib.closing(Proxy(server.port)) as proxy, logged() as log:
        storage = optuna.storages.RDBStorage(with_driver(proxy.url(database), driver), **SETTINGS)
        name = short_search(storage, arm=lambda: setattr(proxy, "fault", once(sign, Fault.SILENCE)))

    assert any("not answering (no reply for 1 s)" in line for line in log)
    assert states(stored_trials(database, name)) == WHOLE


@pytest.mark.parametrize("kind", ["psycopg2", *extended("psycopg", "subclass", "mariadb")])
def test_our_side_is_lost_between_begin_and_commit(kind, monkeypatch, request):
    monkeypatch.setattr(worker, "OUTAGE_LIMIT", 30.0)
    server = request.getfixturevalue("mariadb" if kind == "mariadb" else "server")
    database, inserted = server.new_database(), []

    def at_the_commit_of_a_trial(request):
        if b"COMMIT" in request and inserted == [True]:
            inserted.append(False)
            return Fault.ORPHAN
        if b"INSERT INTO trials " in request and not inserted:
            inserted.append(True)

    with contextlib.closing(Proxy(server.port, fault=at_the_commit_of_a_trial)) as proxy:
        url = with_driver(proxy.url(database), "psycopg" if kind == "psycopg" else "psycopg2")
        name = short_search(Subclass(url, **SETTINGS) if kind == "subclass" else url)

    assert inserted == [True, False]
    assert states(stored_trials(database, name)) == WHOLE


@pytest.mark.extended
@pytest.mark.parametrize(
    "sign", ["version_info", "INSERT INTO studies", "FROM study_user_attributes"]
)
def test_the_database_goes_silent_during_create_study(mpich, server, database, sign):
    def script(me):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(connections, "SILENCE_LIMIT", 3.0)
            me.study(storage=url)

    with contextlib.closing(Proxy(server.port, fault=once(sign.encode(), Fault.SILENCE))) as proxy:
        url = proxy.url(database)
        job = mpich(script, 2)

    assert [error.type for error in job.errors] == [DatabaseOutageError.__name__] * 2
    assert "has not answered for 3 s" in job.error.message


@pytest.mark.parametrize("given_as", ["url", "object"])
@pytest.mark.parametrize("driver", ["psycopg", *extended("psycopg2")])
def test_pgbouncer_in_transaction_mode(server, database, driver, given_as):
    with servers.pgbouncer(server, database) as pooled, logged() as log:
        url = with_driver(pooled, driver)
        for _ in range(2):
            study = open_study(url if given_as == "url" else optuna.storages.RDBStorage(url))
            optimize(study, lambda trial: trial.suggest_float("x", 0, 1), 12)

    assert not any("prepared statement" in line for line in log)
    assert states(stored_trials(database)) == ["COMPLETE"] * 24


@pytest.mark.parametrize("zones", [("UTC", "Asia/Kathmandu"), ("Asia/Tokyo", "America/St_Johns")])
def test_jobs_in_different_time_zones_fail_only_dead_trials(server, database, monkeypatch, zones):
    def start_one(zone):
        monkeypatch.setenv("PGTZ", zone)
        with searching(open_study(database)) as (_, search):
            search.start()
        return states(stored_trials(database))

    start_one(zones[0])
    assert start_one(zones[1]) == ["RUNNING"] * 2
    server.query("UPDATE trial_heartbeats SET heartbeat = heartbeat - interval '5 min'", database)
    assert start_one(zones[1]) == ["FAIL", "FAIL", "RUNNING", "WAITING"]


@pytest.mark.parametrize("offset", [0, 3600, -3600, 20_700, -26 * 3600, 26 * 3600])
def test_a_heartbeat_lapses_alike_at_any_offset_such_as_a_change_of_clocks(offset):
    def lapsed(age, time, now):
        beat = heartbeats.Beat(datetime.datetime.fromtimestamp(time), age + offset)
        watch.note({7: beat}, now, now)
        return watch.lapsed() == {7}

    watch = heartbeats.Watch(150, has_zones=True)
    assert not any(lapsed(age, now, now) for now, age in enumerate([-2, 0, 30, 149] * 100))
    assert all(lapsed(age, age, 0) for age in (151, 869, 1200, 3 * 86_400))
    # This one could be a live trial's in another zone, until it is seen to stand still.
    if offset < 86_400:
        assert not any(lapsed(900, 1, now) for now in range(0, 151, 30))
        assert lapsed(900, 1, 151)


def test_a_permanent_error_on_mariadb_is_raised_at_once(mariadb):
    url = mariadb.new_database()
    with logged() as log, searching(open_study(url)) as (_, search):
        running = search.start()
        mariadb.query("ALTER TABLE trial_values ADD CHECK (value < 0)", url)

        with pytest.raises(StorageInternalError, match=r"CONSTRAINT.*Trial 0 is saved") as caught:
            search.finish(running, Completed(1.0))

    assert not isinstance(caught.value, DatabaseOutageError)
    assert not any("not answering" in line for line in log)


def tuples(trial):
    return trial.answer(TrialCall("suggest_categorical", ("hidden", [(64, 64), (128,)]))).result


@pytest.mark.filterwarnings("ignore:Choices for a categorical")
@pytest.mark.parametrize("sampler", ["RandomSampler", "TPESampler", "BruteForceSampler"])
@pytest.mark.parametrize("storage", ["sqlite", "journal"])
def test_tuples_as_choices_work_as_far_as_in_plain_optuna(storage, sampler):
    def make(name):
        where = journal("journal.log") if storage == "journal" else "sqlite:///study.db"
        return open_study(where, None, name=name, sampler=getattr(optuna.samplers, sampler)(seed=0))

    def objective(trial):
        theirs.append(trial.suggest_categorical("hidden", [(64, 64), (128,)]))
        return 0

    theirs, ours, error = [], [], None
    with contextlib.suppress(ValueError, TypeError):
        make("plain").optimize(objective, 12)
    with searching(make("ours")) as (_, search):
        try:
            for _ in range(len(theirs) + 1):
                ours.append(tuples(running := search.start()))
                search.finish(running, Completed(0))
        except (ValueError, TypeError) as raised:
            error = raised

    assert ours[: len(theirs)] == theirs != []
    assert error is None or "options[trial.suggest_categorical('hidden'" in str(error)


@pytest.mark.parametrize("cut", [b'{"op_code":4,"wor', b'{"op_code":4,"wor{"op_code":0}\n', b"{}"])
@pytest.mark.parametrize("when", ["before the run", "by another job"])
def test_a_journal_whose_last_line_was_cut_resumes(tmp_path, cut, when):
    def kill(*args):
        if not (tmp_path / "journal.log.cut").exists():
            with open("journal.log", "ab") as file:
                file.write(cut)

    optimize(open_study(journal("journal.log")), lambda trial: 0, 2)
    if when == "before the run":
        kill()
    with logged() as log:
        optimize(open_study(journal("journal.log")), lambda trial: 0, 2, callbacks=[kill])

    study = optuna.load_study(study_name="test", storage=journal("journal.log"))
    assert states(study.trials) == ["COMPLETE"] * 4
    assert (tmp_path / "journal.log.cut").read_bytes() == cut.rstrip() + b"\n"
    assert sum("journal.log.cut" in line for line in log) == 1


def test_mending_late_costs_no_line_that_was_added_meanwhile(tmp_path):
    optimize(open_study(journal("journal.log")), lambda trial: 0, 1)
    with open("journal.log", "ab") as file:
        file.write(b'{"op_code":4,"wor')

    def while_paused():
        optimize(open_study(journal("journal.log")), lambda trial: 0, 2)

    mending.mend("journal.log", while_paused)

    study = optuna.load_study(study_name="test", storage=journal("journal.log"))
    assert states(study.trials) == ["COMPLETE"] * 3
