"""What `optuna-mn status` shows, and how."""

import contextlib
import json
import os
import pty
import re
import signal
import subprocess
import time

import optuna
import pytest
from harness import processes
from harness.commands import CLI, facts_of
from harness.records import Job, present, recorded_study
from harness.searching import extended, open_study, searching
from rich.cells import cell_len
from rich.console import Console

import optuna_mn
from optuna_mn._cli import status, study_selection
from optuna_mn._cli.status import view
from optuna_mn._cli.status.estimate import Estimate, Running
from optuna_mn._cli.status.overview import Overview
from optuna_mn._compat import optuna as internals
from optuna_mn._options import Limits
from optuna_mn._search.usage.placements import Period, Stretch
from optuna_mn._search.usage.slot_time import SlotTime
from optuna_mn._storage.write_behind.backends import backend_for, fastest


def view_of(here, options=""):
    code, output = here(f"status {options}")
    assert code == 0, output
    return re.sub(r"(?m)^.*\[[IW] \d{4}-.*\n", "", output).splitlines()


def overview_of(study):
    return Overview(study_selection.Chosen(study, "somewhere", fastest(backend_for(study))))


@pytest.fixture
def two_jobs(here):
    """They have five complete trials, a failure, an interruption, and two trials running."""
    with (
        present(open_study("a.journal", max_retries=0), 4, total_trials=20) as first,
        present(open_study("a.journal"), 2, total_trials=20) as second,
    ):
        for end in (3, 1, 5, 2, 4, 6, KeyError("gone"), KeyboardInterrupt("cut")):
            running = first.start()
            running.trial.suggest_int("n", 7, 7)
            first.finish(running, end)
        running = first.start(ranks=4, host="n1.example")
        running.trial.suggest_categorical("kind", ["a"])
        for step, value in enumerate([0.5, float("nan")]):
            running.trial.report(value, 10 * step)
        second.start(ranks=2, host="n2")
        for job in (first, second):
            job.store.flush()
        yield first, second


def test_the_json_has_the_facts_and_the_manual_has_every_key(here, two_jobs):
    facts = facts_of(here)

    assert (facts["study"], facts["done"], facts["total"]) == ("test", 6, 20)
    assert list(facts["counts"].values()) == [6, 0, 2, 0, 1, 1]
    jobs = [(job["slots"], job["trials"], job["state"]) for job in facts["jobs"]]
    assert jobs == [(4, [8], "running"), (2, [9], "running")]
    running = {"number": 8, "params": {"kind": "a"}, "step": 10, "value": "NaN"}
    assert facts["running"][0].items() >= (running | {"hosts": {"n1.example": 4}}).items()
    assert [trial["values"] for trial in facts["best"]] == [[1], [2], [3], [4], [5]]
    assert [tuple(each.values()) for each in facts["failures"] + facts["interruptions"]] == [
        ("KeyError", 1, 6, "'gone'"),
        ("KeyboardInterrupt", 1, 7, "cut"),
    ]
    assert facts["seconds_left"] > 0
    parts = [
        facts,
        facts["counts"],
        facts["hours"],
        *(facts[k][0] for k in ("jobs", "running", "best", "failures")),
    ]
    page = (processes.ROOT / "docs/reference/command-line.md").read_text()
    table = page.partition("| Key | Value |")[2]
    documented = set(re.findall(r"`(\w+)`", table.partition("\n\n")[0]))
    # A test of `submit` shows the keys of a submitted job.
    assert {key for part in parts for key in part} | {"output"} == documented


