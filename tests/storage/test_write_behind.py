"""The buffer stores what plain Optuna stores, and keeps SQL off the calling thread."""

import contextlib
import random
import threading
import time

import optuna
import pytest
import sqlalchemy
from harness.jobs import stored_trials
from harness.postgres import Proxy, with_driver
from harness.processes import wait_until
from harness.searching import Subclass
from optuna.exceptions import StorageInternalError, UpdateFinishedTrialError
from optuna.trial import TrialState

from optuna_mn._search.trials.store import TrialStore
from optuna_mn._storage import opening
from optuna_mn._storage.write_behind import buffer as buffer_module
from optuna_mn._storage.write_behind import worker
from optuna_mn._storage.write_behind.sql import SqlBackend
from optuna_mn.exceptions import DatabaseOutageError


@pytest.fixture(params=["sqlite", "postgresql", "journal", "path", "subclass"])
def connect(request, tmp_path):
    """Opens one more connection to the same storage."""
    kind, opened = request.param, []
    url = f"sqlite:///{tmp_path}/study.db"
    if kind == "postgresql":
        url = with_driver(request.getfixturevalue("database"))

    def connect():
        if kind == "journal":
            backend = optuna.storages.journal.JournalFileBackend(str(tmp_path / "journal.log"))
            return optuna.storages.JournalStorage(backend)
        if kind == "path":
            return opening.open_storage(tmp_path / "journal.log", None, 0, must_exist=False)
        opened.append((Subclass if kind == "subclass" else optuna.storages.RDBStorage)(url))
        return opened[-1]

    yield connect
    for storage in opened:
        storage.engine.dispose()


@contextlib.contextmanager
def buffered(storage, **arguments):
    study = optuna.create_study(storage=storage, study_name="ours", **arguments)
    with TrialStore(study).optimizing():
        yield study


def contents(study):
    def rounded(trial):
        times = (trial.datetime_start is None, trial.datetime_complete is None)
        dicts = (trial.params, trial.distributions, trial.user_attrs, trial.system_attrs)
        ordered = [sorted(each.items(), key=repr) for each in (*dicts, trial.intermediate_values)]
        return repr((trial.number, trial.state, trial.values, times, ordered))

    return [rounded(trial) for trial in study.trials], study.user_attrs


def play(study, seed):
    """Make random calls, good and bad, and list each one's result or error."""
    rng = random.Random(seed)
    keys = ["a", "b", "größe", "x" * 600, "nul\0", 7]
    values = [1, (1, 2), {3: None}, float("inf"), "text", {1}, 2**70]
    numbers = [0.5, -2, float("nan"), float("inf"), "x"]
    trials, outcomes = [study.ask()], []
    calls = [
        lambda t: t.suggest_float(rng.choice("pq"), 0.1, 1, log=rng.random() < 0.2),
        lambda t: t.suggest_int(rng.choice("qr"), 0, 2**40),
        lambda t: t.suggest_categorical("c", rng.choice([[None, 1.5], [None, 1.5], [True]])),
        lambda t: t.suggest_categorical("bytes", [b"0"]),
        lambda t: t.report(rng.choice(numbers), rng.choice([0, 1, 2, -1, 2**40])),
        lambda t: t.should_prune(),
        lambda t: t.set_user_attr(rng.choice(keys), rng.choice(values)),
        lambda t: t.set_constraint(rng.choice("uv"), rng.choice(numbers)),
        lambda t: study.set_user_attr(rng.choice("ab"), rng.choice(values)),
        lambda t: study.enqueue_trial({"p": 0.25}, {"by": (1,)}),
        lambda t: study.add_trial(optuna.create_trial(value=1.0, intermediate_values={0: 1.0})),
        lambda t: study.tell(t, rng.choice(numbers)).state,
        lambda t: study.tell(t, state=rng.choice([TrialState.PRUNED, TrialState.FAIL])).values,
        lambda t: trials.append(study.ask()),
        lambda t: trials.append(study.ask()),
    ]
    for _ in range(120):
        try:
            outcomes.append(repr(rng.choice(calls)(rng.choice(trials[-2:]))))
        except Exception as error:
            outcomes.append(type(error))
    return outcomes


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(3))
def test_random_calls_store_and_raise_as_in_plain_optuna(connect, seed):
    sampler = optuna.samplers.RandomSampler
    plain = optuna.create_study(storage=connect(), sampler=sampler(seed))
    expected = play(plain, seed)

    with buffered(connect(), sampler=sampler(seed)) as study:
        outcomes = play(study, seed)
        in_memory = contents(study)
        study._storage.flush()

    assert outcomes == expected
    assert UpdateFinishedTrialError in expected
    assert in_memory == contents(plain)
    assert contents(optuna.load_study(study_name="ours", storage=connect())) == contents(plain)


def test_writes_arrive_and_others_progress_is_seen_without_being_asked(connect):
    with buffered(connect()) as study:
        other = optuna.load_study(study_name="ours", storage=connect())
        trial = study.ask()
        trial.report(1.5, 0)
        other.ask().report(2.5, 0)

        def reports(of):
            return [each.intermediate_values for each in of.trials]

        assert wait_until(lambda: reports(other) == reports(study) == [{0: 1.5}, {0: 2.5}], 5)


