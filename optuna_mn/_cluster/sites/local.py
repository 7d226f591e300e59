"""This machine alone, with a slot for each of its GPUs or cores."""

from __future__ import annotations

import os
import socket

from optuna_mn._cluster.cluster import Cluster
from optuna_mn._cluster.host import gpus
from optuna_mn._cluster.sites.allocation import Allocation, Host, check_gpus


def discover(cluster: Cluster) -> Allocation:
    count = len(gpus.visible())
    ranks = cluster.ranks or count or len(os.sched_getaffinity(0))
    check_gpus(cluster, ranks, count, "this machine")
    return Allocation((Host(socket.gethostname(), ranks),))
