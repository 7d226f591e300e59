"""The public names, the layers, the stored format, and the built wheel."""

import ast
import importlib
import sys
import zipfile

import optuna
import pytest
from harness import processes
from harness.processes import ROOT

PUBLIC = {
    "optuna_mn": "create_study load_study MultiNodeStudy MultiNodeTrial ChainerMNStudy "
    "ChainerMNTrial shard gather mean AverageMeter LockstepError TrialTimeoutError RemoteError "
    "__version__",
    "optuna_mn.chainer": "MultiNodeAggregationEvaluator ChainerPruningExtension",
    "optuna_mn.torch": "world EpochOutputs distributed_all_gather",
    "optuna_mn.lightning": "PruningCallback trainer_kwargs",
}
LAYERS = (
    "exceptions _log _stack _failure _transport _evaluation _verdict _lockstep _watchdog _storage "
    "_groups _trial _options _optimize _study _creation _chainermn chainer torch lightning __init__"
)


@pytest.mark.parametrize("module", PUBLIC)
def test_public_names(module):
    assert sorted(importlib.import_module(module).__all__) == sorted(PUBLIC[module].split())


def test_imports_point_up_the_layout():
    height = LAYERS.split().index
    for path in (ROOT / "optuna_mn").rglob("*.py"):
        own = path.relative_to(ROOT / "optuna_mn").parts[0].removesuffix(".py")
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ImportFrom) and node.module.startswith("optuna_mn"):
                for name in node.names:
                    layer = f"{node.module}.{name.name}".split(".")[1]
                    assert height(layer) <= height(own), f"{path} imports {layer}"


def test_a_study_in_format_1_resumes_in_its_folders(mpich):
    old = optuna.create_study(study_name="a b", storage=f"sqlite:///{mpich.folder}/study.db")
    old._storage.set_study_system_attr(old._study_id, "optuna_mn:id", "token")
    old.add_trial(optuna.create_trial(state=optuna.trial.TrialState.FAIL))
    retry = {
        "fixed_params": {"x": 0.5},
        "failed_trial": 0,
        "retry_history": [0],
        "optuna_mn:checkpoint": "a-b-0123456789ab/trial-0",
    }
    old.add_trial(optuna.create_trial(state=optuna.trial.TrialState.WAITING, system_attrs=retry))

    def script(me):
        def objective(trial, comm):
            me.note(str(trial.checkpoint_dir.relative_to(me.folder)))
            return trial.suggest_float("x", 0, 1)

        study = me.study(study_name="a b", load_if_exists=True, checkpoint_dir=".")
        study.optimize(objective, total_trials=2)

    job = mpich(script, 2)

    assert job.notes == [["a-b-0123456789ab/trial-0", "a-b-63ce6e80eac6/trial-2"]] * 2
    assert job.trials[1].value == 0.5


def test_the_quickstart_runs_from_a_built_wheel(tmp_path):
    build = [sys.executable, "-m", "build", "--no-isolation", "--wheel", "-o", tmp_path, ROOT]
    assert processes.run(build, tmp_path)[0] == 0
    [wheel] = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    quickstart = (ROOT / "examples/quickstart.py").read_text()
    (tmp_path / "tune.py").write_text(f"{quickstart}\nprint(optuna_mn.__file__)")

    line, env = processes.command("mpich", 2, "tune.py"), {"PYTHONPATH": str(tmp_path / "site")}
    code, output = processes.run(line, tmp_path, env=env)

    assert code == 0, output
    assert output.count(str(tmp_path / "site/optuna_mn/__init__.py")) == 2
    assert (tmp_path / "site/optuna_mn/py.typed").exists()
