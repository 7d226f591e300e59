"""A journal whose lines are damaged, only look damaged, or have been overwritten."""

import contextlib
import json
import os
import types
from pathlib import Path

import optuna
import pytest
from harness.jobs import states
from harness.searching import journal, logged, open_study, optimize, searching

from optuna_mn import DatabaseOutageError, _cli
from optuna_mn._failure import Failure
from optuna_mn._outcome import Completed, Failed
from optuna_mn._search.checkpoints import trial_folders
from optuna_mn._search.trials.seeds import seed_of
from optuna_mn._storage import client_caches
from optuna_mn._storage.journal import reading
from optuna_mn._storage.journal.file import file_of

PATH = "study.journal"
JOURNAL = Path(PATH)


@pytest.fixture(autouse=True)
def clock(tmp_path, monkeypatch):
    """The reader's pauses take no time. After each, `on_pause` is called."""

    def sleep(seconds):
        clock.waited += seconds
        clock.on_pause()

    clock = types.SimpleNamespace(waited=0, on_pause=lambda: None, sleep=sleep)
    monkeypatch.setattr(reading, "time", clock)
    monkeypatch.chdir(tmp_path)
    return clock


def draw(trial):
    return trial.suggest_float("x", 0, 1)


def overwrite(offset, content):
    with open(PATH, "r+b") as file:
        file.seek(offset)
        file.write(content)


def blank_out(offset):
    """Zeros are what NFS shows of a write that has yet to arrive. Return how to undo it."""
    before = JOURNAL.read_bytes()[offset : offset + 9]
    overwrite(offset, b"\0" * 9)
    return lambda: overwrite(offset, before)


@pytest.mark.parametrize("reader", ["a new job", "a running job", "status"])
def test_a_line_that_looks_damaged_for_a_while_is_read_again(reader, clock, capsys):
    running, offset = open_study(PATH), JOURNAL.stat().st_size
    optimize(open_study(PATH), draw, 1)
    undo = blank_out(offset)
    clock.on_pause = lambda: clock.waited > 45 and undo()

    with logged() as log:
        if reader == "status":
            assert _cli.execute(["status", "--storage", PATH], "0") == 0
        else:
            optimize(running if reader == "a running job" else open_study(PATH), draw, 1)

    assert 45 < clock.waited < 46
    assert sum("Line 2 of" in line and "read again for 60 s" in line for line in log) == 1
    assert "remove" not in "".join([*log, *capsys.readouterr()])


def test_a_line_that_stays_damaged_is_named_and_never_skipped(clock):
    open_study(PATH)
    offset = JOURNAL.stat().st_size
    optimize(open_study(PATH), draw, 1)
    blank_out(offset)

    with pytest.raises(OSError, match=r"^Line 2 of the journal .* is damaged.*remove that line"):
        open_study(PATH)

    assert clock.waited == reading.DAMAGE_PATIENCE


def test_a_job_waits_once_for_a_damaged_line_and_its_result_outlasts_the_advice(clock):
    with searching(open_study(PATH)) as (store, search):
        x = draw((running := search.start()).trial)
        store.flush()
        before = JOURNAL.read_bytes()
        overwrite(len(before), b"damaged\n" + before.splitlines(keepends=True)[-1])

        with pytest.raises(DatabaseOutageError, match=r"is damaged.*Trial 0 is saved"):
            search.finish(running, Completed(x))

    assert clock.waited == reading.DAMAGE_PATIENCE
    JOURNAL.write_bytes(before)
    optimize(study := open_study(PATH), draw, total_trials=1)
    assert [trial.value for trial in study.trials] == [x]


def test_a_last_line_that_is_cut_only_in_the_cache_is_not_mended(monkeypatch):
    optimize(study := open_study(PATH), draw, 1)
    offset = JOURNAL.stat().st_size
    open_study(PATH).set_user_attr("theirs", 1)
    undo = blank_out(offset)
    monkeypatch.setattr(client_caches, "drop_pages", lambda path: undo())

    study.set_user_attr("ours", 1)

    assert open_study(PATH).user_attrs == {"theirs": 1, "ours": 1}
    assert states(study.trials) == ["COMPLETE"]


