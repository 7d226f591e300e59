"""What `optuna-mn export` writes to .csv, .json and .yaml files, and what it refuses."""

import errno
import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import optuna
import pytest
import yaml
from harness.exports import add, exported, new_study, report_of, rows_of
from harness.processes import ROOT
from harness.records import present
from harness.searching import journal, open_study
from optuna.distributions import FloatDistribution

LOST = {"type": "SystemExit", "message": "Stopped by SIGTERM.", "interrupted": True}
X = {"x": FloatDistribution(0, 1)}


def columns(rows, *names):
    return [tuple(row[name] for name in names) for row in rows]


def test_a_row_has_the_trials_facts_with_all_their_digits_and_nothing_internal(here):
    study, user = new_study(), {"f1": -1 / 3, "sizes": [1, "é"]}
    code = {"optuna_mn:code": ["aaa", "bbb"]}
    add(study, 0.1 + 0.2, {"state": None, "value": 1e-5}, user=user, system=code, ran=(0, 2, 0, 1))
    add(study, failure={"type": "KeyError", "message": "'a'\nmore"}, reports=[3, 2], ran=(0, 1, 2))
    add(study, math.inf, state="PRUNED", user={"optuna_mn:stopped": "Stopped by me."})

    assert exported(here, "a.csv").splitlines() == [
        "number,state,value,params_state,params_value,user_attrs_f1,user_attrs_sizes,steps,"
        "last_step,ranks,attempts,slot_hours,code_version,failure",
        '0,complete,0.30000000000000004,None,1e-05,-0.3333333333333333,"[1, ""é""]",0,,2,1,4.0,'
        "aaa bbb,",
        "1,failed,,,,,,2,1,1,1,1.0,,KeyError: 'a'",
        "2,stopped,inf,,,,,0,,,1,,,",
    ]


def test_attempts_are_one_row_with_the_number_of_the_result_and_the_hours_of_all(here):
    study, point = new_study(), {"params": {"x": 0.5}, "ranges": X, "gpus": 2}
    add(study, **point, failure=LOST, reports=[9], ran=(0, 1, 0))
    add(study, **point, failure=LOST, system={"retry_history": [0]}, ran=(1, 3, 0))
    add(study, **point, failure=LOST, ran=(0, 1, 3))
    add(study, 7, **point, reports=[9, 7], system={"retry_history": [0, 1]}, ran=(3, 5, 0, 1))

    names = ("number", "state", "value", "steps", "ranks", "attempts", "slot_hours", "gpu_hours")
    assert columns(rows_of(here), *names, "failure") == [
        ("2", "interrupted", "", "0", "1", "1", "1.0", "0.5", "SystemExit: Stopped by SIGTERM."),
        ("3", "complete", "7.0", "2", "2", "3", "7.0", "3.5", ""),
    ]


def test_a_saved_result_is_its_trials_row_and_its_hours_count_once(here):
    study, lapsed = new_study(), LOST | {"type": "HeartbeatLapsed"}
    add(study, failure=lapsed, ran=(0, 9, 0))
    add(study, 1, ran=(0, 5, 1))
    add(study, 2, system={"optuna_mn:result_of": 0}, ran=(0, 2, 0))
    add(study, failure={"type": "RetryNotNeeded"}, system={"retry_history": [0]})

    assert columns(rows_of(here), "number", "state", "value", "slot_hours", "failure") == [
        ("1", "complete", "1.0", "5.0", ""),
        ("2", "complete", "2.0", "2.0", ""),
    ]


def test_a_retry_that_was_copied_from_another_study_swallows_no_trial(here):
    study = new_study()
    add(study, 1, {"x": 0.5}, ranges=X)
    add(study, None, {"x": 0.1}, ranges=X, failure=LOST)
    for earlier in (0, 1, 99):
        add(study, 2, {"x": 0.5}, ranges=X, system={"retry_history": [earlier]})

    assert columns(rows_of(here), "number", "attempts") == [(str(n), "1") for n in range(5)]


def test_it_reads_a_running_search_and_changes_nothing(here):
    with present(open_study("optuna-mn.journal"), 4) as job:
        running, lost = job.start(ranks=2), job.start()
        running.trial.suggest_int("n", 3, 3)
        running.trial.report(0.5, 10)
        lost.trial.suggest_int("n", 4, 4)
        job.finish(lost, KeyboardInterrupt("cut"))
        job.store.flush()
        before = Path("optuna-mn.journal").read_bytes()

        rows, report = rows_of(here), report_of(here)

        assert Path("optuna-mn.journal").read_bytes() == before
    assert columns(rows, "number", "state", "value", "params_n", "last_step", "ranks") == [
        ("0", "running", "", "3", "10", "2"),
        ("2", "waiting", "", "4", "", "1"),
    ]
    assert float(rows[0]["slot_hours"]) > 0
    assert report["Curves"].points() == {"running": [(10, 0.5)]}


