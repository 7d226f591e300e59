"""Grid Engine, whose host file has a line of name, slots and other fields for each queue."""

from __future__ import annotations

import os

from optuna_mn._cluster import host_slots
from optuna_mn._cluster.cluster import Cluster
from optuna_mn._cluster.sites.allocation import Host, Site, slots_of_like_hosts


class GridEngine(Site):
    name = "Grid Engine"
    job_variable = "PE_HOSTFILE"

    def hosts(self, cluster: Cluster) -> tuple[Host, ...]:
        path = os.environ[self.job_variable]
        lines = ((number, " ".join(line.split()[:2])) for number, line in host_slots.lines_of(path))
        cores = host_slots.of_lines(lines, f"the host file {path}")
        return slots_of_like_hosts(cluster, cores, are_cores=True)
