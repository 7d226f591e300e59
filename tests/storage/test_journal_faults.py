"""A journal whose lines are damaged, only look damaged, or have been overwritten."""

import types
from pathlib import Path

import pytest
from harness.jobs import states
from harness.searching import logged, open_study, optimize, searching

from optuna_mn import DatabaseOutageError, _cli
from optuna_mn._outcome import Completed
from optuna_mn._storage import client_caches
from optuna_mn._storage.journal import reading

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
