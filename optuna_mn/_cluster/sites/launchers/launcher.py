"""What every site's launcher does: start one process on each of some slots."""

from __future__ import annotations

import abc
import functools
import math
import re
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from optuna_mn._cluster.driver.slots import Slots

Env = dict[str, str]
# Ssh takes minutes to give up on a host that does not answer.
SSH_PATIENCE = 30.0
_BINDING = re.compile(r"--?(cpu[-_]bind|bind-to|cpus-per-task)\b|-c\d*$")
# These say how many tasks there are, where they go, or what each of them gets.
_ABOUT_TASKS = re.compile(
    r"--?(ntasks[\w-]*|task-\w+log|\w+-per-task|(gpu|mem|tres)[-_]?bind|distribution|hint|mpi"
    r"|threads-per-core|(map|rank)-by|rankfile|cpu-(set|list)|ppn|perhost|npernode|np|depth)(=|$)"
    r"|-[nN]\d*$|-m$"
)


class CommandLine(NamedTuple):
    argv: list[str]
    env: Env
    input: bytes = b""
    folder_variable: str | None = None
    """Unless it is set, this is to name an empty folder that lasts as long as the launcher."""


class ForMpiexec(NamedTuple):
    """With these, an mpiexec gets what its scheduler's job has on some hosts."""

    env: Env
    """The user's own values win."""
    srun_option: str = ""
    """One more option for the srun that it calls."""


class Launcher(abc.ABC):
    rank_variables: tuple[str, ...] = ()
    """Where a launched process finds its rank."""
    patience = 300.0
    """The seconds that launched processes get to connect to the driver."""
    mpi_family: str | None = None
    """The family of MPI whose ranks it joins into one job, if that is known."""
    most_at_once = math.inf
    """How many launches may be on their way to one host."""
    spans_alike = False
    """Whether a launch on several hosts reaches only the devices that each of them has."""

    def __init__(self, extra: Sequence[str] = ()) -> None:
        self._extra = list(extra)
        self.is_told_how_to_bind = any(map(_BINDING.match, extra))
        """Whether the user's arguments choose the ranks' cores, which are then left as they are."""
        self.is_told_about_tasks = self.is_told_how_to_bind or any(map(_ABOUT_TASKS.match, extra))
        """Whether they are meant for each rank, so that it must be the launcher that starts it."""

    @abc.abstractmethod
    def command_line(self, slots: Slots, argv: Sequence[str], env: Env) -> CommandLine:
        """What the driver runs so that `argv` starts on each slot, with `env` carried there."""

    def corrections(self, launched: Env, threads: int) -> Env:
        """What a rank's environment needs on top of the one that its supervisor has."""
        return {}


def for_other_hosts(env: Env) -> Env:
    """For a launcher that carries only the variables that it is told to."""
    # A scheduler makes this folder on the driver's host alone.
    return {name: value for name, value in env.items() if name != "TMPDIR"}


@functools.cache
def output_of(*line: str) -> str:
    done = subprocess.run(line, capture_output=True, text=True, timeout=120, check=False)
    return done.stdout + done.stderr
