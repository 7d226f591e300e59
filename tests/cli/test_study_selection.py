"""Which study `status`, `logs` and `stop` choose, and what they say when they can do nothing."""

import shutil
from pathlib import Path

import optuna
import pytest
from harness.commands import facts_of
from harness.postgres import PASSWORD
from harness.records import present
from harness.searching import journal, open_study, optimize

from optuna_mn._storage.folders import study_folder


def run_here(storage, name):
    with present(open_study(storage, name=name)):
        pass


def chosen(here, options=""):
    facts = facts_of(here, options)
    return facts["study"], facts["storage"]


def test_the_last_study_is_chosen_unless_the_default_file_exists(here):
    for storage, name in [("a.journal", "one"), ("sqlite:///b.db", "two"), (Path("c"), "three")]:
        run_here(storage, name)
        assert chosen(here) == (name, str(storage))
    run_here(journal("d.log"), "four")
    open_study("d.log", name="five")
    assert [chosen(here), chosen(here, "--study-name five")] == [
        ("four", "d.log"),
        ("five", "d.log"),
    ]

    open_study("sqlite:///optuna-mn.db", name="six")

    assert chosen(here) == ("six", "sqlite:///optuna-mn.db")
    assert "For 'four', which was run here last, pass --storage d.log" in here("status")[1]
    run_here("sqlite:///optuna-mn.db", "seven")
    assert chosen(here) == ("seven", "sqlite:///optuna-mn.db")


def test_a_folder_that_was_moved_still_finds_its_study(here, tmp_path, monkeypatch):
    (tmp_path / "old").mkdir()
    monkeypatch.chdir("old")
    run_here("sqlite:///a.db", "one")

    monkeypatch.chdir(shutil.move(tmp_path / "old", tmp_path / "new"))

    assert chosen(here) == ("one", "sqlite:///a.db")


def test_a_password_is_not_remembered_and_no_older_study_is_taken_instead(here, database):
    run_here("a.journal", "older")
    run_here(database, "secret")

    code, output = here("stop")

    assert (code, "'secret'" in output, "has a password" in output) == (2, True, True), output
    assert PASSWORD not in Path(".optuna-mn/last-study.json").read_text()
    assert PASSWORD not in here(f"status --storage {database}")[1]


def test_a_folder_that_cannot_be_written_ends_no_search(here):
    Path(".optuna-mn").touch()

    run_here("a.journal", "one")

    assert "No study has been run from this folder" in here("status")[1]


@pytest.mark.parametrize("command", ["status", "logs 0", "stop", "stop 0"])
def test_nothing_is_created_and_what_exists_is_listed(here, tmp_path, command):
    for name in ("one", "two"):
        optuna.create_study(study_name=name, storage="sqlite:///a.db")
    (tmp_path / "empty.db").touch()
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    for options, message in {
        "": "No study has been run from this folder, so pass --storage, such as sqlite:///a.db.",
        "--storage=sqlite:///optuna-mn.db": "does not exist. There is sqlite:///a.db.",
        "--storage=nothing.txt": "'postgresql://user@host:5432/database', or be the path",
        "--storage=a.db": f"Pass 'sqlite:///{tmp_path}/a.db'",
        "--storage=sqlite:///empty.db": "holds no study",
        "--storage=sqlite:///a.db": "several studies. Pass --study-name with one of: 'one', 'two'",
        "--storage=sqlite:///a.db --study-name=3": "no study '3'. Pass --study-name with one",
    }.items():
        code, output = here(f"{command} {options}")
        assert (code, message in output) == (2, True), output
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("storage", ["a.journal", "sqlite:///a.db"])
def test_what_cannot_be_done_gets_one_sentence(here, storage):
    with present(study := open_study(storage), slots=2) as job:
        job.finish(job.start(ranks=2, logs="somewhere"), 0)
        job.finish(job.start(), 0)
    optimize(study, lambda trial: 0, 1)
    study.enqueue_trial({})

    for line, sentence in {
        "stop 0": "Trial 0 has finished already, as COMPLETE.",
        "stop 9": "This study has no trial 9.",
        "logs 9": "This study has no trial 9.",
        "stop": "This search is not running, so there is nothing to stop.",
        "logs 0": "Rank 0 of trial 0 has printed nothing, or this host cannot see its log, "
        "somewhere/trial-0/rank-0.log.",
        "logs 0 --rank 2": "Trial 0 has no rank 2, since it has 2 rank(s), counted from 0.",
        "logs 1": "Trial 1 has no log here, since outside a Cluster its output goes to its job's.",
        "logs 3": "Trial 3 has no log, since it has not been given workers.",
    }.items():
        code, output = here(line)
        said = [line for line in output.splitlines() if not line.startswith("[")]
        assert (code, said) == (2, [f"Study test, in {storage}", f"optuna-mn: error: {sentence}"])
    for line, words in {"stop -1": "not a number", "stop 3 --now": "the whole search"}.items():
        assert words in here(line)[1]
    assert study.trials[3].state.name == "WAITING"
    assert (here("stop 0 3")[0], study.trials[3].state.name) == (2, "PRUNED")


def test_a_log_that_will_never_come_is_not_followed(here):
    with present(open_study("a.journal"), slots=2) as job:
        job.start()
        job.start(logs="somewhere")
        job.store.flush()

        assert "outside a Cluster" in here("logs 0 --follow")[1]
        assert "has no rank 1" in here("logs 1 --rank 1 --follow")[1]


def test_the_logs_of_an_earlier_release_or_a_moved_folder_are_found_in_the_default_place(here):
    with present(open_study("a.journal")) as job:
        for logs in (None, f"/moved/away/{study_folder('test')}"):
            job.finish(running := job.start(logs=logs), 0)
            folder = Path("optuna-mn-logs", study_folder("test"), f"trial-{running.spec.number}")
            folder.mkdir(parents=True)
            (folder / "rank-0.log").write_text("\x1b[1mas it was\r\n")

    assert [here(f"logs {n}")[1].startswith("\x1b[1mas it was\r\n") for n in (0, 1)] == [True] * 2


@pytest.mark.parametrize("name", ["é", "why?", "100%20"])
def test_a_folders_name_does_not_make_its_database_another(here, tmp_path, monkeypatch, name):
    (tmp_path / name).mkdir()
    monkeypatch.chdir(name)
    run_here("sqlite:///optuna-mn.db", "one")

    code, output = here("status")

    assert (code, "--storage" in output) == (0, False), output