# Lines that another writer has overwritten.


@contextlib.contextmanager
def from_an_old_end(offset):
    """What is written meanwhile lands at `offset`, as on NFS after a writer's lock was broken."""
    overwritten = JOURNAL.read_bytes()[offset:]
    os.truncate(PATH, offset)
    yield open_study(PATH, sampler=optuna.samplers.RandomSampler(1))
    with open(PATH, "ab") as file:
        file.write(overwritten[JOURNAL.stat().st_size - offset :])


def run_one(search):
    x = draw((running := search.start()).trial)
    search.finish(running, Completed(x))
    return x


def values_after_another_run():
    """Each trial's value is its parameter, so a value on a wrong trial shows."""
    optimize(open_study(PATH), draw, 0)
    plain = optuna.load_study(study_name="test", storage=journal(os.path.abspath(PATH)))
    complete = [trial for trial in plain.trials if trial.state.name == "COMPLETE"]
    assert all(trial.value == trial.params["x"] for trial in complete)
    assert not list(Path().glob("unstored-*"))
    return sorted(trial.value for trial in complete)


@contextlib.contextmanager
def paused(store):
    """The job reads nothing meanwhile, as if the other writer's lines had come all at once."""
    with file_of(store.buffer.backend.direct).thread_lock:
        yield


@pytest.mark.parametrize("lost", ["its end", "all of it"])
@pytest.mark.parametrize("theirs", ["an attribute", "whole trials", "nothing"])
def test_overwritten_results_are_saved_and_come_back(lost, theirs):
    with searching(open_study(PATH)) as (store, search), logged() as log:
        values, offset = [run_one(search)], JOURNAL.stat().st_size
        values.append(draw((running := search.start()).trial))
        store.flush()
        offset = JOURNAL.stat().st_size if lost == "its end" else offset
        search.finish(running, Completed(values[-1]))
        values += [run_one(search), draw((running := search.start()).trial)]
        store.flush()
        with paused(store), from_an_old_end(offset) as other:
            if theirs == "an attribute":
                other.set_user_attr("long", "." * 5000)
            elif theirs == "whole trials":
                optimize(other, lambda trial: values.append(draw(trial)) or values[-1], 5)
        if theirs == "nothing":
            os.truncate(PATH, offset)
        before = JOURNAL.read_bytes()

        words = "overwritten or lost.*Trial 1 is saved.*Trial 2 is saved.*Trial 3 is saved"
        with pytest.raises(DatabaseOutageError, match=words):
            search.finish(running, Completed(values[3]))

    assert JOURNAL.read_bytes() == before
    assert sum("overwritten or lost" in line for line in log) == 1
    assert values_after_another_run() == sorted(values)


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_job_notices_that_another_trials_first_line_has_replaced_its_own(has_ended):
    with searching(study := open_study(PATH)) as (store, search):
        offset, running = JOURNAL.stat().st_size, search.start()
        if has_ended:
            search.finish(running, Completed(draw(running.trial)))
        with paused(store):
            # The two lines have the same length, so the file is neither damaged nor longer.
            line = json.loads(JOURNAL.read_bytes()[offset:].splitlines()[0])
            line["datetime_start"] = "2001" + line["datetime_start"][4:]
            overwrite(offset, json.dumps(line, separators=(",", ":")).encode())
        before = JOURNAL.read_bytes()

        with pytest.raises(DatabaseOutageError, match=r"overwritten or lost.*Trial 0 is saved"):
            study.enqueue_trial({})

    assert JOURNAL.read_bytes() == before
    assert len(values_after_another_run()) == has_ended
    assert len(open_study(PATH).trials) == 1


def test_a_result_whose_line_is_lost_before_it_is_read_back_is_saved(monkeypatch):
    with searching(open_study(PATH)) as (store, search):
        x = draw((running := search.start()).trial)
        store.flush()
        offset = JOURNAL.stat().st_size
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", lambda descriptor: os.truncate(PATH, offset))
            with pytest.raises(DatabaseOutageError, match="Trial 0 is saved"):
                search.finish(running, Completed(x))

    assert values_after_another_run() == [x]