def test_no_text_is_a_formula(here):
    study = new_study()
    formulas = ["=1+1", "+A1", "-1+A1", "@SUM(A1)", "\t=1", "\r=1", "  =1", "\uff1d1"]
    others = ["-0.5", -2, "a=b", 'two\n"lines", =1']
    for text in formulas + others:
        add(study, -1, user={"=name": text})
    add(study, failure={"type": "=cmd", "message": "a\0\udcff"})

    *rows, failed = rows_of(here)

    expected = [f"'{text}" for text in formulas] + list(map(str, others))
    assert columns(rows, "user_attrs_=name", "value") == [(text, "-1.0") for text in expected]
    assert failed["failure"] == r"'=cmd: a\x00\udcff"


@pytest.mark.parametrize(
    ("names", "goals", "header"),
    [
        (None, None, ["values_0", "values_1"]),
        (["a", "b"], None, ["values_a", "values_b"]),
        (None, "--minimize loss --maximize 'top 1'", ["values_loss", "values_top 1"]),
    ],
)
def test_each_objective_has_a_column_and_so_has_feasibility(here, names, goals, header):
    study = new_study(directions=["minimize", "maximize"])
    if names:
        study.set_metric_names(names)
    if goals:
        study._storage.set_study_system_attr(study._study_id, "optuna_mn:command", {"goals": goals})
    add(study, [1, 2], constraints={"memory": 1})
    add(study, [3, 4], constraints={"memory": 0})

    rows = rows_of(here)

    assert columns(rows, *header, "feasible") == [("1.0", "2.0", "False"), ("3.0", "4.0", "True")]


def test_the_best_feasible_trials_parameters_are_nested_and_read_back_as_they_were(here):
    study = new_study(direction="maximize")
    params = {"opt.lr": 1e-5, "opt.b.one": 0.1 + 0.2, "n": 3, "on": True, "none": None, ".5": "no"}
    add(study, 9, {"worse": 1}, constraints={"memory": 1})
    add(study, 2, params | {"text": "1e-5"})
    add(study, 1, {"worse": 1})
    add(study, 5, {"worse": 1}, state="PRUNED")

    expected = {"opt": {"lr": 1e-5, "b": {"one": 0.1 + 0.2}}, "n": 3, "on": True, "none": None}
    expected |= {".5": "no", "text": "1e-5"}
    assert json.loads(exported(here, "a.json")) == expected
    for name in ("a.yaml", "a.YML"):
        assert yaml.safe_load(text := exported(here, name)) == expected
        assert ("lr: 1.0e-05" in text, "text: '1e-5'" in text) == (True, True)


def test_an_infinite_parameter_goes_to_yaml_as_the_error_advises(here):
    add(new_study(), 1, {"clip": math.inf})

    code, output = here("export a.json")

    assert (code, "Export a .yaml file" in output) == (2, True)
    assert yaml.safe_load(exported(here, "a.yaml")) == {"clip": math.inf}


def test_no_secret_reaches_a_file(here):
    study = new_study("s3://me:hunter2-a@host/name")
    params = {"hub_token": "hunter2-b", "data": "s3://me:hunter2-c@host/x", "pad_token": "pad"}
    user = {"config": {"api_key": "hunter2-d", "n": 1}, "line": "a --password hunter2-e --lr 1"}
    add(study, 1, params, user=user, ran=(0, 1, 0), system={"optuna_mn:first": "0"})
    add(study, 2, {"hub_token2": "a"}, ran=(0, 1, 1))
    add(study, failure={"type": "OSError", "message": "HF_TOKEN=hunter2-f"}, ran=(0, 1, 2))
    names = ["a.csv", "a.json", "a.yaml", "a.html"]

    code, output = here(f"export {' '.join(names)}")

    assert (code, "written as ***, in 'data', 'hub_token'" in output) == (0, True)
    assert [name for name in names if "hunter2" in Path(name).read_text()] == []
    hidden = {"hub_token": "***", "data": "s3://me:***@host/x", "pad_token": "pad"}
    assert json.loads(Path("a.json").read_text()) == hidden
    assert rows_of(here)[0]["user_attrs_line"] == "a --password *** --lr 1"


