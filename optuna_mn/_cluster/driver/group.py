"""The processes of one trial as the driver sees them, from their launch until they are gone."""

from __future__ import annotations

import dataclasses
import math
import signal
from collections.abc import Callable, Iterable

from optuna_mn._cluster.driver import states
from optuna_mn._cluster.driver.launcher_process import FIX_HOST, Starter, launch_failure
from optuna_mn._cluster.driver.slots import Slots
from optuna_mn._cluster.driver.states import (
    Busy,
    Connecting,
    Gone,
    Idle,
    Killing,
    KillStage,
    Leaving,
    Loading,
    Running,
    Starting,
)
from optuna_mn._cluster.wire import messages, protocol
from optuna_mn._cluster.wire.listener import Closed, Peer

# When a whole allocation is signalled, the driver may be the last to hear of it.
SETTLE_SECONDS = 2.0
TIME_TO_LOAD = 900.0
TIME_TO_DIE = 60.0
# The seconds after the order to kill at which each stage ends: if a supervisor has not answered,
# and if its connection has closed, so that it never will.
_STAGE_ENDS = {KillStage.SUPERVISORS_ASKED: (2.0, 0.2), KillStage.LAUNCHER_TERMINATED: (4.0, 0.4)}
SILENT = "has stopped answering"
_FIX_SETUP = "Correct the `Cluster`'s `setup`, which every rank calls with no arguments."


@dataclasses.dataclass
class Rank:
    supervisor: Peer | None = None
    link: Peer | None = None
    """The connection of the rank's own process, which closes when that is gone."""
    hello: messages.Hello | None = None
    log: str | None = None
    last_words: messages.Killing | None = None
    can_start: bool = False
    is_gone: bool = False


@dataclasses.dataclass
class Exits:
    """What has happened to the processes, other than at the driver's order."""

    statuses: dict[int, int | None] = dataclasses.field(default_factory=dict)
    """Each rank's status, in the order of their ends. It is None if the supervisor went too."""
    lost: list[int] = dataclasses.field(default_factory=list)
    """The ranks whose host is lost."""
    how_lost: str = SILENT
    """What can be said of that host."""
    signal: tuple[int, int] | None = None
    """The first rank to get Ctrl-C or SIGTERM, and which of them."""
    problem: str | None = None
    """Why they could not start."""
    unable: int | None = None
    """The rank that had that problem, if it is known."""
    fix: str | None = None
    """What the user can do about that problem, if it is known."""
    is_refused: bool = False
    """That problem is a mistake in the user's settings."""
    settled_at: float = -math.inf
    """Until this time, the driver may yet get the signal that has ended these processes."""

    @property
    def has_failure(self) -> bool:
        return any(status != 0 for status in self.statuses.values())

    def culprit_among(self, ranks: Iterable[int]) -> int:
        """A launcher kills every supervisor after one rank's end, so a known status comes first."""
        return min(ranks, key=lambda rank: self.statuses.get(rank) is None, default=0)


