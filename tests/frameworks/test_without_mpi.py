"""Torch, Lightning and Hugging Face on a machine that has no MPI, with mpi4py and without it."""

import shutil
import site
import subprocess
import sys
import types
from pathlib import Path

import pytest
from harness import processes
from harness.commands import trials_in, write

pytestmark = pytest.mark.extended

SEARCH = """
    import sys
    import lightning, torch
    import optuna_mn, optuna_mn.lightning, optuna_mn.torch, optuna_mn.transformers
    from harness.lightning_training import Module
    from harness.transformers_training import trainer_for

    def objective(trial, comm):
        if trial.number == 0:
            pruning = optuna_mn.lightning.PruningCallback(trial, "score")
            arguments = optuna_mn.lightning.trainer_kwargs(trial)
            data = torch.utils.data.DataLoader(range(4))
            trainer = lightning.Trainer(**arguments, max_epochs=3, callbacks=[pruning])
            trainer.fit(Module(score=9.0), data, data)
        else:
            pruning = optuna_mn.transformers.PruningCallback(trial, "eval_loss")
            trainer_for("run", comm.size(), [pruning]).train()
        return sum(optuna_mn.gather([1], comm))

    comm = optuna_mn.Cluster("torch", ranks=2) if "cluster" in sys.argv else optuna_mn.torch.world()
    study = optuna_mn.create_study(storage="sqlite:///optuna-mn.db", comm=comm)
    study.optimize(objective, 2)
"""


def machine(folder, *, has_mpi4py):
    """A Python with our packages but no MPI, and a PATH that has no mpiexec."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True, timeout=60)
    [packages] = folder.glob("lib/*/site-packages")
    for path in Path(site.getsitepackages()[0]).iterdir():
        if not path.name.startswith("mpich" if has_mpi4py else ("mpich", "mpi4py")):
            (packages / path.name).symlink_to(path)
    for program in ("sh", "env", "ip", "unshare", "mount", "hostname"):
        if found := shutil.which(program):
            (folder / "bin" / program).symlink_to(found)
    # This machine's own MPI is hidden from mpi4py.
    env = {"PATH": str(folder / "bin"), "MPI4PY_LIBMPI": "absent.so"}
    return types.SimpleNamespace(python=folder / "bin/python", env=env)


@pytest.mark.parametrize(
    ("has_mpi4py", "how"), [(True, "cluster"), (True, "torchrun"), (False, "cluster")]
)
def test_both_trainers_run_on_two_ranks(tmp_path, has_mpi4py, how):
    bare = machine(tmp_path / "env", has_mpi4py=has_mpi4py)
    write(tmp_path, "tune.py", SEARCH)
    line = ["tune.py", "cluster"]
    if how == "torchrun":
        line = ["-m", "torch.distributed.run", *processes.command(how, 2, "tune.py")[1:]]

    code, output = processes.run([bare.python, *line], tmp_path, env=bare.env)

    assert code == 0, output
    assert [(t.value, len(t.intermediate_values)) for t in trials_in(tmp_path)] == [(2, 3)] * 2


def test_removing_mpi4py_cures_a_plain_trainer_and_only_mpi_misses_it(tmp_path):
    bare = machine(tmp_path / "env", has_mpi4py=False)
    script = (
        "import lightning, optuna_mn; lightning.Trainer(); print('made'); optuna_mn.create_study()"
    )

    _, output = processes.run([bare.python, "-c", script], tmp_path, env=bare.env)

    assert "Run `pip install mpi4py`" in output.partition("\nmade\n")[2]


@pytest.mark.cluster
def test_listed_hosts_are_reached_over_ssh(tmp_path, hosts, sshd):
    bare = machine(tmp_path / "env", has_mpi4py=False)
    (bare.python.parent / "ssh").symlink_to(shutil.which("ssh", path=sshd.env["PATH"]))
    script = """
        import socket, optuna_mn

        def objective(trial, comm):
            trial.set_user_attr("hosts", optuna_mn.gather([socket.gethostname()], comm))
            return 0

        cluster = optuna_mn.Cluster("torch", hosts="node[1-3]:1")
        study = optuna_mn.create_study(storage="sqlite:///optuna-mn.db", comm=cluster)
        study.optimize(objective, 1)
    """
    write(tmp_path, "tune.py", script)

    code, output = processes.run(hosts.on("node1", bare.python, "tune.py"), tmp_path, env=bare.env)

    assert code == 0, output
    assert trials_in(tmp_path)[0].user_attrs["hosts"] == ["node1", "node2", "node3"]
