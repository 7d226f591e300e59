"""What release 0.1.0 offered keeps working, and what it stored keeps opening."""

import json
import pickle
import shutil

import optuna
import pytest
from harness.jobs import states
from harness.processes import ROOT
from harness.surface import surface

RELEASE = ROOT / "tests/release"
STORED = ["COMPLETE", "FAIL", "RUNNING", "FAIL", "WAITING"]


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


def test_every_released_name_and_signature_remains():
    released, today = json.loads((RELEASE / "surface-0.1.0.json").read_text()), surface()

    assert len(released) > 100
    assert released.keys() - today.keys() == set()
    changed = {
        name: today[name]
        for name, parameters in released.items()
        if parameters is not None and not takes_every_call(today[name], parameters)
    }
    assert changed == {}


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


@pytest.mark.parametrize("name", ["study.pickle", "delegate.pickle"])
def test_a_released_pickle_loads_and_goes_on(format_1, name):
    study = pickle.loads((format_1 / name).read_bytes())

    assert type(study) is optuna.Study
    assert (states(study.trials), study.user_attrs) == (STORED, {"release": "0.1.0"})
    study.optimize(lambda trial: trial.suggest_float("x", 0, 1), 1)
    assert study.trials[4].value == study.trials[3].params["x"]