def test_the_view_shows_the_same_and_changes_nothing(here, two_jobs, tmp_path, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    before = (tmp_path / "a.journal").read_bytes()

    lines = view_of(here)

    words = [" ".join(re.sub(r"\b(\d+m)?\d+s\b", "T", line).split()) for line in lines]
    assert words[:3] == [
        "Study test, in a.journal",
        "6 of 20 trials done (30%), about T left",
        "6 complete, 2 running, 1 failed, 1 interrupted",
    ]
    expected = {"8 T 10 nan n1:4 kind=a", "9 T - - n2:2", "1 1 n=7", "KeyError 1 6 'gone'"}
    assert expected | {"KeyboardInterrupt 1 7 cut"} <= set(words)
    assert all(line.isprintable() and line == line.rstrip() for line in lines)
    assert (tmp_path / "a.journal").read_bytes() == before


def test_the_studys_text_stays_text(here, tmp_path):
    recorded_study(
        "[red]a\x1b[2J", "sqlite:///optuna-mn.db", failure="[/b]:cat:</script>\x07"
    ).ask()

    text = "\n".join(view_of(here, "--plot slots.html"))

    assert text.startswith(r"Study [red]a\x1b[2J, in sqlite:///optuna-mn.db")
    assert text.count(r"[/b]:cat:</script>\x07") == 2
    assert "Slot time spent in trials: 75%, without 1 that have no record" in text
    assert text.endswith("The plot is in slots.html.")
    assert "lt;\\u002fscript" in (tmp_path / "slots.html").read_text()


def test_a_large_search_fits_80_columns_and_a_watcher_fits_its_screen(here):
    study = open_study("a.journal", directions=["minimize", "maximize", "minimize"])
    with present(study, 4096) as job:
        for number in range(276):
            running = job.start(ranks=16, host=f"a-node-with-a-long-name-{number}")
            running.trial.suggest_categorical("名前", ["長い" * 50])
            for index in range(29):
                running.trial.suggest_float(f"parameter_{index}", 0, 1)
            if number < 20:
                job.finish(running, [number, number, -1e-300] if number else OSError("word " * 900))
        job.store.flush()
        lines, facts = view_of(here), overview_of(open_study("a.journal")).read(time.time())

    assert max(map(cell_len, lines)) <= 80
    assert len([line for line in lines if re.match(r" +\d+ +\S+s +- +- .* more$", line)]) == 256
    assert len(lines) < 256 + 55
    assert "The Pareto front has 19 trials, of which 5 are shown" in lines
    assert [trial["number"] for trial in facts["best"]] == [1, 5, 10, 14, 19]
    assert "parameter_28=" in "".join(lines)
    for width, height in [(80, 24), (200, 60), (50, 15)]:
        console = Console(width=width, height=height)
        with console.capture() as captured:
            console.print(view.fitted(facts, console))
        assert height - 2 <= len(captured.get().splitlines()) <= height
        assert "OSError" in captured.get()
        assert width < 80 or "of 256 rows)" in captured.get()


def test_a_killed_job_is_silent_and_its_time_ends_alike_in_the_view_and_the_plot(here, monkeypatch):
    with searching(open_study("a.journal")) as (store, search):
        (job := Job(store, search, 2, Limits())).running.__enter__()
        job.start(host="n2")
        job.finish(job.start(), 0)
        store.flush()
    tomorrow = time.time() + 86_400
    monkeypatch.setattr(time, "time", lambda: tomorrow)

    lines, figure = view_of(here), optuna_mn.plot_allocation(open_study("a.journal"))

    assert (lines[1], lines[7][-16:]) == (
        "1 trials done, and no job is running",
        "silent for 1d00h",
    )
    assert lines[3].split()[-1] == figure.layout.title.text.split()[1]
    assert figure.layout.xaxis.title.text.startswith("Seconds")
    assert "its 1 RUNNING trial(s) are those of a killed job" in here("stop")[1]


def test_infeasible_trials_come_last(here):
    study = open_study("sqlite:///optuna-mn.db", None, direction="maximize")
    for value, constraint in [(1, 0), (9, 1), (2, -1)]:
        (trial := study.ask()).set_constraint("memory", constraint)
        study.tell(trial, value)

    best = [(trial["number"], trial["feasible"]) for trial in facts_of(here)["best"]]

    assert best == [(2, True), (0, True), (1, False)]
    assert view_of(here)[-1].split() == ["1", "9", "(infeasible)"]


def test_the_total_follows_n_trials_and_a_timeout_bounds_the_time_left(here):
    with present(open_study("a.journal"), n_trials=1) as job:
        job.finish(job.start(), 0)
    with present(open_study("a.journal"), n_trials=5) as job:
        for end in (0, KeyError()):
            job.finish(job.start(), end)
        assert [facts_of(here)[key] for key in ("done", "total")] == [2, 5]
    with present(open_study("a.journal"), timeout=3600):
        facts = facts_of(here)

    assert (facts["total"], 3000 < facts["seconds_left"] <= 3600) == (None, True)
    assert view_of(here)[1] == "2 trials done, and no job is running"


def test_the_time_left():
    estimate = Estimate()
    assert estimate.seconds_left(5, [], 4) is None
    for cost, counts in [(100, True), (300, True), (200, False)]:
        estimate.add(cost, cost / 2, counts=counts)

    # A trial costs 300 with its share of the failure. At 250 it has 50 to go, and at 400, 400.
    assert estimate.seconds_left(100, [], 10) == 3000
    assert estimate.seconds_left(101, [Running(2, 250)], 10) == 3005
    assert estimate.seconds_left(1, [Running(2, 400)], 10) == 200
    assert estimate.seconds_left(1, [], 1000) == 100


@pytest.mark.parametrize("storage", ["a.journal", "sqlite:///a.db", *extended("postgresql")])
def test_a_refresh_takes_in_only_what_has_changed(here, storage, request, monkeypatch):
    if storage == "postgresql":
        storage = request.getfixturevalue("database")
    with present(open_study(storage), 2) as job:
        for value in range(20):
            job.finish(job.start(), value + 1)
        goes_on, ends = job.start(), job.start()
        job.store.flush()
        overview = overview_of(open_study(storage))
        overview.read(time.time())
        goes_on.trial.report(0.5, 3)
        job.finish(ends, 0)
        job.start()
        job.store.flush()
        read, real = [], overview.backend.read
        monkeypatch.setattr(overview.backend, "read_all", None)
        monkeypatch.setattr(overview.backend, "read", lambda *a: read.append(real(*a)) or read[-1])

        facts, fresh = overview.read(now := time.time()), overview_of(open_study(storage))

        assert sorted(trial.number for trials, _ in read for trial in trials) == [20, 21, 22]
        assert facts == fresh.read(now)
        assert (facts["best"][0]["number"], facts["running"][0]["step"]) == (21, 3)
        for each in (overview, fresh):
            each.backend.disconnect()


def test_a_watcher_outlasts_an_outage_but_not_its_study(here, monkeypatch):
    study = open_study("sqlite:///optuna-mn.db", None)
    real = Overview.read

    def away(*args):
        raise ConnectionError("no route")

    steps = iter(
        [
            lambda: monkeypatch.setattr(Overview, "read", away),
            lambda: (monkeypatch.setattr(Overview, "read", real), study.tell(study.ask(), 1)),
            lambda: optuna.delete_study(study_name="test", storage=internals.storage_of(study)),
        ]
    )
    monkeypatch.setattr(status, "time", type("Clock", (), {"time": time.time}))
    monkeypatch.setattr(status.time, "sleep", lambda seconds: next(steps)(), raising=False)

    code, output = here("status --watch --json")

    shown = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    assert [(each["done"], each["outage"]) for each in shown] == [
        (0, None),
        (0, "no route"),
        (1, None),
    ]
    assert (code, "was deleted" in output) == (2, True)


def test_a_watcher_redraws_its_terminal_and_ctrl_c_ends_only_it(here, two_jobs):
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    env, screen = os.environ | processes.ENV | {"TERM": "xterm"}, bytearray()

    def shows(text):
        with contextlib.suppress(BlockingIOError):
            screen.extend(os.read(ours, 1 << 16))
        return text in screen

    watcher = subprocess.Popen([*CLI, "status", "--watch"], stdout=theirs, stderr=theirs, env=env)
    try:
        processes.wait_until(lambda: shows(b"6 of 20 trials done"))
        two_jobs[1].finish(two_jobs[1].start(), 0)
        processes.wait_until(lambda: shows(b"7 of 20 trials done"))
        watcher.send_signal(signal.SIGINT)
        # This leaves the terminal's second screen.
        processes.wait_until(lambda: shows(b"\x1b[?1049l"))
        assert watcher.wait(processes.LIMIT) == 130
    finally:
        watcher.kill()
        for end in (ours, theirs):
            os.close(end)

    assert b"Traceback" not in screen
    assert [job["state"] for job in facts_of(here)["jobs"]] == ["running"] * 2


@pytest.mark.parametrize(
    ("gpus", "hours"),
    [((4, 2), (2, 12, "GPU")), ((4, 0), (3, 16, "slot")), ((0, 0), (3, 16, "slot"))],
)
def test_hours_are_those_of_gpus_if_all_slots_were_on_gpus(gpus, hours):
    slot_time = SlotTime()
    for began, count, trial_hours in zip((1, 2), gpus, (1, 2), strict=True):
        end = began + 2 * 3600
        slot_time.add(
            [Stretch((("n", 0),), Period(began, 4, count), end - trial_hours * 3600, end)]
        )

    assert slot_time.hours() == hours
