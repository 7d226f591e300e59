"""This machine alone, with a slot for each of its GPUs or cores."""

from __future__ import annotations

import os
import socket

from optuna_mn._cluster.cluster import Cluster
from optuna_mn._cluster.host import gpus
from optuna_mn._cluster.sites.allocation import Host, Site, check_gpus


class ThisMachine(Site):
    name = "no scheduler"

    def hosts(self, cluster: Cluster) -> tuple[Host, ...]:
        count = len(gpus.visible(os.environ).names)
        ranks = cluster.ranks or count or len(os.sched_getaffinity(0))
        check_gpus(cluster, ranks, count, "this machine")
        return (Host(socket.gethostname(), ranks, has_gpus=ranks <= count),)
