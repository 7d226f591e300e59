"""Starting processes as a step of a Slurm job."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Sequence

from optuna_mn._cluster.command.mpi_libraries import MPICH, OPEN_MPI
from optuna_mn._cluster.driver.slots import Slots, hosts_of
from optuna_mn._cluster.sites.launchers.launcher import CommandLine, Env, Launcher, output_of

_ABOUT_GPUS = re.compile(r"--(gpus|gres|tres-per)\b(?!-flags)|-G")
STEP_OUTLIVES_OOM = {"SLURM_OOM_KILL_STEP": "0"}
"""Under OOMKillStep, one trial that ran out of memory would end all others in its agent's step."""


class Srun(Launcher):
    """Each step gets all that the job has on its hosts, and the driver divides that.

    Steps that overlap are all given a host's first cores and GPUs, so Slurm cannot divide them.

    Args:
        gpus: How many GPUs the job has on each of its nodes.
    """

    rank_variables = ("SLURM_PROCID",)

    def __init__(self, extra: Sequence[str], gpus: dict[str, int], *, needs_mpi: bool) -> None:
        super().__init__(extra)
        if not shutil.which("srun"):
            raise FileNotFoundError(
                "This is a Slurm allocation, but `srun` is not on the PATH. Load your cluster's "
                "Slurm, or pass `launcher='mpiexec'`."
            )
        self._gpus = dict.fromkeys(gpus, 0) if any(map(_ABOUT_GPUS.match, extra)) else gpus
        self.spans_alike = are_unequal(gpus)
        self._options = [
            *("--overlap", "--whole", "--overcommit", "--cpu-bind=none", "--distribution=block"),
            *("--export=ALL", "--input=none", "--job-name=optuna-mn"),
        ]
        if "SLURM_MPI_TYPE" in os.environ or any(each.startswith("--mpi") for each in extra):
            return
        plugin = "none"
        if needs_mpi:
            # The library is not initialised by this.
            library = output_of(sys.executable, "-m", "mpi4py", "--mpi-lib-version")
            plugin = _mpi_plugin(library)
            self.mpi_family = next((name for name in (OPEN_MPI, MPICH) if name in library), None)
        self._options.append(f"--mpi={plugin}")

    def command_line(self, slots: Slots, argv: Sequence[str], env: Env) -> CommandLine:
        hosts = hosts_of(slots)
        options = [f"--nodelist={','.join(hosts)}", f"--nodes={len(hosts)}"]
        options += [f"--ntasks={len(slots)}", f"--ntasks-per-node={len(slots) // len(hosts)}"]
        gpus, poorer = gpus_of_step(self._gpus, hosts)
        options += [f"--gpus-per-node={gpus}"] * bool(gpus) + [f"--exclude={poorer}"] * bool(poorer)
        # The user's arguments may end in a program, such as a container's.
        return CommandLine(
            ["srun", *options, *self._options, *self._extra, *argv], env | STEP_OUTLIVES_OOM
        )

    def corrections(self, launched: Env, threads: int) -> Env:
        """Programs size their pools by this, which a step of the whole host does not set."""
        return {} if self.is_told_how_to_bind else {"SLURM_CPUS_PER_TASK": str(threads)}


def are_unequal(gpus: dict[str, int]) -> bool:
    """A step has the same number of GPUs on each of its hosts, and they are the first ones."""
    return len(set(filter(None, gpus.values()))) > 1


def gpus_of_step(gpus: dict[str, int], hosts: Sequence[str]) -> tuple[int, str]:
    """How many GPUs a step on these hosts can have on each, and the nodes that it must exclude.

    Slurm refuses the step if any node of the job has fewer, even one that is not listed.
    """
    fewest = min(gpus.values(), default=0)
    each = min(gpus.get(host, fewest) for host in hosts)
    return each, ",".join(host for host, count in gpus.items() if count < each)


def _mpi_plugin(library: str) -> str:
    """One of the site's plugins that suits the MPI library that describes itself like this."""
    wanted = ["pmix", "pmi2"] if OPEN_MPI in library else ["cray_shasta"] * ("CRAY" in library)
    wanted += ["pmi2", "pmix"]
    offered = output_of("srun", "--mpi=list").split()
    plugin = next((name for name in wanted if name in offered), None)
    if plugin is None:
        raise RuntimeError(
            "`srun --mpi=list` offers neither pmi2 nor pmix. Name your site's plugin, as in "
            "`launcher_args=['--mpi=NAME']`, or pass `launcher='mpiexec'`."
        )
    return plugin
