"""The driver's only contact with processes, sockets and time, so that a test can replace it."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable

from optuna_mn._cluster.driver.config import ClusterConfig
from optuna_mn._cluster.driver.launcher_process import LauncherProcess
from optuna_mn._cluster.driver.slots import Slots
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
        self._listener = Listener(address, 2 * sum(config.allocation.slots.values()))

    def now(self) -> float:
        return time.monotonic()

    def launch(self, group_id: int, slots: Slots) -> LauncherProcess:
        """Its `start` starts a supervisor on each slot. They connect, and show up in `poll`."""
        launcher, listener = self._launcher, self._listener
        argv = [sys.executable, entry.__file__, "supervisor", str(group_id)]
        argv += [",".join(launcher.rank_variables), str(listener.port), *self._addresses]
        env = environment.for_launcher(self._site) | {tcp.KEY_VARIABLE: listener.key.hex()}
        return LauncherProcess(launcher.command_lines(slots, argv, env))

    def listen(self, on_arrival: Callable[[Peer, object], None]) -> None:
        """Read at all times from now on. Any thread may show `on_arrival` a message."""
        self._listener.start(on_arrival)

    def poll(self, seconds: float) -> list[tuple[Peer, object]]:
        """The messages that have arrived. It waits for `seconds` at most if there are none."""
        return self._listener.poll(seconds)

    def close(self) -> None:
        """Hang up, which makes any supervisor that is left kill its rank."""
        self._listener.close()
