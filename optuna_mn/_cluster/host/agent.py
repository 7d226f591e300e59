"""The one process that a launcher starts on each host for a search with the framework "torch".

It imports what workers need, and forks a supervisor for each rank that the driver asks for. So a
trial needs no launcher, and its workers, which the supervisors fork in turn, are warm. The agent
ends when the driver hangs up or is lost, and leaves no process behind.
"""

from __future__ import annotations

import dataclasses
import json
import os
import signal
import sys
import time

from optuna_mn._cluster.host import entry, parent, supervisor, warm
from optuna_mn._cluster.wire import messages, tcp
from optuna_mn._cluster.wire.outbox import Outbox

# Each supervisor finds out by itself that the driver is lost, up to this much later than we do.
_TIME_FOR_SUPERVISORS = 3.0
_POLL_SECONDS = 0.02


def main() -> None:
    line, launched = [sys.executable, *sys.orig_argv[1:]], _environment_at_launch()
    agent_id, *rest = sys.argv[1:]
    contact = tcp.Contact.from_launch(rest)
    # A worker's own handlers are what the imports make of these. Signals wait until then.
    signal.pthread_sigmask(signal.SIG_BLOCK, parent.STOP_SIGNALS)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    hello, driver = supervisor.describe_host(), contact.connect()
    contact = contact.narrowed_to(driver)
    tcp.give_up_after(driver.socket, messages.SUPERVISOR_PATIENCE)
    driver.send(messages.AgentHello(int(agent_id), hello))
    order: messages.Preload = driver.receive()
    try:
        with driver.dying_if_closed():
            imported_env = warm.preload(order) if order.modules else {}
    except warm.UnfitToFork as unfit:
        driver.send(messages.CannotPreload(str(unfit)))
        os.sched_setaffinity(0, [cpu for core in hello.cores for cpu in core])
        # Only a new program gives back what the imports have taken, such as a GPU's memory.
        os.execve(sys.executable, line, launched)
    agent = Agent(driver)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, parent.STOP_SIGNALS)
    driver.send(messages.AgentReady())
    if forked := agent.run():
        hello = dataclasses.replace(hello, group_id=forked[0], rank=forked[1])
        if env := supervisor.supervise(contact, hello, forks=bool(order.modules)):
            return warm.run_worker(env | imported_env)
    # Taking torch down in order would cost a second, and nothing here needs it.
    os._exit(0)


def _environment_at_launch() -> dict[str, str]:
    return os.environ | {entry.PATH_VARIABLE: json.dumps(sys.path)}


class Agent:
    def __init__(self, driver: tcp.Connection) -> None:
        self._driver = driver
        self._outbox = Outbox(driver.socket.sendall)
        self._events = parent.Events(driver)
        self._supervisors: dict[int, tuple[int, int]] = {}
        """The group and the rank of each, by its process id."""
        self._helpers = parent.children()
        """What a wrapper has started before it became the agent, such as a container's mounts."""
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
            self._may_have_strays = self._kill_strays()
        for group_id, rank in gone:
            self._outbox.put(messages.SupervisorEnded(group_id, rank))

    def _kill_strays(self) -> bool:
        return parent.kill_descendants(spared={*self._supervisors, *self._helpers})

    def _end(self) -> None:
        self._driver.abort()
        for pid in self._supervisors:
            os.kill(pid, signal.SIGCONT)
        deadline = time.monotonic() + _TIME_FOR_SUPERVISORS
        while self._kill_strays() or self._supervisors:
            time.sleep(_POLL_SECONDS)
            for pid, _ in parent.reap():
                self._supervisors.pop(pid, None)
            if time.monotonic() > deadline:
                self._supervisors.clear()
