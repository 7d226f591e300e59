"""Starting processes with ``mpiexec``, on this machine or on others."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Sequence

from optuna_mn._cluster.driver.slots import Slots, hosts_of
from optuna_mn._cluster.sites.launchers.launcher import (
    CommandLine,
    Env,
    Launcher,
    for_other_hosts,
    output_of,
)


class Mpiexec(Launcher):
    rank_variables = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID", "PMI_ID")

    def __init__(self, extra: Sequence[str], defaults: Env, *, is_local: bool) -> None:
        super().__init__(extra)
        # An MPI from a wheel puts it beside Python, which need not be on the PATH.
        path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
        program = shutil.which("mpiexec", path=path)
        if program is None:
            raise FileNotFoundError(
                "Workers are started with `mpiexec`, which is not on the PATH. Load your cluster's "
                "MPI (such as `module load openmpi`), or install one with `pip install mpich`."
            )
        self._program = program
        self._is_open_mpi = "open" in output_of(program, "--version").partition("\n")[0].lower()
        self._is_local = is_local
        self._defaults = defaults
        if not is_local:
            # Ssh takes minutes to give up on a host that does not answer.
            self.patience = 30.0

    def command_lines(self, slots: Slots, argv: Sequence[str], env: Env) -> list[CommandLine]:
        hosts = ["localhost"] if self._is_local else hosts_of(slots)
        places = ",".join(f"{host}:{len(slots) // len(hosts)}" for host in hosts)
        if self._is_open_mpi:
            # Each mpiexec would bind its ranks to the same first cores.
            options = ["--host", places, "--oversubscribe", "--bind-to", "none"]
            options += [word for name in for_other_hosts(env) for word in ("-x", name)]
        else:
            options = ["-hosts", places]
        line = [self._program, *options, "-n", str(len(slots)), *self._extra, *argv]
        return [CommandLine(line, self._defaults | env)]

    def corrections(self, launched: Env, threads: int) -> Env:
        """Open MPI puts its folder first, and /usr/bin would then hide the user's `python`."""
        if not (self._is_open_mpi and (own := os.environ.get("PATH")) and "PATH" in launched):
            return {}
        folder = re.escape(os.path.dirname(self._program))
        added = f"(?<![^:])(?:{folder}:)+(?={re.escape(own)}(?:$|:))"
        return {"PATH": re.sub(added, "", launched["PATH"], count=1)}
