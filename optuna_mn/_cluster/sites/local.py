"""This machine alone: its slots, and starting processes on it with no launcher."""

from __future__ import annotations

import os
import socket
from collections.abc import Sequence

from optuna_mn._cluster.cluster import Cluster
from optuna_mn._cluster.driver.slots import Slots
from optuna_mn._cluster.host import gpus
from optuna_mn._cluster.sites.allocation import Allocation, Host, check_gpus
from optuna_mn._cluster.sites.launcher import CommandLine, Launcher


def discover(cluster: Cluster) -> Allocation:
    count = len(gpus.visible())
    ranks = cluster.ranks or count or len(os.sched_getaffinity(0))
    check_gpus(cluster, ranks, count, "this machine")
    return Allocation((Host(socket.gethostname(), ranks),))


class Direct(Launcher):
    """Starts the processes on this host itself."""

    rank_variables = ("RANK",)

    def command_lines(self, slots: Slots, argv: Sequence[str]) -> list[CommandLine]:
        return [(list(argv), {"RANK": str(rank)}) for rank in range(len(slots))]
