"""Choosing the site that a `Cluster` runs on, and its launcher."""

from __future__ import annotations

import os

from optuna_mn._cluster.cluster import Cluster
from optuna_mn._cluster.sites.allocation import Allocation, Host, Site, first_slots
from optuna_mn._cluster.sites.launchers.direct import Direct
from optuna_mn._cluster.sites.launchers.launcher import Launcher
from optuna_mn._cluster.sites.launchers.mpiexec import Mpiexec
from optuna_mn._cluster.sites.local import ThisMachine
from optuna_mn._cluster.sites.slurm import Slurm

_SCHEDULERS: tuple[type[Site], ...] = (Slurm,)


def discover(cluster: Cluster) -> Allocation:
    present = (each for each in _SCHEDULERS if os.environ.get(each.job_variable))
    site = next(present, ThisMachine)()
    if cluster.hosts is None:
        return Allocation(site, site.hosts(cluster))
    hosts = [Host(name, slots) for name, slots in cluster.hosts.items()]
    return Allocation(site, first_slots(hosts, cluster.ranks, "`hosts` has"))


def launcher_for(cluster: Cluster, allocation: Allocation) -> Launcher:
    if cluster.hosts is None and (own := allocation.site.launcher(cluster)):
        return own
    if cluster.framework != "torch" or cluster.launcher_args or not allocation.is_local:
        return Mpiexec(
            cluster.launcher_args, allocation.site.for_mpiexec(), is_local=allocation.is_local
        )
    return Direct()
