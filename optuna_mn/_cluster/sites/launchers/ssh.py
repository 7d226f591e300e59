"""Starting processes over ``ssh``, which needs no MPI."""

from __future__ import annotations

import json
import shlex
import shutil
import sys
from collections.abc import Callable, Sequence

from optuna_mn._cluster.driver.slots import Slots, hosts_of
from optuna_mn._cluster.host import remote
from optuna_mn._cluster.sites.launchers.launcher import (
    MOST_LOGINS,
    SSH_PATIENCE,
    CommandLine,
    Env,
    Launcher,
    for_other_hosts,
)

# Python may need these to start at all. Everything else goes to its input, the key too.
_FOR_PYTHON = ("LD_LIBRARY_PATH", "PYTHONHOME")


class Ssh(Launcher):
    """It logs in once to each of a trial's hosts, other than this one."""

    rank_variables = (remote.RANK_VARIABLE,)
    patience = SSH_PATIENCE
    most_at_once = MOST_LOGINS

    def __init__(self, extra: Sequence[str], is_this_host: Callable[[str], bool]) -> None:
        super().__init__(extra)
        if not shutil.which("ssh"):
            raise FileNotFoundError(
                "Workers on other hosts are started with `ssh`, which is not on the PATH. Install "
                "it, or load an MPI and pass `launcher='mpiexec'`."
            )
        self._is_this_host = is_this_host

    def command_lines(self, slots: Slots, argv: Sequence[str], env: Env) -> list[CommandLine]:
        start = [sys.executable, "-S", remote.__file__]
        needed = [f"{name}={env[name]}" for name in _FOR_PYTHON if name in env]
        # Nobody could answer a question, such as for a password.
        ssh = ["ssh", *self._extra, "-T", "-x", "-o", "BatchMode=yes"]
        lines = []
        for host in hosts_of(slots):
            ranks = [rank for rank, slot in enumerate(slots) if slot.host == host]
            request = json.dumps([list(argv), for_other_hosts(env), ranks]).encode()
            login = [*ssh, host, shlex.join(["exec", "env", *needed, *start])]
            lines.append(CommandLine(start if self._is_this_host(host) else login, env, request))
        return lines
