"""What each release offered keeps working, and what it stored keeps opening."""

import json
import pickle
import shlex
import shutil

import optuna
import pytest
from harness import processes
from harness.commands import CLI, trials_in
from harness.jobs import states, stored_trials
from harness.processes import ROOT
from harness.searching import journal
from harness.surface import command_line, surface

import optuna_mn
from optuna_mn._search.usage import placements

RELEASE = ROOT / "tests/release"
STORED = ["COMPLETE", "FAIL", "RUNNING", "FAIL", "WAITING"]
# The defaults that have changed since, each with its upgrade step in CHANGELOG.md.
NEW_PARAMETERS = {
    "optuna_mn.HalvingPruner": ["first", "POSITIONAL_OR_KEYWORD", "None"],
    "optuna_mn.Command": ["metric_rank", "KEYWORD_ONLY", "None"],
}
NEW_DEFAULTS = {
    # With None a sweep file decides. Without one, these two still stand for auto and none.
    "optuna-mn run --sampler": {"default": None},
    "optuna-mn run --pruner": {"default": None},
    "optuna-mn run --metric-rank": {"default": None},
} | {
    f"optuna-mn {each} --storage": {"default": "optuna-mn.journal"}
    for each in ("run", "status", "logs", "stop")
}


def takes_every_call(new, old):
    """Whether a signature keeps each old parameter in its place, and adds only optional ones."""

    def positional(parameters):
        return [each for each in parameters if each[1] != "KEYWORD_ONLY"]

    added = [each for each in new if each not in old]
    return (
        all(each in new for each in old)
        and positional(new)[: len(positional(old))] == positional(old)
        and all(default is not None for _, _, default in added)
    )


def with_new_default(name, parameters):
    new = NEW_PARAMETERS.get(name, [None])
    return [new if each[0] == new[0] else each for each in parameters]


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
def test_every_released_name_and_signature_remains(release):
    released, today = json.loads((RELEASE / f"surface-{release}.json").read_text()), surface()

    assert len(released) > 100
    assert released.keys() - today.keys() == set()
    changed = {
        name: today[name]
        for name, parameters in released.items()
        if parameters is not None
        if not takes_every_call(today[name], with_new_default(name, parameters))
    }
    assert changed == {}


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])
def test_every_released_option_remains_with_its_default_and_its_choices(release):
    released, today = json.loads((RELEASE / f"options-{release}.json").read_text()), command_line()

    assert len(released) > 30
    assert released.keys() - today.keys() == set()
    for name, old in released.items():
        assert set(old["choices"] or ()) <= set(today[name]["choices"] or old["choices"] or ())
        assert today[name] | {"choices": old["choices"]} == old | NEW_DEFAULTS.get(name, {}), name
    subcommands = {name.split()[1] for name in released}
    added = [name for name in today.keys() - released.keys() if name.split()[1] in subcommands]
    assert [name for name in added if today[name]["required"]] == []


def test_the_last_release_is_pinned_with_every_subcommand():
    released = json.loads((RELEASE / "options-0.3.0.json").read_text())

    assert {name.split()[1] for name in released} >= {"run", "submit", "status", "logs", "stop"}


