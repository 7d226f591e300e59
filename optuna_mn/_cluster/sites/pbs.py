"""PBS, whose host file repeats a host's name once for each rank."""

from __future__ import annotations

import os

from optuna_mn._cluster import host_slots
from optuna_mn._cluster.cluster import Cluster
from optuna_mn._cluster.sites.allocation import Host, Site, slots_of_like_hosts


class Pbs(Site):
    name = "PBS"
    job_variable = "PBS_NODEFILE"

    def hosts(self, cluster: Cluster) -> tuple[Host, ...]:
        ranks = host_slots.of_file(os.environ[self.job_variable])
        return slots_of_like_hosts(cluster, ranks, are_cores=False)
