"""What a rank finds in its environment, whichever launcher has started it."""

import os
import shutil
import subprocess
import sys

import pytest
from harness.commands import write
from harness.hosts import OVER_TCP
from harness.probing import gpu_variables, launcher_options, probe
from harness.processes import BIN, OPENMPI, need

from optuna_mn._cluster.sites import environment
from optuna_mn._cluster.sites.local import ThisMachine

SETTINGS = ["PMI_MMAP_SYNC_WAIT_TIME", "PMI_NO_FORK", "PMIX_MCA_gds", "PMIX_DEBUG", "PALS_PMI"]
OF_A_RANK = ["PMI_RANK", "PMI_FD", "PMI_LOCAL_SIZE", "PMIX_SERVER_URI41", "PALS_RANKID", "RANK"]


def test_only_the_variables_that_identify_a_rank_are_dropped(monkeypatch):
    for name in SETTINGS + OF_A_RANK:
        monkeypatch.setenv(name, "1")

    passed_on = environment.for_launcher(ThisMachine())

    assert [name for name in SETTINGS + OF_A_RANK if name in passed_on] == SETTINGS


@pytest.mark.parametrize("how", ["mpiexec", pytest.param("srun", marks=pytest.mark.cluster)])
def test_what_a_container_has_set_stays(tmp_path, request, how):
    images = {"PATH": f"/image/bin:{BIN}", "LD_LIBRARY_PATH": "/image/lib", "SLINGSHOT_VNIS": "7"}
    images |= {"OMP_NUM_THREADS": "5"}
    write(tmp_path, "enter.sh", f'exec env {" ".join(map("=".join, images.items()))} "$@"')
    drivers = {"PMI_MMAP_SYNC_WAIT_TIME": "600", "MINE": "a 'b'\n$c"}
    env, under = drivers | {"LD_LIBRARY_PATH": "/driver/lib", "SLINGSHOT_VNIS": "1"}, []
    if how == "srun":
        env |= request.getfixturevalue("slurm").env
        under = request.getfixturevalue("hosts").on("node1", "salloc", "--nodes=2")
    options = launcher_options(["sh", "enter.sh"])

    ranks, _ = probe(tmp_path, "--ranks=2", *options, trials=1, size=2, under=under, env=env)

    expected = images | drivers
    assert [{name: rank.env[name] for name in expected} for rank in ranks] == [expected] * 2


@pytest.fixture
def needy_python(tmp_path):
    """A Python that cannot start without LD_LIBRARY_PATH, as a site's modules often are."""
    need("cc")
    for folder in ("lib", "bin"):
        (tmp_path / folder).mkdir()
    write(tmp_path, "lib.c", "int needed(void) { return 0; }")
    write(
        tmp_path,
        "python.c",
        f"""
        #include <unistd.h>
        int needed(void);
        int main(int count, char **words) {{ return needed() + execv("{sys.executable}", words); }}
        """,
    )
    for line in (
        "-shared -fPIC lib.c -o lib/libneeded.so",
        "python.c -Llib -lneeded -o bin/python",
    ):
        subprocess.run(["cc", *line.split()], cwd=tmp_path, check=True, timeout=120)
    # Python takes the first of its words for its own path, and finds its packages from there.
    shutil.copy(BIN.parent / "pyvenv.cfg", tmp_path)
    version = f"python{sys.version_info.major}.{sys.version_info.minor}"
    (tmp_path / "lib" / version).symlink_to(BIN.parent / "lib" / version)
    assert subprocess.run([tmp_path / "bin/python", "-V"], capture_output=True).returncode == 127
    return tmp_path / "bin/python"


@pytest.mark.cluster
@pytest.mark.parametrize(
    "launcher", [OPENMPI / "mpiexec", "mpiexec.openmpi", "ssh"], ids=["ompi5", "ompi4", "ssh"]
)
def test_a_python_that_needs_its_library_path_starts_over_ssh(
    hosts, sshd, needy_python, tmp_path, launcher
):
    need(launcher)
    env = OVER_TCP | sshd.env | {"LD_LIBRARY_PATH": str(tmp_path / "lib"), "MINE": "a 'b'\n$c"}
    # The driver's line starts with `env -u OMP_NUM_THREADS python`.
    under = hosts.on("node1", "sh", "-c", 'shift 4; exec "$0" "$@"', needy_python)
    options = ["--hosts=node[2-3]:1", f"--launcher={launcher}"]

    ranks, _ = probe(tmp_path, *options, trials=1, size=2, under=under, env=env)

    assert [(rank.host, rank.env["MINE"]) for rank in ranks] == [
        (host, env["MINE"]) for host in ("node2", "node3")
    ]
    assert [rank.env["PATH"] for rank in ranks] == [env["PATH"]] * 2
    assert "Accepted publickey" in sshd.servers["node3"].output


@pytest.mark.parametrize("variable", ["ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"])
def test_trials_divide_the_gpus_of_any_vendor_that_the_user_has_listed(tmp_path, variable):
    ranks, _ = probe(tmp_path, trials=2, size=2, env={variable: "7,2,3,5"})

    seen = [gpu_variables(rank) for rank in ranks]
    assert sorted(seen, key=str) == [{variable: "3,5"}] * 2 + [{variable: "7,2"}] * 2
    assert seen[0] == seen[1]


@pytest.fixture
def two_cpus():
    """The words that keep a driver on two of this machine's real CPUs, and those CPUs."""
    cpus = sorted(os.sched_getaffinity(0))[-2:]
    if len(cpus) < 2:
        pytest.skip("Dividing the cores takes two.")
    return ["taskset", "--cpu-list", ",".join(map(str, cpus))], cpus


@pytest.mark.parametrize("framework", ["torch", "mpi"])
def test_each_trial_is_pinned_to_a_core_of_its_own(tmp_path, two_cpus, framework):
    under, cpus = two_cpus

    ranks, output = probe(tmp_path, f"--framework={framework}", trials=2, under=under)

    given = sorted((rank.cpus, rank.env["OMP_NUM_THREADS"]) for rank in ranks)
    assert given == [([cpu], "1") for cpu in cpus]
    assert "share them" not in output


def test_too_few_cores_are_shared_with_one_warning(tmp_path, two_cpus):
    under, cpus = two_cpus

    ranks, output = probe(tmp_path, "--ranks=3", trials=3, under=under)

    assert [(rank.cpus, rank.env["OMP_NUM_THREADS"]) for rank in ranks] == [(cpus, "1")] * 3
    assert output.count("have fewer cores than that, so their ranks share them") == 1


def test_the_users_own_binding_is_left_alone(tmp_path, two_cpus):
    under, cpus = two_cpus

    ranks, _ = probe(tmp_path, *launcher_options(["-bind-to", "none"]), trials=2, under=under)

    assert [rank.cpus for rank in ranks] == [cpus] * 2
