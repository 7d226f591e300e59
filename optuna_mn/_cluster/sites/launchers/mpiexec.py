"""Starting processes with ``mpiexec``, on this machine or on others."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Sequence

from optuna_mn._cluster.command.mpi_libraries import MPICH, OPEN_MPI
from optuna_mn._cluster.driver.slots import Slots, hosts_of
from optuna_mn._cluster.sites.launchers.launcher import (
    SSH_PATIENCE,
    CommandLine,
    Env,
    Launcher,
    for_other_hosts,
    output_of,
)

# By default sshd drops connections while more than ten are logging in.
_MOST_LOGINS = 8


def find(program: str = "mpiexec") -> str | None:
    # An MPI from a wheel puts it beside Python, which need not be on the PATH.
    path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    return shutil.which(program, path=path)


class Mpiexec(Launcher):
    rank_variables = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID", "PMI_ID")

    def __init__(
        self, program: str, extra: Sequence[str], defaults: Env, *, is_local: bool
    ) -> None:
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
        # Intel's mpiexec would bind each trial's ranks as if they had their hosts to themselves.
        self._defaults = defaults | {"I_MPI_PIN": "off"}
        if not is_local:
            self.patience, self.most_at_once = SSH_PATIENCE, _MOST_LOGINS

    def command_line(self, slots: Slots, argv: Sequence[str], env: Env) -> CommandLine:
        hosts = ["localhost"] if self._is_local and not self._is_pals else hosts_of(slots)
        each = len(slots) // len(hosts)
        places = ",".join(f"{host}:{each}" for host in hosts)
        # Left to themselves, these two would bind every trial to the same first cores.
        if self.mpi_family == OPEN_MPI:
            options = ["--host", places, "--oversubscribe"]
            options += [] if self.is_told_how_to_bind else ["--bind-to", "none"]
            options += [word for name in for_other_hosts(env) for word in ("-x", name)]
        elif self._is_pals:
            options = ["--hosts", ",".join(hosts), "--ppn", str(each), "--cpu-bind", "none"]
        else:
            options = ["-hosts", places]
        line = [self._program, *options, "-n", str(len(slots)), *self._extra, *argv]
        return CommandLine(line, self._defaults | env)

    def corrections(self, launched: Env, threads: int) -> Env:
        """Open MPI puts its folder first, and /usr/bin would then hide the user's `python`."""
        own = os.environ.get("PATH")
        if not (self.mpi_family == OPEN_MPI and own and "PATH" in launched):
            return {}
        folder = re.escape(os.path.dirname(self._program))
        added = f"(?<![^:])(?:{folder}:)+(?={re.escape(own)}(?:$|:))"
        return {"PATH": re.sub(added, "", launched["PATH"], count=1)}
