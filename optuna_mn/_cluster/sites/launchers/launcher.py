"""What every site's launcher does: start one process on each of a trial's slots."""

from __future__ import annotations

import abc
import functools
import subprocess
from collections.abc import Sequence

from optuna_mn._cluster.driver.slots import Slots

CommandLine = tuple[list[str], dict[str, str]]
"""A process's arguments, and what it needs in its environment."""


class Launcher(abc.ABC):
    rank_variables: tuple[str, ...]
    """Where a launched process finds its rank."""
    patience = 300.0
    """The seconds that launched processes get to connect to the driver."""

    @abc.abstractmethod
    def command_lines(self, slots: Slots, argv: Sequence[str]) -> list[CommandLine]: ...


@functools.cache
def output_of(*line: str) -> str:
    done = subprocess.run(line, capture_output=True, text=True, timeout=120, check=False)
    return done.stdout + done.stderr
