"""The hosts that the user has listed."""

from __future__ import annotations

from optuna_mn._cluster.cluster import Cluster
from optuna_mn._cluster.sites.allocation import Allocation, Host, first_slots


def discover(cluster: Cluster) -> Allocation:
    assert cluster.hosts is not None
    hosts = [Host(name, slots) for name, slots in cluster.hosts.items()]
    return Allocation(first_slots(hosts, cluster.ranks, "`hosts` has"))
