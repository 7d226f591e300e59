"""The manual's recipes on real Apptainer, as an ordinary user on two Slurm nodes."""

import os
import re
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from harness import docs, images, processes
from harness.commands import CLI, trials_in, write, write_program
from harness.processes import ENV, ROOT
from harness.slurm import AS_A_USER, site_with_a_user

pytestmark = [pytest.mark.cluster, pytest.mark.release, pytest.mark.xdist_group("apptainer")]

# The image's torch is 2.6, and the host's is not.
WHERE = """
    import os, socket, sys, torch, torch.distributed as dist

    def places():
        found = [None] * dist.get_world_size()
        gpu = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[int(os.environ["LOCAL_RANK"])]
        own = (socket.gethostname(), gpu, os.getuid(), torch.__version__, sys.executable)
        dist.all_gather_object(found, "PLACE %s %s %d %s %s" % own)
        print(*found, sep="\\n", file=open(f"places-{dist.get_rank()}", "a"))
        return len(found)
"""
TRAIN = f"""{WHERE}
    dist.init_process_group("gloo")
    print("loss", places())
    # By itself, torch 2.6 can crash or hang as it frees a group.
    sys.stdout.flush()
    os._exit(0)
"""
TUNE = f"""{WHERE}
    import optuna_mn, optuna_mn.torch

    def objective(trial, comm):
        if (trial.number, trial.rank) == (1, 1):
            raise MemoryError
        return places()

    exec(open("cluster.py").read())
    study = optuna_mn.create_study(comm=cluster, storage="optuna-mn.journal")
    study.optimize(objective, 3, catch=MemoryError)
"""


@pytest.fixture(scope="module")
def site():
    if not images.APPTAINER.exists():
        pytest.skip("No Apptainer: `make test-release` installs it.")
    with site_with_a_user("apptainer") as (slurm, home):
        images.with_torch(home.parent / "image")
        (programs := home.parent / "bin").mkdir()
        # The checkout need not be installed, and the image must not see it.
        own = shlex.join(["env", f"PYTHONPATH={ROOT}", *map(str, CLI)])
        write_program(programs, "optuna-mn", f'exec {own} "$@"')
        (programs / "apptainer").symlink_to(images.APPTAINER)
        slurm.env |= {"PATH": f"{programs}:{ENV['PATH']}", "PYTHONPATH": ""}
        yield slurm, home


class User:
    def __init__(self, slurm, home):
        self._slurm, self.image = slurm, home.parent / "image"
        self.folder = Path(tempfile.mkdtemp(dir=home))
        shutil.chown(self.folder, "daemon")
        (self.folder / "image.sif").symlink_to(self.image)
        write(self.folder, "train.py", TRAIN)
        write(self.folder, "tune.py", TUNE)

    def run(self, *line):
        line = self._slurm.hosts.on("node1", *AS_A_USER, *line)
        return processes.run(line, self.folder, env=self._slurm.env)

    def sbatch(self, name, edit=lambda script: script):
        (self.folder / name).write_text(edit(docs.snippet("sites.md", f"# {name}", "sh")))
        code, said = self.run("sbatch", "--wait", "--time=5", "--output=output", name)
        return code, said + (self.folder / "output").read_text()

    def assert_ran_on(self, hosts, gpus, values, output, python="/opt/env/bin/python"):
        assert [trial.value for trial in trials_in(self.folder)] == values, output
        expected = [f"PLACE {host} {gpu} 1 2.6.0 {python}" for host in hosts for gpu in gpus]
        assert (self.folder / "places-0").read_text().splitlines()[: len(expected)] == expected


@pytest.fixture
def user(site):
    with site[0].emptied_afterwards():
        yield User(*site)


def test_the_container_inside_the_command(user):
    code, output = user.sbatch("command.sh")

    assert code == 0, output
    user.assert_ran_on(["node1", "node2"], "01", [4] * 3, output)


@pytest.mark.parametrize(("size", "missing"), [(1, "DEVICES, so"), (4, "DEVICES and RANK, so")])
def test_cleanenv_stops_the_search_and_the_advice_works(user, size, missing):
    def entering_with(options):
        write(user.folder, "enter.sh", f'apptainer exec {options} image.sif "$@"')
        return user.sbatch(
            "command.sh",
            lambda text: text.replace("apptainer exec --nv image.sif", "sh enter.sh").replace(
                "--ranks-per-trial 4", f"--ranks-per-trial {size}"
            ),
        )

    code, output = entering_with("--cleanenv")
    assert (code, f"container without CUDA_VISIBLE_{missing}" in output) == (2, True), output
    assert not list(user.folder.glob("places-*"))

    code, output = entering_with(re.findall("pass `(--env [^`]*)` instead", output)[-1])

    assert code == 0, output
    assert [trial.value for trial in trials_in(user.folder) if trial.values] == [size] * 3


@pytest.mark.parametrize(
    ("row", "comm", "hosts"),
    [
        ("On one node", 'Cluster("torch")', ["node1"]),
        ("[In a launched job]", "torch.world()", ["node1", "node2"]),
    ],
)
def test_a_script_that_is_wholly_inside(user, row, comm, hosts):
    page = (ROOT / "docs/sites.md").read_text()
    [line] = re.findall(rf"(?m)^\| {re.escape(row)}.*\| `(srun .*)` \|$", page)
    write(user.folder, "cluster.py", f"cluster = optuna_mn.{comm}")

    # These nodes have two GPUs.
    code, output = user.run(*shlex.split(line.replace("--gpus=4", "--gpus=2")))

    assert code == 0, output
    user.assert_ran_on(hosts, "01", [2 * len(hosts), None, 2 * len(hosts)], output)


def test_a_driver_inside_the_image_on_two_nodes(user):
    write(user.folder, "cluster.py", docs.snippet("sites.md", "APPTAINER_CONTAINER"))

    code, output = user.sbatch("driver.sh")

    assert code == 0, output
    user.assert_ran_on(["node1", "node2"], "01", [4, None, 4], output)


def with_the_driver_outside(user, python, *options):
    enter = ["apptainer", "exec", *options, "image.sif"]
    write(user.folder, "cluster.py", f"cluster = optuna_mn.Cluster('torch', launcher_args={enter})")
    path = [f"PYTHONPATH={ROOT}"] * (python == sys.executable)
    return user.run("salloc", "--nodes=2", "--gpus-per-node=2", "env", *path, python, "tune.py")


def test_a_driver_outside_whose_python_is_mounted(user):
    # Apptainer mounts the temporary folder by itself.
    python = os.fspath(user.image / "opt/env/bin/python")

    code, output = with_the_driver_outside(user, python)

    assert code == 0, output
    user.assert_ran_on(["node1", "node2"], "01", [4, None, 4], output, python)


def test_a_drivers_python_that_the_image_lacks_is_named(user):
    code, output = with_the_driver_outside(user, sys.executable)

    assert (code, "The driver's Python is missing there." in output) == (1, True), output


def test_cleanenv_among_the_launchers_arguments_is_named(user):
    code, output = with_the_driver_outside(user, user.image / "opt/env/bin/python", "--cleanenv")

    assert (code, "so leave out Apptainer's --cleanenv" in output) == (1, True), output
