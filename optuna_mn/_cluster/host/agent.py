"""The one process that a launcher starts on each host for a search with the framework "torch".

It forks a supervisor for each rank that the driver asks for, so that a trial needs no launcher.
It ends when the driver hangs up or is lost, and leaves no process behind.
"""

from __future__ import annotations

import dataclasses
import os
import signal
import sys
import time

from optuna_mn._cluster.host import parent, supervisor
from optuna_mn._cluster.wire import messages, tcp
from optuna_mn._cluster.wire.outbox import Outbox

# Each supervisor finds out by itself that the driver is lost, up to this much later than we do.
_TIME_FOR_SUPERVISORS = 3.0
_POLL_SECONDS = 0.02


def main() -> None:
    agent_id, *rest = sys.argv[1:]
    contact = tcp.Contact.from_launch(rest)
    hello, driver = supervisor.describe_host(), contact.connect()
    contact = contact.narrowed_to(driver)
    tcp.give_up_after(driver.socket, messages.SUPERVISOR_PATIENCE)
    agent = Agent(driver)
    driver.send(messages.AgentHello(int(agent_id), hello))
    if forked := agent.run():
        group_id, rank = forked
        supervisor.supervise(contact, dataclasses.replace(hello, group_id=group_id, rank=rank))


class Agent:
    def __init__(self, driver: tcp.Connection) -> None:
        self._driver = driver
        self._outbox = Outbox(driver.socket.sendall)
        self._events = parent.Events(driver)
        self._supervisors: dict[int, tuple[int, int]] = {}
        """The group and the rank of each, by its process id."""
        self._may_have_strays = False
        """A supervisor that is killed leaves its rank's processes to us."""

    def run(self) -> tuple[int, int] | None:
        """It also returns in each forked child, with the group and the rank to supervise."""
        parent.adopt_orphans()
        try:
            while True:
                for signum in self._events.wait().intersection(parent.STOP_SIGNALS):
                    self._outbox.put(messages.Signalled(signum))
                self._reap()
                for message in self._driver.arrived():
                    if forked := self._obey(message):
                        return forked
        except (EOFError, OSError):
            self._end()
            return None

    def _obey(self, message: object) -> tuple[int, int] | None:
        match message:
            case messages.Receipt():
                self._outbox.on_receipt()
                return None
            case messages.StartRanks(group_id, ranks):
                for rank in ranks:
                    if self._fork(group_id, rank):
                        return group_id, rank
            case messages.KillRanks(group_id):
                for pid, (group, _) in self._supervisors.items():
                    if group == group_id:
                        os.kill(pid, signal.SIGKILL)
        self._outbox.put(messages.Obeyed())
        return None

    def _fork(self, group_id: int, rank: int) -> bool:
        """Return whether this is the child."""
        try:
            pid = self._events.fork()
        except OSError as error:
            self._outbox.put(messages.SupervisorEnded(group_id, rank, error))
            return False
        if pid:
            self._supervisors[pid] = group_id, rank
            return False
        # A rank that signals its process group must reach no other rank.
        os.setsid()
        # A supervisor that is stopped then wakes up, and ends its rank when the driver says so.
        parent.on_parents_death(signal.SIGCONT)
        return True

    def _reap(self) -> None:
        ended = {pid: status for pid, status in parent.reap() if pid in self._supervisors}
        gone = [self._supervisors.pop(pid) for pid in ended]
        if self._may_have_strays or any(ended.values()):
            self._may_have_strays = parent.kill_descendants(spared=self._supervisors)
        for group_id, rank in gone:
            self._outbox.put(messages.SupervisorEnded(group_id, rank))

    def _end(self) -> None:
        self._driver.abort()
        for pid in self._supervisors:
            os.kill(pid, signal.SIGCONT)
        deadline = time.monotonic() + _TIME_FOR_SUPERVISORS
        while parent.kill_descendants(spared=self._supervisors) or self._supervisors:
            time.sleep(_POLL_SECONDS)
            for pid, _ in parent.reap():
                self._supervisors.pop(pid, None)
            if time.monotonic() > deadline:
                self._supervisors.clear()
