"""A search works with the oldest version of each requirement that pyproject.toml allows."""

import os
import re
import sys
from pathlib import Path

import pytest
from harness import processes
from harness.commands import CLI, write
from harness.jobs import stored_trials
from harness.processes import ENV, ROOT

pytestmark = pytest.mark.extended
OLDEST = Path(sys.prefix) / "oldest"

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


@pytest.mark.parametrize("mode", ["alone", "mpich"], ids=["cluster", "job"])
@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_a_search_with_the_oldest_requirements(tmp_path, request, mode, kind):
    if not (OLDEST / ".ready").exists():
        pytest.skip("No oldest requirements: `make test-all` installs them.")
    [required] = re.findall(r"(?m)^dependencies = .*", (ROOT / "pyproject.toml").read_text())
    bounds = re.findall(r"\w+>=[\d.]+", required)
    storage = (
        f"sqlite:///{tmp_path}/a.db" if kind == "sqlite" else request.getfixturevalue("database")
    )
    write(tmp_path, "tune.py", SEARCH)
    line = processes.command(mode, 2, "tune.py", storage, mode, *bounds)

    env = {"PYTHONPATH": f"{OLDEST}{os.pathsep}{ENV['PYTHONPATH']}"}
    code, output = processes.run(line, tmp_path, env=env)

    assert (code, len(bounds)) == (0, 6), output
    code, output = processes.run([*CLI, "status", "--storage", storage], tmp_path, env=env)
    assert (code, "2 of 2 trials done" in output, "x=" in output) == (0, True, True), output
    first, failed, last = stored_trials(storage)
    assert (failed.state.name, first.intermediate_values) == ("FAIL", {0: 0})
    assert [each.value for each in (first, last)] == [t.user_attrs["x"] / 2 for t in (first, last)]
