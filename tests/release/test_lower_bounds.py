"""What needs the environment of `make test-oldest`, beside the tests that it repeats."""

import re
import sys
from pathlib import Path

import pytest
from harness import docs, processes
from harness.commands import write
from harness.jobs import stored_trials
from harness.processes import ENV, ROOT
from packaging.requirements import Requirement

pytestmark = pytest.mark.extended
OLDEST = Path(sys.prefix) / "oldest"
PROJECT = (ROOT / "pyproject.toml").read_text()

SEARCH = """
    import importlib.metadata, sys
    import optuna_mn
    from packaging.version import Version

    storage, mode, *bounds = sys.argv[1:]

    def objective(trial, comm):
        for name, bound in (each.split(">=") for each in bounds):
            assert Version(importlib.metadata.version(name)) == Version(bound), name
        trial.set_user_attr("x", trial.suggest_int("x", 1, 9))
        trial.report(0, 0)
        trial.should_prune()
        return optuna_mn.mean(trial.params["x"] * comm.rank, comm) / (trial.number != 1)

    comm = optuna_mn.Cluster("mpi", ranks=2) if mode == "alone" else None
    study = optuna_mn.create_study(storage=storage, study_name="test", comm=comm)
    study.optimize(objective, total_trials=2, catch=ZeroDivisionError)
"""


@pytest.fixture
def python():
    if not (OLDEST / ".ready").exists():
        pytest.skip("No oldest requirements: `make test-all` installs them.")
    return OLDEST / "bin/python"


@pytest.mark.parametrize("mode", ["alone", "mpich"], ids=["cluster", "job"])
@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_a_search_with_the_oldest_requirements(python, tmp_path, request, mode, kind):
    required = re.findall(r"(?m)^(?:dependencies|torch|lightning|transformers) = .*", PROJECT)
    bounds = re.findall(r"\w+>=[\d.]+", "".join(required))
    storage = (
        f"sqlite:///{tmp_path}/a.db" if kind == "sqlite" else request.getfixturevalue("database")
    )
    write(tmp_path, "tune.py", SEARCH)
    launcher = [OLDEST / "bin/mpiexec", "-n", 2] * (mode == "mpich")

    code, output = processes.run([*launcher, python, "tune.py", storage, mode, *bounds], tmp_path)

    assert (code, len(bounds)) == (0, 10), output
    status = [python, "-m", "optuna_mn", "status", "--storage", storage]
    code, output = processes.run(status, tmp_path)
    assert (code, "2 of 2 trials done" in output, "x=" in output) == (0, True, True), output
    first, failed, last = stored_trials(storage)
    assert (failed.state.name, first.intermediate_values) == ("FAIL", {0: 0})
    assert [each.value for each in (first, last)] == [t.user_attrs["x"] / 2 for t in (first, last)]


@pytest.mark.parametrize("way", ["the manual's", 'pip install ".[torch,lightning,transformers]"'])
def test_installing_leaves_a_sites_torch_and_mpi4py_in_place(python, tmp_path, way):
    script = docs.snippet("first-search.md", "--system-site-packages", "sh")
    if way.startswith("pip"):
        script = f"{script.splitlines()[0]}\n{way}\n"
    shown = "import mpi4py, torch; print(*(m.__version__ + m.__file__ for m in (torch, mpi4py)))"
    write(tmp_path, "install.sh", f"{script}pip list --local\npython -c '{shown}'")
    for name in ("pyproject.toml", "README.md", "LICENSE", "optuna_mn"):
        (tmp_path / name).symlink_to(ROOT / name)
    # With no index, a wish for another torch fails at once. For pip, "0" turns isolation off.
    env = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "PIP_FIND_LINKS": ""}

    path = f"{python.parent}:{ENV['PATH']}"
    code, output = processes.run(["bash", "-e", "install.sh"], tmp_path, env=env | {"PATH": path})

    assert code == 0, output
    assert re.search(r"(?m)^Successfully installed optuna-mn-[\d.]+$", output), output
    site = re.escape(str(OLDEST))
    assert re.fullmatch(rf"2\.6\.0{site}\S+ 4\.0\.0{site}\S+", output.splitlines()[-1])


def test_the_extra_takes_the_torch_of_nvidias_containers():
    [required] = re.findall(r'(?m)^torch = \["(.*)"\]', PROJECT)

    assert Requirement(required).specifier.contains("2.6.0a0+ecf3bae40a.nv25.1")
