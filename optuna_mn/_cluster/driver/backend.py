"""The driver's only contact with processes, sockets and time, so that a test can replace it."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable

from optuna_mn._cluster.driver.config import ClusterConfig
from optuna_mn._cluster.driver.launcher_process import LauncherProcess
from optuna_mn._cluster.driver.slots import Slot, Slots
from optuna_mn._cluster.host import entry
from optuna_mn._cluster.sites import environment
from optuna_mn._cluster.wire import tcp
from optuna_mn._cluster.wire.listener import Listener, Peer
from optuna_mn._comm.environment import LOOPBACK


class Backend:
    def __init__(self, config: ClusterConfig) -> None:
        self._launcher = config.launcher
        self._site = config.allocation.site
        self._addresses = environment.driver_addresses(config.allocation)
        address = LOOPBACK if self._addresses == [LOOPBACK] else ""
        # Each rank has two connections, and each agent one and a file for its launcher's output.
        slots = config.allocation.slots
        self._listener = Listener(address, 2 * (sum(slots.values()) + len(slots)))

    def now(self) -> float:
        return time.monotonic()

    def launch(self, group_id: int, slots: Slots) -> LauncherProcess:
        """Its `start` starts a supervisor on each slot. They connect, and show up in `poll`."""
        variables = ",".join(self._launcher.rank_variables)
        return self._launch(slots, "supervisor", str(group_id), variables)

    def launch_agent(self, agent_id: int, host: str) -> LauncherProcess:
        """The same for a host's agent."""
        return self._launch((Slot(host, 0),), "agent", str(agent_id))

    def listen(self, on_arrival: Callable[[Peer, object], None]) -> None:
        """Read at all times from now on. Any thread may show `on_arrival` a message."""
        self._listener.start(on_arrival)

    def poll(self, seconds: float) -> list[tuple[Peer, object]]:
        """The messages that have arrived. It waits for `seconds` at most if there are none."""
        return self._listener.poll(seconds)

    def close(self) -> None:
        """Hang up, which makes any supervisor that is left kill its rank."""
        self._listener.close()

    def _launch(self, slots: Slots, *arguments: str) -> LauncherProcess:
        listener = self._listener
        argv = [sys.executable, entry.__file__, *arguments, str(listener.port), *self._addresses]
        env = environment.for_launcher(self._site) | {tcp.KEY_VARIABLE: listener.key.hex()}
        return LauncherProcess(self._launcher.command_line(slots, argv, env))