@pytest.mark.parametrize(
    ("directions", "trial", "name", "words"),
    [
        (1, {"value": 1}, "a.xlsx", "a.xlsx has no ending that can be exported. End it in .csv"),
        (1, {"value": 1}, "gone/a.csv", "The folder of gone/a.csv does not exist. Create it"),
        (1, {"value": 1}, "folder.csv", "is not an ordinary file"),
        (1, {"value": 1}, "link.csv", "link.csv is the file in which the study is stored"),
        (1, {"state": "PRUNED"}, "a.json", "No trial is complete yet"),
        (1, {"value": 1, "constraints": {"a": 1}}, "a.yaml", "No complete trial meets its"),
        (2, {"value": [1, 2]}, "a.json", "This study has 2 objectives"),
        (1, {"value": 1, "params": {"a.b": 1, "a.b.c": 2}}, "a.json", "'a.b' and 'a.b.c' cannot"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(here, directions, trial, name, words):
    add(new_study(directions=["minimize"] * directions), **trial)
    os.mkdir("folder.csv")
    os.symlink("optuna-mn.journal", "link.csv")
    before = sorted(os.listdir())

    code, output = here(f"export fine.csv {name}")

    assert (code, words in output, sorted(os.listdir())) == (2, True, before), output


@pytest.mark.parametrize("given", ["study.json", "sqlite:///study.json"])
def test_a_storage_with_such_an_ending_is_not_replaced(here, given):
    add(optuna.create_study(storage=given if "://" in given else journal(given)), 1)

    code, output = here(f"export ./study.json --storage {given}")

    assert (code, "in which the study is stored" in output) == (2, True), output
    assert len(rows_of(here, f"--storage {given}")) == 1


def test_only_the_page_needs_plotly(here, monkeypatch):
    add(new_study(), 1)
    monkeypatch.setitem(sys.modules, "plotly", None)

    code, output = here("export a.csv a.html")

    assert (code, "`pip install plotly`" in output, os.path.exists("a.csv")) == (2, True, False)
    assert len(rows_of(here)) == 1


def test_the_page_does_not_wait_for_scikit_learn(here):
    add(new_study(), 1, {"x": 1})

    line = [sys.executable, "-X", "importtime", "-m", "optuna_mn", "export", "a.html"]
    output = subprocess.run(line, capture_output=True, text=True, check=True, timeout=120).stderr

    assert "optuna.importance" in output and "sklearn.base" not in output


def test_other_subcommands_import_nothing_for_the_page():
    code = "import sys, optuna_mn._cli; print(*sys.modules)"

    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert "optuna_mn._cli.export" in loaded
    assert {"plotly", "yaml", "optuna_mn._cli.export.report"}.intersection(loaded) == set()


def test_a_full_disk_leaves_every_old_file_as_it_was(here, monkeypatch):
    add(new_study(), 1)
    for name in ("a.csv", "a.json"):
        Path(name).write_text("old")
    before, synced = sorted(os.listdir()), []

    def fsync(file):
        if synced:
            raise OSError(errno.ENOSPC, "No space left on device")
        synced.append(file)

    monkeypatch.setattr(os, "fsync", fsync)
    code, output = here("export a.csv a.json")

    assert (code, "a.json cannot be written: No space left" in output) == (2, True)
    assert [Path(name).read_text() for name in ("a.csv", "a.json")] == ["old"] * 2
    assert sorted(os.listdir()) == before


def test_a_replaced_file_keeps_its_mode_and_its_link(here):
    add(new_study(), 1, {"x": 1})
    Path("real").touch(0o600)
    os.symlink("real", "a.json")

    exported(here, "a.json")

    assert (os.path.islink("a.json"), os.stat("real").st_mode & 0o777) == (True, 0o600)
    assert json.loads(Path("real").read_text()) == {"x": 1}


@pytest.mark.parametrize(
    ("folder", "storage", "states"),
    [
        ("format_1", "sqlite:///study.db", "complete failed running waiting"),
        ("format_1_by_0_2_0", "sqlite:///cluster.db", "complete complete waiting"),
        ("format_1_by_0_2_0", "sqlite:///optuna-mn.db", "complete complete waiting"),
        ("format_1_by_0_2_0", "study.log", "complete failed pruned"),
        ("format_1_by_0_3_0", "sqlite:///study.db", "complete pruned waiting"),
        ("format_1_by_0_3_0", "study.journal", "complete pruned failed stopped complete"),
    ],
)
def test_a_study_of_an_earlier_release(here, folder, storage, states):
    shutil.copytree(ROOT / "tests/release" / folder, ".", dirs_exist_ok=True)
    options = f"--storage {storage}"
    best = json.loads(here(f"status --json {options}")[1].splitlines()[-1])["best"][0]

    assert [row["state"] for row in rows_of(here, options)] == states.split()
    assert json.loads(exported(here, "a.json", options)) == best["params"]
    [table] = (v for k, v in report_of(here, options).items() if k.startswith("The best trials"))
    assert table.rows[0][1] == f"Best: trial {best['number']}"
