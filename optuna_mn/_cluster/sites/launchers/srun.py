"""Starting processes as a step of a Slurm job."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Sequence

from optuna_mn._cluster.driver.slots import Slots, hosts_of
from optuna_mn._cluster.sites.launchers.launcher import (
    CommandLine,
    Env,
    Launcher,
    output_of,
)


class Srun(Launcher):
    rank_variables = ("SLURM_PROCID",)

    def __init__(self, extra: Sequence[str], cores: dict[str, int], *, needs_mpi: bool) -> None:
        super().__init__(extra)
        if not shutil.which("srun"):
            raise FileNotFoundError(
                "This is a Slurm allocation, but `srun` is not on the PATH. To start workers with "
                "mpiexec instead, pass `hosts`."
            )
        self._cores = cores
        is_chosen = "SLURM_MPI_TYPE" in os.environ or any(a.startswith("--mpi") for a in extra)
        if not is_chosen:
            # The user's arguments may end in a program, such as a container's.
            self._extra.insert(0, f"--mpi={_mpi_plugin() if needs_mpi else 'none'}")

    def command_lines(self, slots: Slots, argv: Sequence[str], env: Env) -> list[CommandLine]:
        hosts = hosts_of(slots)
        cores = min(self._cores[name] for name in hosts)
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
        return [CommandLine(["srun", *options, *self._extra, *argv], env)]


def _mpi_plugin() -> str:
    """One of the site's plugins that suits the MPI library, which is not initialised here."""
    library = output_of(sys.executable, "-m", "mpi4py", "--mpi-lib-version")
    wanted = ["pmix", "pmi2"] if "Open MPI" in library else ["cray_shasta"] * ("CRAY" in library)
    wanted += ["pmi2", "pmix"]
    offered = output_of("srun", "--mpi=list").split()
    plugin = next((name for name in wanted if name in offered), None)
    if plugin is None:
        raise RuntimeError(
            "`srun --mpi=list` offers neither pmi2 nor pmix. Name your site's plugin, as in "
            "`launcher_args=['--mpi=NAME']`, or pass `hosts` to use mpiexec."
        )
    return plugin
