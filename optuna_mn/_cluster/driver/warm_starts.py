"""Deciding what each agent imports, and saying why workers are started cold."""

from __future__ import annotations

import dataclasses

from optuna_mn._cluster.driver.config import ClusterConfig
from optuna_mn._cluster.driver.slots import Slot
from optuna_mn._cluster.sites import environment
from optuna_mn._cluster.wire import messages
from optuna_mn._comm.environment import LOOPBACK
from optuna_mn._log import logger

# OpenMP chooses its threads' cores by these as it is loaded, so all forks would get the same ones.
_PLACE_THREADS = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")


class WarmStarts:
    def __init__(self, config: ClusterConfig, preload: messages.Preload) -> None:
        self._config = config
        self._preload = preload if config.cluster.preload else messages.Preload()
        self._cold: dict[str, str] = {}
        """The hosts whose workers are started cold, each with the reason."""

    def order_for(self, host: str, hello: messages.Hello) -> messages.Preload:
        config, slots = self._config, (Slot(host, 0),)
        placing = [name for name in _PLACE_THREADS if hello.env.get(name)]
        if self._preload.modules and placing and hello.env[placing[0]].lower() != "false":
            self.give_up(host, f"{placing[0]} is set, which a forked worker could not obey")
        if host in self._cold or not self._preload.modules:
            return messages.Preload()
        hellos = environment.below_agents(config.allocation.site, slots, [hello])
        try:
            [(env, cpus)] = environment.for_ranks(
                config.cluster,
                config.allocation,
                config.launcher,
                slots,
                hellos,
                LOOPBACK,
                environment.Role.RANK,
            )
        except ValueError:
            # No rank can start there, and the first group says why.
            return messages.Preload()
        return dataclasses.replace(self._preload, env=env, cpus=cpus)

    def give_up(self, host: str, reason: str) -> None:
        if reason not in self._cold.values():
            logger.warning(
                f"Workers on {host} are started cold, so each imports torch anew: {reason}. "
                "`Cluster(..., preload=False)` does that from the start, with no warning."
            )
        self._cold[host] = reason
