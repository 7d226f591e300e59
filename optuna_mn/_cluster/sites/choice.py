"""Choosing the site that a `Cluster` runs on, and its launcher."""

from __future__ import annotations

import dataclasses
import os

from optuna_mn._cluster.cluster import Cluster
from optuna_mn._cluster.host import gpus
from optuna_mn._cluster.sites.allocation import Allocation, Host, Site, first_slots, shared_slots
from optuna_mn._cluster.sites.grid_engine import GridEngine
from optuna_mn._cluster.sites.launchers import mpiexec
from optuna_mn._cluster.sites.launchers.launcher import Launcher
from optuna_mn._cluster.sites.launchers.ssh import Ssh
from optuna_mn._cluster.sites.local import ThisMachine
from optuna_mn._cluster.sites.lsf import Lsf
from optuna_mn._cluster.sites.pbs import Pbs
from optuna_mn._cluster.sites.slurm import Slurm

_SCHEDULERS: tuple[type[Site], ...] = (Slurm, Pbs, GridEngine, Lsf)


def discover(cluster: Cluster) -> Allocation:
    present = (each for each in _SCHEDULERS if os.environ.get(each.job_variable))
    site = next(present, ThisMachine)()
    if cluster.trials_per_gpu == 1:
        return Allocation(site, _hosts(site, cluster))
    with_all_gpus = _hosts(site, dataclasses.replace(cluster, ranks=None))
    return Allocation(site, shared_slots(with_all_gpus, cluster.trials_per_gpu, cluster.ranks))


def _hosts(site: Site, cluster: Cluster) -> tuple[Host, ...]:
    if cluster.hosts is None:
        return site.hosts(cluster)
    # The hosts are taken to be like this one, which may also be a login node with no GPU.
    count = len(gpus.visible(os.environ).names)
    hosts = [Host(name, slots, has_gpus=slots <= count) for name, slots in cluster.hosts.items()]
    return first_slots(hosts, cluster.ranks, "`hosts` has")


def launcher_for(cluster: Cluster, allocation: Allocation) -> Launcher:
    site, name, extra = allocation.site, cluster.launcher, cluster.launcher_args
    if name == "srun" or (name is None and cluster.hosts is None):
        if own := site.launcher(cluster):
            return own
        if name:
            raise ValueError(
                "`launcher='srun'` needs a Slurm job and Slurm's commands. Run the script under "
                "`sbatch` or `salloc`, or choose another launcher."
            )
    if name is None and cluster.framework == "torch":
        # On this host alone, ssh is never run, so it would drop the arguments.
        needs_no_mpiexec = not extra if allocation.is_local else not mpiexec.find()
        name = "ssh" if needs_no_mpiexec else None
    if name == "ssh":
        return Ssh(extra, [host for host in allocation.slots if not site.is_this_host(host)])
    launcher = mpiexec.Mpiexec(
        name or "mpiexec", extra, site.for_mpiexec, is_local=allocation.is_local
    )
    launcher.spans_alike = site.has_unequal_hosts
    return launcher
