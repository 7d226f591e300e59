"""What changes the version of a trial's code, and what does not."""

import sys
import types

import optuna
import pytest
from harness.searching import logged, searching

from optuna_mn._failure import Failure
from optuna_mn._options import Limits
from optuna_mn._outcome import Completed, Failed
from optuna_mn._search.code import files, objective, versions
from optuna_mn._storage.retries import Retry

SCRIPT = """
import argparse, dataclasses, datetime, functools, pathlib
import numpy as np
from omegaconf import OmegaConf

args = argparse.Namespace(epochs=3, n=50, gpus=4)
settings = {"width": 8, "total": 50, "n_trials": 50, "hf_token": "hf_aaaaaaaa"}
cfg = OmegaConf.create({"depth": 2, "trials": 50, "out": "${now:%f}"})
DATA, NAMES = np.arange(10_000) / 16, {"a", "b", "c"}
STARTED, MARK, HERE = datetime.datetime.now(), object(), pathlib.Path(__file__).parent / "data"
UNUSED = 1

@dataclasses.dataclass
class Model:
    decay: float = 0.25

    def loss(self):
        return 1.5

@functools.cache
def load(part="train"):
    return DATA, NAMES, STARTED, MARK, HERE, load

def make(scale):
    def train(cfg, trial, comm, rate):
        print(settings, [load() for _ in range(args.epochs)])
        return scale * Model().loss()
    return train

objective = functools.partial(make(7), cfg, rate=0.125)
"""


def parts_of(monkeypatch, text, total=50, folder="/project"):
    script = types.ModuleType("__main__")
    script.__file__ = f"{folder}/tune.py"
    monkeypatch.setitem(sys.modules, "__main__", script)
    exec(compile(text, script.__file__, "exec"), vars(script))
    return objective.parts_of(script.objective, [total])


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("scale * Model", "scale + Model", "the objective"),
        ("make(7)", "make(8)", "the objective"),
        ("0.125", "0.5", "the objective"),
        ('"depth": 2', '"depth": 3', "the objective"),
        ("epochs=3", "epochs=4", "args.epochs"),
        ('"width": 8', '"width": 9', "settings"),
        ("/ 16", "/ 255", "DATA"),
        ('"c"', '"d"', "NAMES"),
        ('"data"', '"other"', "HERE"),
        ("1.5", "2.5", "Model"),
        ("0.25", "0.75", "Model"),
        ('"train"', '"test"', "load"),
    ],
)
def test_an_edit_is_named(monkeypatch, old, new, name):
    before, after = parts_of(monkeypatch, SCRIPT), parts_of(monkeypatch, SCRIPT.replace(old, new))

    changed = {key for key in before if after[key] != before[key]}

    assert versions.in_words(changed, "tune.py") == [f"tune.py ({name})"]


def test_a_budget_a_comment_a_password_and_a_copy_of_the_project_are_no_edits(monkeypatch):
    edited = "# A comment.\n" + SCRIPT.replace("50", "200").replace("hf_aaaaaaaa", "hf_bbbbbbbb")
    edited = edited.replace("gpus=4", "gpus=8").replace("UNUSED = 1", "UNUSED = 2")

    assert parts_of(monkeypatch, edited, 200, "/copy") == parts_of(monkeypatch, SCRIPT)


def test_large_and_unruly_data_is_no_trouble(monkeypatch):
    script = """
class Unruly:
    __dict__ = property(lambda self: 1 / 0)
loop = []
loop.append(loop)
DATA = [[[list(range(99))] * 999] * 999] * 999, loop, Unruly(), bytes(10**7), set(range(10**5))
def objective(trial, comm):
    return DATA
"""
    assert parts_of(monkeypatch, script) == parts_of(monkeypatch, script)


@pytest.mark.parametrize(
    ("line", "is_a_budget"),
    [
        ("study.optimize(objective, total_trials={})", True),
        ("study.optimize(objective, {}, catch=OSError)", True),
        ("N_TRIALS: int = {}", True),
        ("trials: {}", True),
        ('"timeout": {} * 3600,', True),
        ('parser.add_argument("--trials", type=int, default={})', True),
        ("run(n_trials=5, epochs={})", False),
        ("def objective(trial, epochs={}):", False),
    ],
)
def test_a_budget_in_a_file_is_no_edit(tmp_path, line, is_a_budget):
    def checksums(number):
        (tmp_path / "a.py").write_text(line.format(number))
        return files.of_command(["python", "a.py"], str(tmp_path), [])

    assert (checksums(50) == checksums(1_000)) == is_a_budget


@pytest.mark.parametrize(
    ("argv", "named"),
    [
        (["python", "train.py", "--config=my conf.yaml", "data.csv"], ["my conf.yaml", "train.py"]),
        (["sh", "-c", "cd .; python train.py > out.json"], ["train.py"]),
        (["python", "-m", "pkg.main", "--out", "out.json", "big.json"], ["pkg/main.py"]),
        (["./run", "--save_to=out.json", "saved/in.melt", "\0.py", "pkg"], ["run"]),
    ],
)
def test_the_files_that_a_command_names(tmp_path, monkeypatch, argv, named):
    monkeypatch.chdir(tmp_path)
    names = "train.py,my conf.yaml,data.csv,out.json,pkg/main.py,run,saved/in.melt"
    for path in map(tmp_path.joinpath, names.split(",")):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    (tmp_path / "big.json").write_bytes(bytes(files.LARGEST_FILE))

    assert sorted(files.of_command(argv, ".", [str(tmp_path / "saved")])) == named


def run_trial(study, outcome, *known):
    """Return the warnings. The trial's parts become `known` one after another."""
    with logged() as messages, searching(study, retry=Retry(3)) as (store, search):
        running = search.start()
        for parts in known:
            store.code.record(running.spec.trial_id, parts)
        running.trial.report(0, running.spec.number)
        search.finish(running, outcome)
    return [message for message in messages if "other code" in message]


def test_mended_code_and_other_imports_get_no_warning_but_a_resumed_trial_does():
    study, lost = optuna.create_study(), Failed(Failure.of(KeyboardInterrupt(), 0))

    assert run_trial(study, Failed(Failure.of(KeyError(), 0)), {"a.py": "0"}) == []
    assert run_trial(study, Completed(0), {"a.py": "1"}, {"a.py": "1", "b.py": "1"}) == []
    assert run_trial(study, lost, {"a.py": "1", "c.py": "1"}) == []
    [warning] = run_trial(study, Completed(0), {"a.py": "1"}, {"a.py": "1", "c.py": "2"})

    assert "Trial 3 runs other code than trial 2 did" in warning
    assert "It differs in c.py." in warning
    assert [len(versions.versions_of(trial)) for trial in study.trials] == [1, 1, 1, 2]


def test_what_a_search_does_to_a_variable_is_no_edit():
    def objective(trial, comm):
        results.append(1)

    code, results, seen = versions.CodeVersions(optuna.create_study()), [], []
    for is_edited in (False, False, False, True):
        results += [0] * is_edited
        with code.of_objective(objective, Limits()) as parts:
            objective(None, None)
        seen.append(parts)

    assert [parts == seen[0] for parts in seen] == [True, True, True, False]
