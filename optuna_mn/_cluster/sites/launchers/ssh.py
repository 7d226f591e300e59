"""Starting an agent over ``ssh``, which needs no MPI."""

from __future__ import annotations

import json
import shlex
import shutil
import sys
from collections.abc import Collection, Sequence

from optuna_mn._cluster.driver.slots import Slots
from optuna_mn._cluster.host import remote
from optuna_mn._cluster.sites.launchers.launcher import (
    SSH_PATIENCE,
    CommandLine,
    Env,
    Launcher,
    for_other_hosts,
)

# Python may need these to start at all. Everything else goes to its input, the key too.
_FOR_PYTHON = ("LD_LIBRARY_PATH", "PYTHONHOME")


class Ssh(Launcher):
    """It logs in to the hosts in `others`. On the driver's own host it runs the line as it is."""

    def __init__(self, extra: Sequence[str], others: Collection[str]) -> None:
        # None of ssh's options is about tasks, though `-c` and `-m` look so.
        super().__init__()
        if others and not shutil.which("ssh"):
            raise FileNotFoundError(
                "Workers on other hosts are started with `ssh`, which is not on the PATH. Install "
                "it, or load an MPI and pass `launcher='mpiexec'`."
            )
        if others:
            self.patience = SSH_PATIENCE
        self._others = set(others)
        # Nobody could answer a question, such as for a password.
        self._ssh = ["ssh", *extra, "-T", "-x", "-o", "BatchMode=yes"]

    def command_line(self, slots: Slots, argv: Sequence[str], env: Env) -> CommandLine:
        [(host, _)] = slots
        if host not in self._others:
            return CommandLine(list(argv), env)
        needed = [f"{name}={env[name]}" for name in _FOR_PYTHON if name in env]
        start = shlex.join(["exec", "env", *needed, sys.executable, "-S", remote.__file__])
        request = json.dumps([list(argv), for_other_hosts(env)]).encode()
        return CommandLine([*self._ssh, host, start], env, request)