def test_trial_calls_wait_for_no_sql_once_the_parameters_are_known(mpich, database):
    def script(me):
        threads, waits = [], []

        def objective(trial, comm):
            before = len(threads), len(waits)
            for index in range(10):
                trial.suggest_float(f"x{index}", 0, 1)
            for step in range(20):
                trial.report(step, step)
                trial.should_prune()
            me.note((threads[before[0] :].count("MainThread"), len(waits) - before[1]))
            return 0

        def count(*args):
            threads.append(threading.current_thread().name)

        study = me.study(storage=database, sampler=optuna.samplers.TPESampler(n_startup_trials=2))
        if me.rank == 0:
            sqlalchemy.event.listen(
                study.delegate._storage._backend.engine, "before_cursor_execute", count
            )
        call = buffer_module.Worker.call
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(buffer_module.Worker, "call", lambda *a: waits.append(0) or call(*a))
            study.optimize(objective, 7)
        return len(threads) > 0

    job = mpich(script, 2)

    assert job.values == [True, False]
    assert job.notes == [[(0, 10)] + [(0, 0)] * 6, [(0, 0)] * 7]


def test_our_sql_is_used_where_it_fits(connect, request):
    with buffered(connect()) as study:
        is_ours = isinstance(study._storage.backend, SqlBackend)

    assert is_ours == (request.node.callspec.params["connect"] in ("sqlite", "postgresql"))


def test_trials_that_write_in_turn_are_stored_in_one_go_each(connect):
    with buffered(connect()) as study:
        trials, buffer, sizes = [study.ask() for _ in range(3)], study._storage, []
        store = buffer.backend.store
        buffer.backend.store = lambda key, writes, *end: (
            sizes.append(len(writes)) or store(key, writes, *end)
        )
        with buffer._lock:
            for step in range(10):
                for trial in trials:
                    trial.report(trial.number, step)
        study.tell(trials[1], 0)

    assert [size for size in sizes if size] == [10, 10, 10]
    assert [set(trial.intermediate_values.values()) for trial in study.trials] == [{0}, {1}, {2}]


def test_the_queue_is_bounded(connect, monkeypatch):
    monkeypatch.setattr(buffer_module, "MAX_QUEUED", 5)
    with buffered(connect()) as study:
        trial, lengths = study.ask(), []
        for step in range(30):
            trial.report(0, step)
            lengths.append(len(study._storage._queue))
        study.tell(trial, 0)

    assert max(lengths) <= 5
    assert len(study.trials[0].intermediate_values) == 30


def test_a_worker_that_was_only_kept_from_running_is_no_outage(connect, monkeypatch):
    """As when an epoch holds the GIL for longer than the limit, with the worker in mid-read."""
    held_up, released = threading.Event(), threading.Event()
    with buffered(connect()) as study:
        trial, backend = study.ask(), study._storage.backend
        read = backend.read
        backend.read = lambda *args: held_up.set() or (released.wait() and read(*args))
        assert held_up.wait(10)
        with monkeypatch.context() as briefly:
            briefly.setattr(worker, "OUTAGE_LIMIT", 0.5)
            briefly.setattr(worker, "JOURNAL_OUTAGE_LIMIT", 0.5)
            time.sleep(0.6)
            trial.report(0, 0)
        released.set()

        assert study.tell(trial, 1.0).intermediate_values == {0: 0}


def test_a_connection_that_hangs_is_an_outage(connect, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    released = threading.Event()
    with buffered(connect()) as study:
        trial = study.ask()
        study._storage.backend.store = lambda *args: released.wait(60)
        monkeypatch.setattr(worker, "OUTAGE_LIMIT", 0.5)
        monkeypatch.setattr(worker, "JOURNAL_OUTAGE_LIMIT", 0.5)

        with pytest.raises(DatabaseOutageError, match=r"no reply.*Trial 0 is saved in"):
            study.tell(trial, 1.0)
        released.set()


def test_a_write_repeated_after_a_lost_reply_is_stored_once(server, database):
    to_lose = []

    def losing_the_reply(call):
        to_lose.append(True)
        result = call()
        study._storage.flush()
        assert not to_lose
        return result

    def is_lost(request):
        return b"COMMIT" in request and bool(to_lose) and to_lose.pop()

    with contextlib.closing(Proxy(server.port, swallow=is_lost)) as proxy:
        url = with_driver(proxy.url(database))
        with buffered(optuna.storages.RDBStorage(url)) as study:
            losing_the_reply(lambda: study.enqueue_trial({"x": 3}))
            for _ in range(2):
                trial = losing_the_reply(study.ask)
                losing_the_reply(lambda t=trial: t.report(t.suggest_int("x", 3, 3), 0))
                losing_the_reply(lambda t=trial: study.tell(t, 1.0))

    stored = [(t.state, t.values, t.params, t.intermediate_values) for t in stored_trials(database)]
    assert stored == [(TrialState.COMPLETE, [1.0], {"x": 3}, {0: 3.0})] * 2


def test_the_heartbeat_outlives_a_dropped_connection(server, database):
    def last_beat():
        return server.query("SELECT heartbeat FROM trial_heartbeats", database)[0][0]

    url = with_driver(database)
    with buffered(optuna.storages.RDBStorage(url, heartbeat_interval=1)) as study:
        study.ask()
        dropped = server.query(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
            "WHERE datname = current_database() AND pid <> pg_backend_pid()",
            database,
        )
        before = last_beat()

        assert dropped
        assert wait_until(lambda: last_beat() > before, 10)


@pytest.mark.extended
def test_an_error_that_retrying_cannot_fix_is_raised_at_the_next_call(server, database):
    with buffered(with_driver(database)) as study:
        trial = study.ask()
        server.query("ALTER TABLE trial_intermediate_values ADD CHECK (step < 1)", database)
        trial.report(0, 1)
        time.sleep(1)

        with pytest.raises(StorageInternalError, match="violates check constraint"):
            trial.report(0, 2)
        with pytest.raises(StorageInternalError, match="violates check constraint"):
            study.tell(trial, 1.0)
        assert study.tell(trial, state=TrialState.FAIL).state == TrialState.FAIL
