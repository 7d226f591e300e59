"""The driver's view of one small job: its supervisors, and how its processes came to end."""

from __future__ import annotations

import dataclasses
import enum
import math
import signal
from collections.abc import Callable

from optuna_mn._cluster.driver.launcher_process import LauncherProcess
from optuna_mn._cluster.driver.slots import Slots
from optuna_mn._cluster.wire import messages, tcp
from optuna_mn._cluster.wire.listener import Closed, Peer

# When a whole allocation is signalled, the driver may be the last to hear of it.
SETTLE_SECONDS = 2.0
TIME_TO_LOAD = 900.0
TIME_TO_DIE = 60.0
_TIME_TO_ANSWER = 2.0


class State(enum.Enum):
    CONNECTING = enum.auto()
    LOADING = enum.auto()
    READY = enum.auto()
    """They are idle, or running a trial."""
    KILLING = enum.auto()
    GONE = enum.auto()


@dataclasses.dataclass
class Rank:
    supervisor: Peer | None = None
    link: Peer | None = None
    """The connection of the rank's own process, which closes when that is gone."""
    hello: messages.Hello | None = None
    log: str | None = None
    last_words: messages.Killing | None = None
    is_gone: bool = False


@dataclasses.dataclass
class Exits:
    """What has happened to the processes, other than at the driver's order."""

    statuses: dict[int, int | None] = dataclasses.field(default_factory=dict)
    """Each rank's status, in the order of their ends. It is None if the supervisor went too."""
    lost: list[int] = dataclasses.field(default_factory=list)
    """The ranks whose host stopped answering."""
    signal: tuple[int, int] | None = None
    """The first rank to get Ctrl-C or SIGTERM, and which of them."""
    problem: str | None = None
    """Why they could not start."""
    survivors: bool = False
    """Some process has outlasted SIGKILL."""


def ignore(rank: int, message: object, waited: float) -> None:
    """The listener of workers that have no trial."""