def test_the_result_of_a_job_that_has_ended_is_saved_by_one_that_had_read_it():
    with searching(open_study(PATH)) as (store, _):
        offset = JOURNAL.stat().st_size
        optimize(ended := open_study(PATH), draw, 1)
        value = ended.best_value
        store.refresh()
        with paused(store), from_an_old_end(offset) as other:
            other.set_user_attr("long", "." * 5000)

        with pytest.raises(DatabaseOutageError, match="Trial 0 is saved"):
            store.refresh()

    assert values_after_another_run() == [value]


@pytest.mark.parametrize("lost", ["the failure", "the retry", "its claim"])
def test_a_lost_retry_is_not_run_a_second_time(lost):
    with searching(open_study(PATH)) as (store, search):
        draw((running := search.start()).trial)
        store.flush()
        lines = len(JOURNAL.read_bytes().splitlines())
        search.finish(running, Failed(Failure.of_signal(15, None)))
        x = run_one(search)
        lines += {"the failure": 0, "the retry": 2, "its claim": 3}[lost]
        offset = len(b"".join(JOURNAL.read_bytes().splitlines(keepends=True)[:lines]))
        with paused(store), from_an_old_end(offset) as other:
            other.set_user_attr("long", "." * 5000)

        with pytest.raises(DatabaseOutageError, match="Trial 1 is saved"):
            store.refresh()

    assert values_after_another_run() == [x]
    assert all(trial.state.is_finished() for trial in open_study(PATH).trials)


def test_a_lost_trial_keeps_its_seed_and_its_checkpoint_from_the_one_that_gets_its_number():
    root = Path("checkpoints").absolute()
    with searching(open_study(PATH), checkpoint_dir=root) as (store, search):
        run_one(search)
        offset, running = JOURNAL.stat().st_size, search.start()
        (folder := running.spec.checkpoint_dir).mkdir(parents=True)
        search.finish(running, Completed(draw(running.trial)))
        with (
            paused(store),
            from_an_old_end(offset) as other,
            searching(other, checkpoint_dir=root) as (their_store, others),
        ):
            assert not others.start().spec.checkpoint_dir.exists()
            other.set_user_attr("long", "." * 5000)
            their_store.flush()
        with pytest.raises(DatabaseOutageError):
            store.refresh()
    [file] = root.glob("unstored-*")
    text = file.read_text()

    for _ in range(2):
        file.write_text(text)
        optimize(study := open_study(PATH), draw, 0, checkpoint_dir=root)

    assert states(study.trials) == ["COMPLETE", "RUNNING", "COMPLETE"]
    assert trial_folders.existing_folder(study.trials[2], root) == folder
    assert seed_of(2, study.trials[2].system_attrs) == seed_of(1, {})


@pytest.mark.parametrize("other", ["a copy", "a new journal"])
def test_no_other_study_takes_a_lost_result(other):
    with searching(open_study(PATH)) as (store, search):
        before = JOURNAL.read_bytes()
        run_one(search)
        os.truncate(PATH, len(before))
        with pytest.raises(DatabaseOutageError):
            store.refresh()
    JOURNAL.rename("copy.journal")

    with logged() as log:
        optimize(study := open_study("copy.journal" if other == "a copy" else PATH), draw, 0)

    assert (study.trials, len(list(Path().glob("unstored-*")))) == ([], 1)
    assert any("is left alone" in line for line in log)


def test_lines_that_only_look_lost_for_a_while_cost_nothing(clock):
    with searching(study := open_study(PATH)) as (store, search):
        offset = JOURNAL.stat().st_size
        run_one(search)
        with paused(store):
            undo = blank_out(offset)
            clock.on_pause = lambda: clock.waited > 45 and undo()

        run_one(search)

    assert (states(study.trials), int(clock.waited)) == (["COMPLETE"] * 2, 45)
