"""Choosing the site that a `Cluster` runs on, and its launcher."""

from __future__ import annotations

from optuna_mn._cluster.cluster import Cluster
from optuna_mn._cluster.sites import host_list, local, slurm
from optuna_mn._cluster.sites.allocation import Allocation
from optuna_mn._cluster.sites.launchers.direct import Direct
from optuna_mn._cluster.sites.launchers.launcher import Launcher
from optuna_mn._cluster.sites.launchers.mpiexec import Mpiexec
from optuna_mn._cluster.sites.launchers.srun import Srun


def discover(cluster: Cluster) -> Allocation:
    if cluster.hosts is not None:
        return host_list.discover(cluster)
    return slurm.discover(cluster) if slurm.is_present() else local.discover(cluster)


def launcher_for(cluster: Cluster, allocation: Allocation) -> Launcher:
    needs_mpi = cluster.framework != "torch"
    if allocation.is_slurm:
        return Srun(cluster.launcher_args, allocation, needs_mpi=needs_mpi)
    if needs_mpi or cluster.launcher_args or not allocation.is_local:
        return Mpiexec(cluster.launcher_args, is_local=allocation.is_local)
    return Direct()
