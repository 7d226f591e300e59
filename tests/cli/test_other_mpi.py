"""Commands that are built on another MPI than the one that optuna-mn finds first."""

import pytest
from harness import processes
from harness.commands import CLI, rank_log, trials_in, write
from harness.jobs import states
from harness.lammps import ENV, MELT
from harness.processes import BIN, OPENMPI, ROOT, need

from optuna_mn._cluster.command import mpi_libraries

LAMMPS = ["lmp", "-in", "melt", "-log", "none", "-var", "t", "{t~uniform(1,2)}"]


def tune(folder, *options, command=LAMMPS, under=(), env=ENV):
    need("lmp")
    write(folder, "melt", MELT)
    write(folder, "wrapper.sh", 'sleep 0.3; "$@" | cat')
    shape = ["--framework=mpi", "--ranks=2", "--ranks-per-trial=2", "--trials=2", "--minimize=y"]
    return processes.run([*under, *CLI, "run", *shape, *options, "--", *command], folder, env=env)


@pytest.mark.parametrize("wrapper", [[], ["sh", "wrapper.sh"]], ids=["alone", "wrapped"])
def test_debians_lammps_is_refused_under_mpich(tmp_path, wrapper):
    code, output = tune(tmp_path, command=[*wrapper, *LAMMPS])

    assert (code, states(trials_in(tmp_path))) == (2, ["FAIL"]), output
    error = output.partition("optuna-mn: error:")[2]
    assert "has loaded Open MPI (/usr/lib/" in error and "--launcher" in error


def test_with_its_own_launcher_it_is_one_job(tmp_path):
    code, output = tune(tmp_path, "--launcher=/usr/bin/mpiexec.openmpi")

    assert (code, states(trials_in(tmp_path))) == (0, ["COMPLETE"] * 2), output
    assert "on 2 procs" in rank_log(tmp_path)
    assert "put this before it: /usr/bin/mpiexec.openmpi -n 2" in output


@pytest.mark.cluster
def test_it_is_refused_in_a_step_that_was_made_for_mpich(tmp_path, hosts, slurm):
    under = hosts.on("node1", "salloc", "--ntasks=2")

    code, output = tune(tmp_path, under=under, env=ENV | slurm.env)

    assert (code, states(trials_in(tmp_path))) == (2, ["FAIL"]), output
    assert "--mpi=pmix" in output.partition("optuna-mn: error:")[2]


def test_a_program_of_mpich_is_refused_under_open_mpi(tmp_path):
    need(OPENMPI / "mpiexec")
    source = ROOT / "examples/command/relax.c"
    assert processes.run([BIN / "mpicc", source, "-o", "relax"], tmp_path)[0] == 0
    command = ["./relax", "{x~uniform(1,1.5)}", 100_000]

    code, output = tune(tmp_path, f"--launcher={OPENMPI}/mpiexec", command=command, env={})

    assert (code, "has loaded MPICH" in output) == (2, True), output


@pytest.mark.parametrize(
    ("libraries", "families"),
    [
        ("libmpi.so.40.30.4 libpmix.so.2", ["Open MPI"]),
        ("libmpich.so.12.2.2", ["MPICH"]),
        ("libmpi_gnu_123.so.12.0.0", ["MPICH"]),
        ("libmpi.so.12.4.0 libpmix.so.2", ["MPICH", "Open MPI"]),
        ("libmpi_stubs.so libm.so.6", []),
    ],
)
def test_a_librarys_name_tells_its_family(libraries, families):
    maps = "".join(f"7f00-7f10 r--p 0 08:01 7   /opt/lib/{name}\n" for name in libraries.split())

    assert list(mpi_libraries.in_maps(maps)) == families
