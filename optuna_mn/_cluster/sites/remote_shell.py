"""What PBS and LSF share: a host's GPUs are given only to processes that they have started."""

from __future__ import annotations

import dataclasses
import functools
import os
import shutil
from collections.abc import Sequence

from optuna_mn._cluster.cluster import Cluster
from optuna_mn._cluster.host import gpus
from optuna_mn._cluster.sites.allocation import Host, Misfit, Site
from optuna_mn._cluster.sites.launchers.launcher import ForMpiexec
from optuna_mn._cluster.wire.messages import Hello


class SiteWithRemoteShell(Site):
    program: str
    """The scheduler's replacement for ssh."""
    hydra_launcher: str
    """What MPICH's mpiexec calls a program of that kind."""

    @property
    def shell(self) -> str | None:
        """What mpiexec is to call in place of ssh, if the scheduler's program is here."""
        return shutil.which(self.program)

    def for_mpiexec(self, hosts: Sequence[str]) -> ForMpiexec:
        """An Open MPI that was built for the scheduler prefers its own way to these."""
        if not (shell := self.shell):
            return ForMpiexec({})
        env = {"HYDRA_LAUNCHER": self.hydra_launcher, "HYDRA_LAUNCHER_EXEC": shell}
        for prefix in ("OMPI_MCA_plm_rsh", "PRTE_MCA_plm_ssh"):
            env |= {f"{prefix}_agent": shell, f"{prefix}_no_tree_spawn": "1"}
        return ForMpiexec(env)

    def own_gpus(self, cluster: Cluster, host: Host, hello: Hello, given: gpus.Gpus) -> gpus.Gpus:
        # A job may have been given the variable of the login from which it was submitted.
        login = hello.env.get("SSH_CONNECTION")
        if cluster.hosts or login in (None, os.environ.get("SSH_CONNECTION")):
            return given
        seen, ours = len(hello.gpus.names), self._gpus_on_each_host
        if not ours:
            return dataclasses.replace(given, names=())
        if seen > ours or not seen:
            raise Misfit(
                host.name,
                f"The job has {ours} GPU(s) on each host, but {host.name} was reached by ssh, and "
                f"{self.name} does not tell a login which they are. The others may be another "
                "job's.",
                f"Put `{self.program}` on the PATH and use an mpiexec, as from `pip install "
                "mpich`. If the job has its hosts to itself, list them in `hosts` instead.",
            )
        return given

    @functools.cached_property
    def _gpus_on_each_host(self) -> int:
        return len(gpus.visible(os.environ).names)
