"""Noticing that Apptainer has kept a rank's variables from the program in its container."""

from __future__ import annotations

import contextlib
import math
import re
import time
from collections.abc import Callable

import psutil

from optuna_mn._cluster.host import gpus
from optuna_mn._cluster.wire import messages

# Apptainer and Singularity both set this in a container.
_MARK = "SINGULARITY_CONTAINER"
_FIRST_PAUSE = 0.1
_LACKS_A_RANK = re.compile(
    r"environment variable (RANK|WORLD_SIZE) expected|KeyError: '((LOCAL_)?RANK|WORLD_SIZE)'"
)

ADVICE = (
    "A container must let a rank's variables in, so leave out Apptainer's --cleanenv, --containall "
    "and --compat."
)


def lacks_its_rank(output: str) -> bool:
    """Whether a program has failed for want of a variable that it was given."""
    return bool(_LACKS_A_RANK.search(output))


class ContainerProbe:
    """Looks at the first process in a container, wherever in the command that is entered."""

    def __init__(self, start: messages.StartCommand, send: Callable[[object], None]) -> None:
        given = gpus.listed_in(start.env)
        self._needed = [given.variable] if given and given.names else []
        if start.has_other_ranks:
            self._needed.append("RANK" if "RANK" in start.env else "PET_NNODES")
        self._send = send
        self._began = time.monotonic()
        is_worth_looking = self._needed and _MARK not in start.env
        self.look_at = self._began + _FIRST_PAUSE if is_worth_looking else math.inf

    def look(self, *, is_last: bool = False) -> None:
        """A container lives as long as its training, so the pauses grow."""
        if is_last:
            return
        now = time.monotonic()
        self.look_at = now + max(_FIRST_PAUSE, (now - self._began) / 4)
        if (env := _first_containers_variables()) is None:
            return
        self.look_at = math.inf
        if missing := [name for name in self._needed if name and name not in env]:
            problem = (
                f"the command has entered a container without {' and '.join(missing)}, so ranks "
                f"would train alone, or share a GPU.\n{ADVICE} To keep the host's Python packages "
                "out, pass `--env PYTHONPATH= --env PYTHONNOUSERSITE=1` instead."
            )
            self._send(messages.Ambiguous(problem))


def _first_containers_variables() -> dict[str, str] | None:
    # A parent comes before its children, which may have been given fewer variables on purpose.
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if _MARK in (env := process.environ()):
                return env
    return None