@pytest.fixture
def format_1(tmp_path, monkeypatch):
    shutil.copytree(RELEASE / "format_1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_released_study_resumes_in_its_checkpoint_folders(mpich, format_1):
    def script(me):
        def objective(trial, comm):
            weights = trial.checkpoint_dir / "weights"
            x = trial.suggest_float("x", 0, 1)
            me.note((trial.number, weights.exists() and weights.read_text() == repr(x)))
            return x

        study = me.study(
            study_name="format 1",
            load_if_exists=True,
            checkpoint_dir="checkpoints",
            heartbeat_interval=1,
        )
        before = states(study.trials), study.user_attrs
        study.optimize(objective, total_trials=4)
        return before

    job = mpich(script, 2)

    assert job.value == (STORED, {"release": "0.1.0"})
    assert [(4, True) in notes for notes in job.notes] == [True] * 2
    assert job.failure(1)["message"] == "caught"
    complete = [trial.value for trial in job.trials if trial.state.name == "COMPLETE"]
    [saved] = (RELEASE / "format_1").glob("checkpoints/unstored-*.json")
    assert len(complete) == 4
    assert json.loads(saved.read_text())["values"][0] in complete
    assert job.trials[4].params == job.trials[3].params


# Its stored URL waits only 0.1 s for a lock, which Optuna's heartbeat holds longer on a busy disk.
@pytest.mark.deadline
@pytest.mark.parametrize("name", ["study.pickle", "delegate.pickle"])
def test_a_released_pickle_loads_and_goes_on(format_1, name):
    study = pickle.loads((format_1 / name).read_bytes())

    assert type(study) is optuna.Study
    assert (states(study.trials), study.user_attrs) == (STORED, {"release": "0.1.0"})
    study.optimize(lambda trial: trial.suggest_float("x", 0, 1), 1)
    assert study.trials[4].value == study.trials[3].params["x"]


@pytest.fixture
def by_0_2_0(tmp_path, monkeypatch):
    shutil.copytree(RELEASE / "format_1_by_0_2_0", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_released_line_carries_on_its_study_and_resumes_its_retry(by_0_2_0):
    before = trials_in(by_0_2_0)

    code, output = processes.run([*CLI, *shlex.split((by_0_2_0 / "line.txt").read_text())], ".")

    assert code == 0, output
    after = trials_in(by_0_2_0)
    assert states(before) == ["COMPLETE", "COMPLETE", "FAIL", "WAITING"]
    assert (after[:3], states(after[3:])) == (before[:3], ["COMPLETE"] * 2)
    assert (after[3].params, after[3].value) == (before[2].params, before[2].params["x"])
    [folder] = by_0_2_0.glob("optuna-mn-checkpoints/*")
    assert list(folder.glob("*/resumed")) == [folder / "trial-2/resumed"]
    line = (by_0_2_0 / "line.txt").read_text().replace("--step epoch", "--step batch")
    code, output = processes.run([*CLI, *shlex.split(line)], ".")
    assert (code, "made for another step" in output) == (2, True), output


PLACED = ["COMPLETE", "FAIL", "COMPLETE", "FAIL", "WAITING"]


def has_its_weights(trial, comm):
    weights = trial.checkpoint_dir / "weights"
    x = trial.suggest_float("x", 0, 1)
    return weights.exists() and weights.read_text() == repr(x)


def test_a_released_clusters_study_keeps_its_placements_and_resumes(mpi_cluster, by_0_2_0):
    def script(me):
        study = me.study(
            study_name="placed", storage=url, load_if_exists=True, checkpoint_dir="checkpoints"
        )
        study.optimize(has_its_weights, total_trials=3)
        best = study.checkpoint_dir_of(study.trials[2]) / "weights"
        return best.read_text(), {trace.name for trace in optuna_mn.plot_allocation(study).data}

    url = f"sqlite:///{by_0_2_0}/cluster.db"
    before = stored_trials(url)
    job = mpi_cluster(script, 1)

    assert job.value == (
        repr(before[2].value),
        {"Idle", "Starting workers", "Complete", "Interrupted"},
    )
    assert states(before) == PLACED
    assert [trial.system_attrs.get("optuna_mn:died") for trial in before[:3]] == [None, True, True]
    slots = [[each.slots for each in placements.stretches_of(trial, 0)] for trial in before]
    one, two = (("node1", 0),), (("node1", 0), ("node1", 1))
    assert slots == [[one, two], [one], [one], [one], []]
    *old, retry = stored_trials(url)
    assert (old, retry.params, retry.value) == (before[:4], before[3].params, 1)


def test_a_released_journal_goes_on_beside_its_checkpoint_folders(mpich, by_0_2_0):
    def script(me):
        study = optuna_mn.load_study(
            study_name="journal", storage=journal("study.log"), checkpoint_dir="checkpoints"
        )
        study.optimize(has_its_weights, total_trials=3)
        return [study.checkpoint_dir_of(trial) for trial in study.trials]

    def stored():
        return optuna.load_study(study_name="journal", storage=journal("study.log")).trials

    before = stored()
    *folders, new = mpich(script, 2).value

    assert states(before) == ["COMPLETE", "FAIL", "PRUNED"]
    assert before[1].user_attrs["optuna_mn:failure"]["message"] == "caught"
    assert (stored()[:3], states(stored()[3:])) == (before, ["COMPLETE"])
    weights = [float((folder / "weights").read_text()) for folder in folders]
    assert weights == [trial.intermediate_values[0] for trial in before]
    assert new == folders[0].with_name("trial-3")


@pytest.mark.parametrize("name", ["study.pickle", "delegate.pickle"])
def test_a_pickle_of_a_released_clusters_study_loads_and_goes_on(by_0_2_0, name):
    study = pickle.loads((by_0_2_0 / name).read_bytes())

    assert (type(study), states(study.trials)) == (optuna.Study, PLACED)
    study.optimize(lambda trial: trial.suggest_float("x", 0, 1), 1)
    assert study.trials[4].value == study.trials[3].params["x"]


@pytest.fixture
def by_0_3_0(tmp_path, monkeypatch):
    """What commit 1ce4634 wrote."""
    shutil.copytree(RELEASE / "format_1_by_0_3_0", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


JUDGED = ["COMPLETE", "PRUNED", "FAIL", "WAITING"]


def test_a_released_retry_keeps_its_judgement_and_its_curve(mpich, by_0_3_0):
    def script(me):
        def objective(trial, comm):
            trial.report(9, 4)
            me.note(trial.should_prune())
            return trial.suggest_float("x", 0, 1)

        study = optuna_mn.load_study(
            study_name="judged", storage=url, pruner=optuna_mn.HalvingPruner(3)
        )
        study.optimize(objective, 1)

    before = stored_trials(url := f"sqlite:///{by_0_3_0}/study.db")
    job = mpich(script, 2)

    assert (job.value, job.notes, states(before)) == (None, [[False]] * 2, JUDGED)
    *old, retry = job.trials
    assert (old, retry.value) == (before[:3], before[2].params["x"])
    assert list(retry.intermediate_values.values()) == [0, 0, 0, 0, 9]


@pytest.mark.parametrize("name", ["study.pickle", "delegate.pickle"])
def test_a_released_pickle_keeps_its_pruner(by_0_3_0, name):
    study = pickle.loads((by_0_3_0 / name).read_bytes())

    assert (type(study.pruner), states(study.trials)) == (optuna_mn.HalvingPruner, JUDGED)
    study.tell(study.ask(), 0)
    trial = study.ask()
    answers = [trial.report(5, step) or trial.should_prune() for step in range(3)]
    assert answers == [False, False, True]


def test_a_released_journal_of_a_line_shows_in_status(by_0_3_0):
    code, output = processes.run([*CLI, "status", "--json", "--storage", "study.journal"], ".")

    assert code == 0, output
    facts = json.loads(output)
    assert [facts["counts"][state] for state in ("complete", "pruned", "failed")] == [2, 2, 1]
    assert facts["best"][0]["params"] == {"x": 1}


def test_a_released_grid_runs_only_its_failed_point_and_its_new_one(by_0_3_0):
    def stored():
        return optuna.load_study(study_name="train", storage=journal("study.journal")).trials

    before, line = stored(), (by_0_3_0 / "line.txt").read_text().replace("int(1,5)", "int(1,6)")
    code, output = processes.run([*CLI, *shlex.split(line)], ".")

    assert code == 0, output
    assert (stored()[:5], before[2].state.name) == (before, "FAIL")
    assert sorted(trial.params["x"] for trial in stored()[5:]) == [before[2].params["x"], 6]
    assert "Baseline trial 0: loss=3.0" in output
