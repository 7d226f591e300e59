"""A file server that stalls: the search waits for it, and takes nobody for dead."""

import concurrent.futures
import errno
import os
import tempfile
import threading
from pathlib import Path

import pytest
from harness.jobs import states
from harness.processes import wait_until
from harness.searching import journal, logged, open_study, optimize, searching

from optuna_mn import DatabaseOutageError
from optuna_mn._failure import Failure
from optuna_mn._outcome import Completed, Failed
from optuna_mn._storage import heartbeats, rescue
from optuna_mn._storage.journal import lock
from optuna_mn._storage.write_behind import worker
from optuna_mn._trial_spec import TrialCall

PATH = "study.journal"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    (tmp_path / "shared").mkdir()
    (tmp_path / "local").mkdir()
    monkeypatch.chdir(tmp_path / "shared")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "local"))


class Disk:
    """While it is away, a write to the working directory blocks, or raises `error`."""

    def __init__(self, monkeypatch):
        self.is_back, self.error = threading.Event(), None
        self._folder = Path.cwd()
        self.is_back.set()
        for name in ("fsync", "unlink"):
            monkeypatch.setattr(os, name, self.stalling(getattr(os, name)))

    def stalling(self, function):
        def call(file):
            path = os.readlink(f"/proc/self/fd/{file}") if isinstance(file, int) else file
            if Path(path).absolute().is_relative_to(self._folder) and not self.is_back.is_set():
                if self.error:
                    raise OSError(self.error, os.strerror(self.error))
                assert self.is_back.wait(60)
            return function(file)

        return call


@pytest.fixture
def disk(monkeypatch):
    monkeypatch.setattr(rescue, "_TIME_TO_WRITE", 0.5)
    yield (disk := Disk(monkeypatch))
    disk.is_back.set()
    wait_until(lambda: not any(t.name.startswith("optuna_mn") for t in threading.enumerate()), 60)


def draw(trial):
    return trial.suggest_float("x", 0, 1)


def saved():
    return sorted(path.parent.name for path in Path("..").glob("*/unstored-*"))


@pytest.mark.parametrize(
    ("storage", "error"), [(PATH, None), (PATH, errno.ENOTCONN), (journal, None)]
)
def test_a_journal_is_waited_for_longer_than_a_database(storage, error, disk, monkeypatch):
    def objective(trial):
        if trial.number == 1:
            disk.is_back.clear()
        return draw(trial)

    monkeypatch.setattr(worker, "OUTAGE_LIMIT", 0.01)
    monkeypatch.setattr(worker, "JOURNAL_SILENCE", 0.5)
    study, disk.error = open_study(storage(PATH) if callable(storage) else storage), error
    with logged() as log, concurrent.futures.ThreadPoolExecutor() as pool:
        search = pool.submit(optimize, study, objective, 3)
        wait_until(lambda: search.done() or "local" in saved(), 60)
        disk.is_back.set()
        search.result()

    assert states(open_study(PATH).trials) == ["COMPLETE"] * 3
    assert any(line.startswith("The journal is not answering") for line in log)
    assert any(line.startswith("The journal answered again") for line in log)
    assert not any("It is broken" in line for line in log)
    wait_until(lambda: not saved(), 60)


@pytest.mark.parametrize("end", ["the limit", "a signal"])
def test_a_wait_ends_and_the_result_is_saved_on_another_disk(end, disk, monkeypatch):
    with (
        searching(open_study(PATH)) as (store, search),
        concurrent.futures.ThreadPoolExecutor() as main,
    ):
        x = draw((running := search.start()).trial)
        store.flush()
        before = Path(PATH).read_bytes()
        disk.is_back.clear()
        finishing = main.submit(search.finish, running, Completed(x))
        wait_until(lambda: store.buffer.worker.disk_has_stalled, 60)
        if end == "the limit":
            monkeypatch.setattr(worker, "JOURNAL_OUTAGE_LIMIT", 0.1)
        else:
            store.abandon(Failed(Failure.of_signal(15, None)), patience=0.1)

        with pytest.raises(DatabaseOutageError, match=r"journal has not answered.*saved in.*local"):
            finishing.result()

    # The job has ended while the disk is still away. Its last write never arrives in this copy.
    Path("../local", PATH).write_bytes(before)
    monkeypatch.chdir("../local")
    optimize(study := open_study(PATH), draw, total_trials=1)
    assert [trial.value for trial in study.trials] == [x]


def test_a_report_does_not_wait_for_the_disk_of_its_checkpoint_folder(disk, monkeypatch):
    with searching(open_study(None), checkpoint_dir=Path.cwd()) as (_, search):
        running = search.start()
        with monkeypatch.context() as patch:
            patch.setattr(Path, "stat", disk.stalling(Path.stat))
            disk.is_back.clear()
            for step in range(3):
                running.answer(TrialCall("report", (0.5, step)))

        assert len(running.trial.study.trials[0].intermediate_values) == 3
        assert sum(t.name == "optuna_mn-disk" for t in threading.enumerate()) == 1


class Clock:
    def __init__(self, monkeypatch):
        self.now = 0.0
        monkeypatch.setattr(lock, "time", self)

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.mark.parametrize("call", ["_try", "_holder", "_size", "while_waiting"])
def test_a_waiter_that_was_blocked_itself_breaks_no_live_lock(call, monkeypatch):
    def stall_once():
        if 2 < clock.now < 90:
            clock.now += 90
        elif clock.now > 110 and not released:
            released.append(holder.check())
            holder.release()
        return unstalled()

    Path(PATH).touch()
    clock, holder, waiter, released = Clock(monkeypatch), lock.Lock(PATH), lock.Lock(PATH), []
    unstalled = getattr(waiter, call)
    setattr(waiter, call, stall_once)
    holder.acquire()

    waiter.acquire()

    assert released


def test_a_dead_jobs_lock_is_broken_even_if_every_call_is_slow(monkeypatch):
    Path(PATH).touch()
    clock, waiter = Clock(monkeypatch), lock.Lock(PATH)
    lock.Lock(PATH).acquire()
    waiter.while_waiting = lambda: clock.sleep(5)

    waiter.acquire()

    assert 150 < clock.now < 200


@pytest.mark.parametrize("stall", [90, 151, 900])
@pytest.mark.parametrize("blocks", ["in a reading", "between readings"])
def test_no_heartbeat_lapses_because_everybody_was_stalled(stall, blocks):
    watch, still = heartbeats.Watch(150), {"job": heartbeats.Beat(1)}
    watch.note(still, 0, 0)
    watch.note(still, 30, 30 + stall * (blocks == "in a reading"))

    # The other job's host may take a minute longer to reach the server again.
    for now in (30, 60, 90):
        watch.note(still, stall + now, stall + now)
    assert watch.lapsed() == set()

    watch.note(still, stall + 91, stall + 91)
    assert watch.lapsed() == {"job"}


def test_a_job_that_reads_seldom_still_finds_a_dead_one():
    watch = heartbeats.Watch(150)

    for hour in range(4):
        watch.note({"dead": heartbeats.Beat(1), "live": heartbeats.Beat(hour)}, *[3600 * hour] * 2)

    assert watch.lapsed() == {"dead"}
