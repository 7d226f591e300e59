"""PBS, whose host file repeats a host's name once for each rank."""

from __future__ import annotations

import os

from optuna_mn._cluster import host_slots
from optuna_mn._cluster.cluster import Cluster
from optuna_mn._cluster.sites.allocation import Host, slots_of_like_hosts
from optuna_mn._cluster.sites.remote_shell import SiteWithRemoteShell


class Pbs(SiteWithRemoteShell):
    name = "PBS"
    job_variable = "PBS_NODEFILE"
    program = "pbs_tmrsh"
    hydra_launcher = "rsh"

    @property
    def shell(self) -> str | None:
        return super().shell and os.path.join(os.path.dirname(__file__), "launchers/pbs_shell.sh")

    def hosts(self, cluster: Cluster) -> tuple[Host, ...]:
        ranks = host_slots.of_file(os.environ[self.job_variable])
        return slots_of_like_hosts(cluster, ranks, are_cores=False)
