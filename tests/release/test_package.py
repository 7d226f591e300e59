"""The public names, the layers, the stored format, and the built wheel."""

import ast
import graphlib
import importlib
import re
import sys
import zipfile

import optuna
import pytest
from harness import processes
from harness.processes import ROOT

from optuna_mn import _stack
from optuna_mn._lockstep.watchdog import roll_call

PUBLIC = {
    "optuna_mn": "create_study load_study MultiNodeStudy MultiNodeTrial ChainerMNStudy "
    "Cluster Command WorkerLostError plot_allocation HalvingPruner CurveSampler "
    "ChainerMNTrial shard gather mean AverageMeter LockstepError TrialTimeoutError RemoteError "
    "DatabaseOutageError __version__",
    "optuna_mn.chainer": "MultiNodeAggregationEvaluator ChainerPruningExtension",
    "optuna_mn.torch": "world EpochOutputs distributed_all_gather",
    "optuna_mn.lightning": "PruningCallback trainer_kwargs",
    "optuna_mn.transformers": "PruningCallback latest_checkpoint",
}
LAYERS = (
    "_attributes exceptions _passwords _log _compat _stack _failure _outcome _placement "
    "_trial_spec _options _host_names _network _metrics _comm _evaluation _storage _sampling "
    "_search _jobs _submit _lockstep _trial _ranks _launched _cluster _plot _pruner _confirming "
    "_study _creation _chainermn _cli chainer torch lightning transformers __init__ __main__"
)


@pytest.mark.parametrize("module", PUBLIC)
def test_public_names(module):
    assert sorted(importlib.import_module(module).__all__) == sorted(PUBLIC[module].split())


def imports():
    """For each module, the modules of ours that it imports anywhere, in functions too."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "optuna_mn").rglob("*.py")
    }
    found = {}
    for module, path in paths.items():
        names = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{module} has a relative import."
                whole = [f"{node.module}.{alias.name}" for alias in node.names]
                names |= {name if name in paths else node.module for name in whole}
        found[module] = names & paths.keys()
    return found


def layer(module):
    return f"{module}.__init__".split(".")[1]


def test_imports_point_up_the_layout():
    height = LAYERS.split().index
    edges = [(module, target) for module, targets in imports().items() for target in targets]

    assert len(edges) > 100
    assert [(a, b) for a, b in edges if height(layer(b)) > height(layer(a))] == []


def test_every_stored_key_is_defined_in_one_module():
    key = re.compile(r"""["'](optuna_mn:\w+|fixed_params|failed_trial|retry_history)""")

    found = [path.name for path in ROOT.glob("optuna_mn/**/*.py") if key.search(path.read_text())]

    assert found == ["_attributes.py"]


def test_no_modules_import_each_other():
    graph = imports()
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)


@pytest.mark.parametrize(
    ("part", "unknown"),
    [("_search", {"_comm", "_lockstep"}), ("_lockstep", {"_storage", "_search"})],
)
def test_the_search_knows_no_ranks_and_the_lockstep_no_database(part, unknown):
    used = {layer(b) for a, targets in imports().items() if layer(a) == part for b in targets}

    assert "_outcome" in used
    assert used & unknown == set()


def test_a_cluster_shares_code_with_a_job_only_through_the_layers_below():
    used = {layer(b) for a, targets in imports().items() if layer(a) == "_cluster" for b in targets}

    assert ("_ranks" in used, "_launched" in used) == (True, False)


def test_a_supervisor_imports_nothing_of_the_drivers_or_the_workers():
    graph, found = imports(), {"optuna_mn._cluster.host.supervisor", "optuna_mn._cluster.command"}
    while more := {target for module in found for target in graph[module]} - found:
        found |= more

    found.remove("optuna_mn._storage.client_caches")
    assert set(map(layer, found)) == {"_cluster", "_metrics", "_network"}
    parts = {module.split(".")[2] for module in found if layer(module) == "_cluster"}
    assert parts == {"host", "wire", "command"}


def test_a_signal_may_raise_only_in_the_folders_that_are_known_to_allow_it():
    """A new folder must be put on one side or the other."""
    folders = {path.parent.name for path in (ROOT / "optuna_mn").glob("_*/__init__.py")}
    interruptible = {"_cli", "_compat", "_evaluation", "_metrics", "_sampling", "_submit"}

    assert folders ^ set(_stack._UNINTERRUPTIBLE_PARTS) == interruptible
    assert set(roll_call._PARTS_THAT_WAIT) < set(_stack._UNINTERRUPTIBLE_PARTS)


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
    shell = zipfile.ZipFile(wheel).getinfo("optuna_mn/_cluster/sites/launchers/pbs_shell.sh")
    assert shell.external_attr >> 16 & 0o111, "mpiexec must be able to run it."