class WorkerGroup:
    """It has one `state`, which only its own methods change.

    Its deadlines are on a clock that only `advance` moves, so that the time which the driver
    spends in a callback is not held against the workers.

    Args:
        patience: The seconds that the supervisors get to connect.
        grace: The seconds that the ranks get to exit after a signal.
        on_event: Queues an event for the driver.
    """

    def __init__(
        self,
        group_id: int,
        slots: Slots,
        task: Starting,
        starter: Starter,
        *,
        patience: float,
        grace: float,
        on_event: Callable[[WorkerGroup, states.Event], None],
    ) -> None:
        self.id = group_id
        self.slots = slots
        self.state: states.State = Connecting(task)
        self.starter = starter
        self.started_at = task.since
        """When its supervisors were asked for, which may be long after an agent's launch."""
        self.ranks = [Rank() for _ in slots]
        self.exits = Exits()
        self._patience = patience
        self._grace = grace
        self._on_event = on_event
        self._now = 0.0

    @property
    def is_connected(self) -> bool:
        return all(rank.hello and rank.link for rank in self.ranks)

    @property
    def is_leaving(self) -> bool:
        """Whether it takes no more trials."""
        return isinstance(self.state, (Leaving, Killing, Gone))

    @property
    def was_ready(self) -> bool:
        return not isinstance(self.state.task, Starting)

    @property
    def attempt(self) -> states.Attempt | None:
        task = self.state.task
        return task.attempt if isinstance(task, Running) else None

    @property
    def task_since(self) -> float | None:
        """When the group was launched or was given its trial, unless that is over."""
        task = self.state.task
        return task.since if isinstance(task, (Starting, Running)) else None

    def notify(self, event: states.Event) -> None:
        self._on_event(self, event)

    # What the driver and the workloads order.

    def start(self, now: float) -> None:
        self.started_at = now
        self.starter.start()

    def start_ranks(
        self, starts: Iterable[messages.Start | messages.StandBy | messages.CheckLogs]
    ) -> None:
        """Have each supervisor start its rank's process, or check that it could."""
        for rank, start in zip(self.ranks, starts, strict=True):
            assert rank.supervisor is not None
            rank.supervisor.send(start)
        if isinstance(self.state, Connecting):
            self.state = Loading(self.state.task, self._now)

    def run(self, task: Running) -> None:
        """Begin an attempt, or note that the running one is to grow."""
        if isinstance(self.state, (Leaving, Killing, Gone)):
            self.state = dataclasses.replace(self.state, task=task)
        else:
            self.state = Busy(task)

    def finish_task(self, now: float) -> None:
        """The group has started, or its attempt is over. It is idle unless it is leaving."""
        if isinstance(self.state, (Leaving, Killing, Gone)):
            self.state = dataclasses.replace(self.state, task=None)
        else:
            self.state = Idle(now)

    def leave_to_grow(self, growth: states.Growing) -> None:
        """The attempt is over, and the group has been dismissed."""
        assert isinstance(self.state, (Leaving, Killing, Gone))
        self.state = dataclasses.replace(self.state, task=growth)

    def tell(self, rank: int, message: object) -> None:
        """Send a message to a rank's own process."""
        if link := self.ranks[rank].link:
            link.send(message)

    def signal(self, signum: int) -> None:
        """Pass a signal to every rank, and kill them once their handlers have had their time."""
        self.exits.signal, self.exits.settled_at = self.exits.signal or (0, signum), -math.inf
        self.ask_to_exit(signum)

    def ask_to_exit(self, signum: int) -> None:
        """The same, for a trial that has already failed, so the signal is not its cause."""
        for rank in self.ranks:
            if rank.supervisor:
                rank.supervisor.send(messages.Signal(signum))
        self.await_exits(self._grace)

    def await_exits(self, seconds: float) -> None:
        """Give every rank this long to exit by itself, even if another has exited."""
        self.kill(after=seconds)
        if isinstance(self.state, Leaving):
            self.state = dataclasses.replace(self.state, awaits_all_exits=True)

    def kill(self, *, after: float = 0.0, dump_stacks: bool = False) -> None:
        """The earliest of such orders counts. `advance` carries it out."""
        state, kill_at = self.state, self._now + after
        if not self.is_leaving:
            self.state = Leaving(state.task, kill_at, dump_stacks)
        elif isinstance(state, Leaving) and kill_at < state.kill_at:
            self.state = dataclasses.replace(state, kill_at=kill_at, dump_stacks=dump_stacks)

    def cannot_start(self, problem: str, rank: int | None = None, fix: str | None = None) -> None:
        if self.exits.problem is None:
            self.exits.problem, self.exits.unable, self.exits.fix = problem, rank, fix
        self.kill()

    def lose(self, ranks: Iterable[int], how: str) -> None:
        """The agent of these ranks is gone. After a signal, its launcher may have killed it."""
        if self.exits.signal is None and not self.exits.lost:
            self.exits.lost, self.exits.how_lost = list(ranks), how
            self.exits.settled_at = max(self.exits.settled_at, self._now + SETTLE_SECONDS / 2)
            self.kill()

    def pass_on(self, signum: int, ranks: list[int]) -> None:
        """A signal has reached the agent of these ranks, and perhaps not the ranks themselves."""
        self._on_signal(ranks[0], signum)
        for rank in ranks:
            if supervisor := self.ranks[rank].supervisor:
                supervisor.send(messages.Signal(signum))

    def hang_up(self) -> None:
        for peer in (peer for rank in self.ranks for peer in (rank.supervisor, rank.link)):
            if peer:
                peer.close()

    # What the processes say.

    def attach(self, peer: Peer, hello: messages.Hello | messages.LinkHello) -> None:
        rank = self.ranks[hello.rank]
        if isinstance(hello, messages.LinkHello):
            rank.link = peer
        else:
            rank.supervisor, rank.hello = peer, hello
            peer.give_up_after(messages.DRIVER_PATIENCE)
        if not isinstance(self.state, (Connecting, Leaving)):
            peer.close()

    def receive(self, index: int, peer: Peer, message: object) -> None:
        """Whatever is not about the processes goes to the attempt, as do their exits."""
        rank, is_killing = self.ranks[index], isinstance(self.state, Killing)
        match message:
            case protocol.Ready() if not is_killing:
                self.notify(states.BecameReady())
            case protocol.CannotLoad(traceback, is_of_setup=True):
                self.cannot_start(
                    f"On rank {index}, `setup` raised:\n{traceback}", index, _FIX_SETUP
                )
            case protocol.CannotLoad(traceback):
                self.cannot_start(f"Rank {index} could not load:\n{traceback}", index)
            case messages.CanStart() if not is_killing:
                rank.can_start = True
                if all(each.can_start for each in self.ranks):
                    self.notify(states.BecameReady())
            case messages.CannotStart(problem):
                self.cannot_start(f"Rank {index}: {problem}.", index, FIX_HOST)
            case messages.Signalled(signum, reached):
                self._on_signal(index if reached is None else reached, signum)
            case messages.Killing():
                rank.last_words = message
            case messages.Gone():
                rank.is_gone = True
            case Closed(host_lost=True) if peer is rank.supervisor:
                # Its supervisor has less patience, and has killed the rank by now.
                rank.is_gone = True
                self.exits.lost.append(index)
                self.kill()
            case Closed() if peer is rank.supervisor and not is_killing:
                self.exits.settled_at = max(self.exits.settled_at, self._now + SETTLE_SECONDS / 2)
                self._on_exit(index, None)
                self.kill()
            case Closed():
                pass
            case _:
                if isinstance(message, messages.Exited):
                    self._on_exit(index, message.status)
                if attempt := self.attempt:
                    attempt.on_message(index, message)

    def _on_signal(self, rank: int, signum: int) -> None:
        # A launcher may answer one rank's death by signalling the others.
        if not (self.exits.signal or self.exits.has_failure or isinstance(self.state, Killing)):
            self.exits.signal, self.exits.settled_at = (rank, signum), self._now + SETTLE_SECONDS
            self.await_exits(self._grace)
            self.notify(states.WasSignalled())

    def _on_exit(self, rank: int, status: int | None) -> None:
        if status in (-signal.SIGINT, -signal.SIGTERM):
            self._on_signal(rank, -(status or 0))
        self.exits.statuses.setdefault(rank, status)
        others_go_on = isinstance(self.state, Leaving) and self.state.awaits_all_exits
        others_go_on |= self.attempt is not None and self.attempt.ranks_exit_alone
        if len(self.exits.statuses) == len(self.ranks) or not others_go_on:
            self.kill()

    # What time does.

    def advance(self, seconds: float) -> None:
        """Move the group's clock, and act on the deadlines that have passed."""
        if isinstance(self.state, Connecting) and not self.starter.is_started:
            return
        self._now += seconds
        match self.state:
            case Connecting() if failure := launch_failure(self.starter, self._now, self._patience):
                self.cannot_start(failure.problem, fix=failure.fix)
            case Loading(since=since) if self._now - since > TIME_TO_LOAD:
                self.cannot_start(f"They were not ready after {TIME_TO_LOAD:g} s.")
        if isinstance(self.state, Leaving) and self._now >= self.state.kill_at:
            for rank in self.ranks:
                if rank.supervisor:
                    rank.supervisor.send(messages.Kill(rank.log, self.state.dump_stacks))
            self.state = Killing(self.state.task, self._now)
        if isinstance(self.state, Killing):
            self.state = self._await_deaths(self.state)
            if isinstance(self.state, Gone):
                self.notify(states.Vanished())

    def _await_deaths(self, state: Killing) -> Killing | Gone:
        waited = self._now - state.since
        for index, rank in enumerate(self.ranks):
            peer = None if rank.is_gone else rank.supervisor
            if peer and peer.is_open and peer.silent_for() >= messages.DRIVER_PATIENCE:
                self.receive(index, peer, Closed(host_lost=True))
        stage = self._escalate(state.stage, waited)
        are_gone = all(_is_gone(rank, stage) for rank in self.ranks)
        if are_gone and self._now >= self.exits.settled_at:
            return Gone(state.task)
        if waited > TIME_TO_DIE:
            return Gone(state.task, has_survivors=True)
        return dataclasses.replace(state, stage=stage)

    def _escalate(self, stage: KillStage, waited: float) -> KillStage:
        """A supervisor that never came, has vanished or is frozen is left to its launcher."""
        unanswered = [rank for rank in self.ranks if not (rank.last_words or rank.is_gone)]
        if not unanswered or stage is KillStage.LAUNCHER_KILLED:
            return stage
        has_vanished = any(not (rank.supervisor and rank.supervisor.is_open) for rank in unanswered)
        others_are_gone = all(rank.is_gone for rank in self.ranks if rank.last_words)
        usual_end, early_end = _STAGE_ENDS[stage]
        if waited < (early_end if has_vanished and others_are_gone else usual_end):
            return stage
        if stage is KillStage.SUPERVISORS_ASKED:
            self.starter.terminate()
            return KillStage.LAUNCHER_TERMINATED
        self.starter.kill()
        return KillStage.LAUNCHER_KILLED


def _is_gone(rank: Rank, stage: KillStage) -> bool:
    is_connected = any(peer and peer.is_open for peer in (rank.supervisor, rank.link))
    was_killed = rank.last_words is not None or stage is KillStage.LAUNCHER_KILLED
    return rank.is_gone or (was_killed and not is_connected)
