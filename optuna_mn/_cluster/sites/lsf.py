"""LSF, which lists names and counts by turns in a variable."""

from __future__ import annotations

import os
import re

from optuna_mn._cluster import host_slots
from optuna_mn._cluster.cluster import Cluster
from optuna_mn._cluster.sites.allocation import Host, slots_of_like_hosts
from optuna_mn._cluster.sites.remote_shell import SiteWithRemoteShell


class Lsf(SiteWithRemoteShell):
    name = "LSF"
    job_variable = "LSB_MCPU_HOSTS"
    program = "blaunch"
    hydra_launcher = "lsf"

    def hosts(self, cluster: Cluster) -> tuple[Host, ...]:
        listed = os.environ[self.job_variable]
        if not re.fullmatch(r"\s*(\S+\s+\d+(\s+|$))+", listed):
            raise ValueError(
                f"{self.job_variable} must hold names and counts, as in 'node1 8 node2 8', not "
                f"{listed[:200]!r}. Unset it, or pass `hosts`."
            )
        pairs = enumerate(re.findall(r"\S+\s+\d+", listed), 1)
        cores = host_slots.of_lines(pairs, self.job_variable)
        return slots_of_like_hosts(cluster, cores, are_cores=True)
