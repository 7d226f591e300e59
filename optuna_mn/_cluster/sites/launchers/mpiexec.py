"""Starting processes with ``mpiexec``, on this machine or on others."""

from __future__ import annotations

import itertools
import os
import re
import shutil
import sys
from collections.abc import Callable, Sequence

from optuna_mn._cluster.command.mpi_libraries import MPICH, OPEN_MPI
from optuna_mn._cluster.driver.slots import Slots, hosts_of
from optuna_mn._cluster.sites.launchers.launcher import (
    SSH_PATIENCE,
    CommandLine,
    Env,
    ForMpiexec,
    Launcher,
    for_other_hosts,
    output_of,
)

# By default sshd drops connections while more than ten are logging in.
_MOST_LOGINS = 8
_HYDRAS_OPTIONS = "HYDRA_LAUNCHER_EXTRA_ARGS"


def find(program: str = "mpiexec") -> str | None:
    # An MPI from a wheel puts it beside Python, which need not be on the PATH.
    path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    return shutil.which(program, path=path)


class Mpiexec(Launcher):
    rank_variables = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID", "PMI_ID")

    def __init__(
        self,
        program: str,
        extra: Sequence[str] = (),
        settings: Callable[[Sequence[str]], ForMpiexec] = lambda hosts: ForMpiexec({}),
        *,
        is_local: bool,
    ) -> None:
        """`settings` gives what the site needs for a launch on some hosts."""
        super().__init__(extra)
        if (found := find(program)) is None:
            where = (
                "is not a program that you may run" if os.sep in program else "is not on the PATH"
            )
            raise FileNotFoundError(
                f"Workers are started with `{program}`, which {where}. Load your cluster's MPI "
                "(such as `module load openmpi`), or install one with `pip install mpich`."
            )
        self._program = found
        version = output_of(found, "--version").partition("\n")[0].lower()
        if "open" in version or "spectrum" in version:
            self.mpi_family = OPEN_MPI
        elif "hydra" in version or "intel" in version:
            self.mpi_family = MPICH
        self._is_pals = version.startswith("mpiexec version")
        self._is_local = is_local
        self._settings = settings
        if not is_local:
            self.patience, self.most_at_once = SSH_PATIENCE, _MOST_LOGINS

    def command_line(self, slots: Slots, argv: Sequence[str], env: Env) -> CommandLine:
        hosts = ["localhost"] if self._is_local and not self._is_pals else hosts_of(slots)
        each = len(slots) // len(hosts)
        places = ",".join(f"{host}:{each}" for host in hosts)
        defaults, srun_option = self._settings(hosts_of(slots))
        folder_variable = None
        # Left to themselves, the first two would bind every trial to the same first cores.
        if self.mpi_family == OPEN_MPI:
            options = ["--host", places, "--oversubscribe"]
            options += [] if self.is_told_how_to_bind else ["--bind-to", "none"]
            options += [word for name in for_other_hosts(env) for word in ("-x", name)]
            if srun_option:
                # Release 5 overwrites this setting's variable.
                value = _added(env, "OMPI_MCA_plm_slurm_args", srun_option)
                options += ["--mca", "plm_slurm_args", value]
            # Release 5 cannot start among the files of a killed launcher that had its process id.
            if "PRTE_MCA_prte_tmpdir_base" not in env:
                folder_variable = "PRTE_MCA_prte_local_tmpdir_base"
        elif self._is_pals:
            options = ["--hosts", ",".join(hosts), "--ppn", str(each), "--cpu-bind", "none"]
        else:
            options = ["-hosts", places]
            chosen = self._hydras_launcher(env)
            if chosen not in (None, defaults.get("HYDRA_LAUNCHER")):
                defaults.pop("HYDRA_LAUNCHER_EXEC", None)
            if srun_option and chosen in (None, "slurm"):
                env = env | {_HYDRAS_OPTIONS: _added(env, _HYDRAS_OPTIONS, srun_option)}
        line = [self._program, *options, "-n", str(len(slots)), *self._extra, *argv]
        # Intel's mpiexec would bind each trial's ranks as if they had their hosts to themselves.
        env = defaults | {"I_MPI_PIN": "off"} | env
        return CommandLine(line, env, folder_variable=folder_variable)

    def _hydras_launcher(self, env: Env) -> str | None:
        """The user's choice of the way in which MPICH reaches a host, such as "ssh"."""
        after = dict(itertools.pairwise(self._extra))
        return after.get("-launcher") or after.get("-bootstrap") or env.get("HYDRA_LAUNCHER")

    def corrections(self, launched: Env, threads: int) -> Env:
        """Open MPI puts its folder first, and /usr/bin would then hide the user's `python`."""
        own = os.environ.get("PATH")
        if not (self.mpi_family == OPEN_MPI and own and "PATH" in launched):
            return {}
        folder = re.escape(os.path.dirname(self._program))
        added = f"(?<![^:])(?:{folder}:)+(?={re.escape(own)}(?:$|:))"
        return {"PATH": re.sub(added, "", launched["PATH"], count=1)}


def _added(env: Env, variable: str, option: str) -> str:
    """Recent releases of Slurm put an option of their own in such a variable."""
    return f"{env.get(variable, '')} {option}".strip()