class WorkerGroup:
    """It keeps its own deadlines, on a clock that only `advance` moves.

    Whatever is not about the processes themselves goes to `listener`, as do their exits. It also
    gets the longest time for which the message can have waited for the driver.
    """

    def __init__(
        self, slots: Slots, launcher_process: LauncherProcess, patience: float, grace: float
    ) -> None:
        self.slots = slots
        self.launcher_process = launcher_process
        self.state = State.CONNECTING
        self.ranks = [Rank() for _ in slots]
        self.exits = Exits()
        self.was_ready = False
        self.is_leaving = False
        """They take no more trials."""
        self.has_gpus = False
        self.listener: Callable[[int, object, float], None] = ignore
        self._patience = patience
        self._grace = grace
        self._now = self._since = 0.0
        self._kill_at = math.inf
        self._settled_at = -math.inf
        self._awaits_all_exits = False
        self._dump_stacks = False
        self._escalations = [launcher_process.terminate, launcher_process.kill]

    @property
    def is_connected(self) -> bool:
        return all(rank.hello and rank.link for rank in self.ranks)

    def attach(self, peer: Peer, hello: messages.Hello | messages.LinkHello) -> None:
        rank = self.ranks[hello.rank]
        if isinstance(hello, messages.LinkHello):
            rank.link = peer
        else:
            rank.supervisor, rank.hello = peer, hello
            tcp.give_up_after(peer.socket, messages.DRIVER_PATIENCE)
        if self.state is not State.CONNECTING:
            peer.close()

    def start(self, starts: list[messages.Start]) -> None:
        """Start each rank's process."""
        for rank, start in zip(self.ranks, starts, strict=True):
            assert rank.supervisor is not None
            rank.supervisor.send(start)
        if self.state is State.CONNECTING:
            self.state, self._since = State.LOADING, self._now

    def become_ready(self) -> None:
        if self.state in (State.CONNECTING, State.LOADING):
            self.state, self.was_ready = State.READY, True

    def tell(self, rank: int, message: object) -> None:
        """Send a message to a rank's own process."""
        if link := self.ranks[rank].link:
            link.send(message)

    def signal(self, signum: int) -> None:
        """Pass a signal to every rank, and kill them once their handlers have had their time."""
        self.exits.signal, self._settled_at = self.exits.signal or (0, signum), -math.inf
        for rank in self.ranks:
            if rank.supervisor:
                rank.supervisor.send(messages.Signal(signum))
        self.await_exits(self._grace)

    def let_ranks_exit(self) -> None:
        """From now on, one rank's exit does not end the others."""
        self._awaits_all_exits = True

    def await_exits(self, seconds: float) -> None:
        """Give every rank this long to exit by itself, even if another has exited."""
        self.let_ranks_exit()
        self.kill(after=seconds)

    def kill(self, *, after: float = 0.0, dump_stacks: bool = False) -> None:
        self.is_leaving = True
        if self._now + after < self._kill_at:
            self._kill_at, self._dump_stacks = self._now + after, dump_stacks

    def cannot_start(self, problem: str) -> None:
        self.exits.problem = self.exits.problem or problem
        self.kill()

    def receive(self, index: int, peer: Peer, message: object, waited: float) -> None:
        rank = self.ranks[index]
        match message:
            case messages.Signalled(signum, reached):
                self._on_signal(index if reached is None else reached, signum)
            case messages.Exited(status):
                self._on_exit(index, status)
                self.listener(index, message, waited)
            case messages.Killing():
                rank.last_words = message
            case messages.Gone():
                rank.is_gone = True
            case Closed(host_lost=True) if peer is rank.supervisor:
                # Its supervisor has less patience, and has killed the rank by self._now.
                rank.is_gone = True
                self.exits.lost.append(index)
                self.kill()
            case Closed() if peer is rank.supervisor and self.state is not State.KILLING:
                self._settled_at = max(self._settled_at, self._now + SETTLE_SECONDS / 2)
                self._on_exit(index, None)
                self.kill()
            case Closed():
                pass
            case _:
                self.listener(index, message, waited)

    def advance(self, seconds: float) -> None:
        self._now += seconds
        if self.state is State.CONNECTING and not self.is_leaving:
            if self.launcher_process.any_has_exited:
                self.cannot_start("The launcher exited.")
            elif self._now - self._since > self._patience and not self.is_connected:
                self.cannot_start(f"Not all had connected after {self._patience:g} s.")
        elif self.state is State.LOADING and self._now - self._since > TIME_TO_LOAD:
            self.cannot_start(f"They were not ready after {TIME_TO_LOAD:g} s.")
        if self._now >= self._kill_at and self.state not in (State.KILLING, State.GONE):
            self._kill()
        if self.state is State.KILLING:
            self._await_deaths()

    def hang_up(self) -> None:
        for peer in (peer for rank in self.ranks for peer in (rank.supervisor, rank.link)):
            if peer:
                peer.close()

    def _on_signal(self, rank: int, signum: int) -> None:
        # A launcher may answer one rank's death by signalling the others.
        has_failed = any(status != 0 for status in self.exits.statuses.values())
        if self.exits.signal is None and not has_failed and self.state is not State.KILLING:
            self.exits.signal, self._settled_at = (rank, signum), self._now + SETTLE_SECONDS
            self.await_exits(self._grace)

    def _on_exit(self, rank: int, status: int | None) -> None:
        if status in (-signal.SIGINT, -signal.SIGTERM):
            self._on_signal(rank, -(status or 0))
        self.exits.statuses.setdefault(rank, status)
        if len(self.exits.statuses) == len(self.ranks) or not self._awaits_all_exits:
            self.kill()

    def _kill(self) -> None:
        self.state, self._since = State.KILLING, self._now
        for rank in self.ranks:
            if rank.supervisor:
                rank.supervisor.send(messages.Kill(rank.log, self._dump_stacks))

    def _await_deaths(self) -> None:
        waited = self._now - self._since
        for index, rank in enumerate(self.ranks):
            peer = None if rank.is_gone else rank.supervisor
            if peer and peer.is_open and tcp.silent_for(peer.socket) >= messages.DRIVER_PATIENCE:
                self.receive(index, peer, Closed(host_lost=True), 0.0)
        # A supervisor that never came, has vanished or is frozen is left to its launcher.
        unanswered = [rank for rank in self.ranks if not (rank.last_words or rank.is_gone)]
        is_overdue = waited >= _TIME_TO_ANSWER * (3 - len(self._escalations))
        has_vanished = any(not (rank.supervisor and rank.supervisor.is_open) for rank in unanswered)
        others_are_gone = all(rank.is_gone for rank in self.ranks if rank.last_words)
        is_early = has_vanished and others_are_gone and waited >= 0.2 * (3 - len(self._escalations))
        if unanswered and self._escalations and (is_overdue or is_early):
            self._escalations.pop(0)()
        if all(map(self._is_gone, self.ranks)) and self._now >= self._settled_at:
            self.state = State.GONE
        elif waited > TIME_TO_DIE:
            self.state, self.exits.survivors = State.GONE, True

    def _is_gone(self, rank: Rank) -> bool:
        if rank.is_gone:
            return True
        is_connected = any(peer and peer.is_open for peer in (rank.supervisor, rank.link))
        return not is_connected and (rank.last_words is not None or not self._escalations)
