"""The batch scripts and the check in "On your cluster". Run by `make test-cluster`."""

import re
import sys

import pytest
from harness import docs, processes
from harness.commands import write
from harness.probing import probe_line, probed

pytestmark = pytest.mark.cluster


def recipe(folder, name):
    """Write the page's script, and a `tune.py` for it that needs four slots at once."""
    (folder / name).write_text(docs.snippet("sites.md", f"# {name}", "sh"))
    write(folder, "tune.py", f"import os; line = {probe_line(trials=4)}; os.execv(line[0], line)")
    return name


def slots_used(folder, output):
    hosts = [rank.host for rank in probed(folder, output)]
    return [hosts.count(host) for host in set(hosts)]


def test_slurms_script(hosts, slurm, tmp_path):
    line = hosts.on("node1", "sbatch", "--wait", "--output=output", recipe(tmp_path, "slurm.sh"))

    processes.run(line, tmp_path, env=slurm.env)

    assert slots_used(tmp_path, (tmp_path / "output").read_text()) == [2, 2]


def test_grid_engines_script(hosts, grid_engine, tmp_path):
    options = ["-sync", "y", "-j", "y", "-o", "output"]
    line = hosts.on("node1", "qsub", *options, recipe(tmp_path, "grid-engine.sh"))

    processes.run(line, tmp_path, env=grid_engine.env)

    assert slots_used(tmp_path, (tmp_path / "output").read_text()) == [2, 2]


@pytest.mark.parametrize("name", ["pbs.sh", "lsf.sh"])
def test_the_other_scripts_with_a_made_up_list_of_hosts(hosts, sshd, tmp_path, name):
    write(tmp_path, "nodes", "node1\nnode1\nnode2\nnode2\n")
    env = {"PBS_NODEFILE": str(tmp_path / "nodes"), "PBS_O_WORKDIR": str(tmp_path)}
    env = env if name == "pbs.sh" else {"LSB_MCPU_HOSTS": "node1 2 node2 2"}

    line = hosts.on("node1", "bash", recipe(tmp_path, name))
    _, output = processes.run(line, tmp_path, env=sshd.env | env)

    assert slots_used(tmp_path, output) == [2, 2]


def test_the_check_shows_each_trials_host_gpus_and_cores(hosts, slurm, tmp_path):
    # The checkout need not be installed.
    program = f'optuna-mn() {{ {sys.executable} -m optuna_mn "$@"; }}\n'
    write(tmp_path, "check.sh", program + docs.snippet("sites.md", "# check.sh", "sh"))
    line = hosts.on("node1", "salloc", "--nodes=2", "--gpus=4", "--mincpus=2", "bash", "check.sh")

    code, output = processes.run(line, tmp_path, env=slurm.env)

    assert code == 0, output
    shown = r"^trial \d+: (\w+) \w+=(\d) \w+=\2 Cpus_allowed_list: (\S+)$"
    places = re.findall(shown, output, re.MULTILINE)
    assert sorted(place[:2] for place in places) == [(f"node{n}", g) for n in "12" for g in "01"]
    assert len({(host, cpus) for host, _, cpus in places}) == 4
