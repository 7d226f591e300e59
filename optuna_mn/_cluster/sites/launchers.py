"""The command lines that start one process on each of a trial's slots."""

from __future__ import annotations

import abc
import functools
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence

from optuna_mn._cluster.cluster import Cluster
from optuna_mn._cluster.driver.slots import Slots, hosts_of
from optuna_mn._cluster.host.entry import PATH_VARIABLE
from optuna_mn._cluster.sites.allocation import Allocation
from optuna_mn._cluster.wire import tcp

CommandLine = tuple[list[str], dict[str, str]]
"""A process's arguments, and what it needs in its environment."""


class Launcher(abc.ABC):
    rank_variables: tuple[str, ...]
    """Where a launched process finds its rank."""
    patience = 300.0
    """The seconds that launched processes get to connect to the driver."""

    @abc.abstractmethod
    def command_lines(self, slots: Slots, argv: Sequence[str]) -> list[CommandLine]: ...


class Direct(Launcher):
    """Starts the processes on this host itself."""

    rank_variables = ("RANK",)

    def command_lines(self, slots: Slots, argv: Sequence[str]) -> list[CommandLine]:
        return [(list(argv), {"RANK": str(rank)}) for rank in range(len(slots))]


class Mpiexec(Launcher):
    rank_variables = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID", "PMI_ID")

    def __init__(self, extra: Sequence[str], *, is_local: bool) -> None:
        # An MPI from a wheel puts it beside Python, which need not be on the PATH.
        path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
        program = shutil.which("mpiexec", path=path)
        if program is None:
            raise FileNotFoundError(
                "Workers are started with `mpiexec`, which is not on the PATH. Load your cluster's "
                "MPI (such as `module load openmpi`), or install one with `pip install mpich`."
            )
        self._program = program
        self._is_open_mpi = "open" in _output_of(program, "--version").partition("\n")[0].lower()
        self._extra = list(extra)
        self._is_local = is_local
        if not is_local:
            # Ssh takes minutes to give up on a host that does not answer.
            self.patience = 30.0

    def command_lines(self, slots: Slots, argv: Sequence[str]) -> list[CommandLine]:
        hosts = ["localhost"] if self._is_local else hosts_of(slots)
        places = ",".join(f"{host}:{len(slots) // len(hosts)}" for host in hosts)
        if self._is_open_mpi:
            # Each mpiexec would bind its ranks to the same first cores.
            options = ["--host", places, "--oversubscribe", "--bind-to", "none"]
            options += ["-x", tcp.KEY_VARIABLE, "-x", PATH_VARIABLE]
        else:
            options = ["-hosts", places]
        return [([self._program, *options, "-n", str(len(slots)), *self._extra, *argv], {})]


class Srun(Launcher):
    rank_variables = ("SLURM_PROCID",)

    def __init__(self, extra: Sequence[str], allocation: Allocation, *, needs_mpi: bool) -> None:
        if not shutil.which("srun"):
            raise FileNotFoundError(
                "This is a Slurm allocation, but `srun` is not on the PATH. To start workers with "
                "mpiexec instead, pass `hosts`."
            )
        self._hosts = {host.name: host for host in allocation.hosts}
        self._extra = list(extra)
        is_chosen = "SLURM_MPI_TYPE" in os.environ or any(a.startswith("--mpi") for a in extra)
        if not is_chosen:
            self._extra.append(f"--mpi={_mpi_plugin() if needs_mpi else 'none'}")

    def command_lines(self, slots: Slots, argv: Sequence[str]) -> list[CommandLine]:
        hosts = hosts_of(slots)
        cores = min((self._hosts[name].cores or 1) // self._hosts[name].slots for name in hosts)
        options = [
            f"--nodelist={','.join(hosts)}",
            f"--nodes={len(hosts)}",
            f"--ntasks={len(slots)}",
            f"--ntasks-per-node={len(slots) // len(hosts)}",
            f"--cpus-per-task={max(1, cores)}",
            # A job that asks only for GPUs may get fewer cores than that.
            *["--overcommit"] * (cores == 0),
            # Steps share their hosts whole, and each supervisor picks its own trial's GPUs.
            *("--overlap", "--whole", "--cpu-bind=none", "--distribution=block"),
            *("--export=ALL", "--input=none", "--job-name=optuna-mn"),
        ]
        return [(["srun", *options, *self._extra, *argv], {})]


def choose(cluster: Cluster, allocation: Allocation) -> Launcher:
    needs_mpi = cluster.framework != "torch"
    if allocation.is_slurm:
        return Srun(cluster.launcher_args, allocation, needs_mpi=needs_mpi)
    if needs_mpi or cluster.launcher_args or not allocation.is_local:
        return Mpiexec(cluster.launcher_args, is_local=allocation.is_local)
    return Direct()


def _mpi_plugin() -> str:
    """One of the site's plugins that suits the MPI library, which is not initialised here."""
    library = _output_of(sys.executable, "-m", "mpi4py", "--mpi-lib-version")
    wanted = ["pmix", "pmi2"] if "Open MPI" in library else ["cray_shasta"] * ("CRAY" in library)
    wanted += ["pmi2", "pmix"]
    offered = _output_of("srun", "--mpi=list").split()
    plugin = next((name for name in wanted if name in offered), None)
    if plugin is None:
        raise RuntimeError(
            "`srun --mpi=list` offers neither pmi2 nor pmix. Name your site's plugin, as in "
            "`launcher_args=['--mpi=NAME']`, or pass `hosts` to use mpiexec."
        )
    return plugin


@functools.cache
def _output_of(*line: str) -> str:
    done = subprocess.run(line, capture_output=True, text=True, timeout=120, check=False)
    return done.stdout + done.stderr
