"""Starting processes on this machine, with no launcher."""

from __future__ import annotations

from collections.abc import Sequence

from optuna_mn._cluster.driver.slots import Slots
from optuna_mn._cluster.sites.launchers.launcher import CommandLine, Env, Launcher


class Direct(Launcher):
    """Starts the processes on this host itself."""

    rank_variables = ("RANK",)

    def command_lines(self, slots: Slots, argv: Sequence[str], env: Env) -> list[CommandLine]:
        return [CommandLine(list(argv), env | {"RANK": str(rank)}) for rank in range(len(slots))]
