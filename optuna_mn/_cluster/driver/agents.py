"""The hosts' agents as the driver sees them: launching them, and having them start ranks."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Iterable, Mapping

from optuna_mn._cluster.driver.backend import Backend
from optuna_mn._cluster.driver.config import ClusterConfig
from optuna_mn._cluster.driver.group import SILENT, TIME_TO_LOAD, WorkerGroup
from optuna_mn._cluster.driver.launcher_process import FIX_HOST, Starter, launch_failure
from optuna_mn._cluster.driver.slots import Slots
from optuna_mn._cluster.driver.states import Connecting
from optuna_mn._cluster.driver.warm_starts import WarmStarts
from optuna_mn._cluster.wire import messages
from optuna_mn._cluster.wire.listener import Closed, Peer

TIME_TO_ANSWER = 20.0
"""The seconds after which an agent that has not answered an order counts as frozen."""
_FIX = "With `Cluster(..., preload=False)`, each worker does the imports, and shows how they fail."


class Stage(enum.Enum):
    CONNECTING = enum.auto()
    IMPORTING = enum.auto()
    READY = enum.auto()
    GONE = enum.auto()


class Agent:
    def __init__(self, agent_id: int, host: str, launcher: Starter, launched_at: float) -> None:
        self.id = agent_id
        self.host = host
        self.launcher = launcher
        self.launched_at = launched_at
        self.stage = Stage.CONNECTING
        self.peer: Peer | None = None
        self.supervisors: set[tuple[int, int]] = set()
        """The group and the rank of each that it was told to start, and that has not ended."""
        self.unanswered = 0
        self.waited = 0.0
        """The seconds that the driver has waited for its next stage, or for an answer."""

    def order(self, message: messages.StartRanks | messages.KillRanks) -> None:
        if self.peer and self.stage is Stage.READY:
            self.unanswered += 1
            self.peer.send(message)


class ThroughAgents:
    """A group's `Starter`. It has the agents of the group's hosts do a launcher's work."""

    def __init__(self, group_id: int, agents: list[Agent]) -> None:
        self.agents = agents
        """Each rank's."""
        self.speaker = agents[0]
        """The agent whose launcher is shown if the group fails to start."""
        self.error: OSError | None = None
        self.is_started = False
        self._group_id = group_id
        self._is_killed = False

    @property
    def may_start(self) -> bool:
        return all(agent.stage is Stage.READY for agent in self.agents)

    @property
    def has_reached_all(self) -> bool:
        return all(agent.peer for agent in self.agents)

    @property
    def command_line(self) -> str:
        return self.speaker.launcher.command_line

    @property
    def any_has_exited(self) -> bool:
        return self.is_started and len(self._running()) < len(self.agents)

    @property
    def all_have_exited(self) -> bool:
        return not self._running()

    def ranks_of(self, agent: Agent) -> list[int]:
        return [rank for rank, each in enumerate(self.agents) if each is agent]

    def start(self) -> None:
        self.is_started = True
        for agent, pairs in itertools.groupby(enumerate(self.agents), lambda pair: pair[1]):
            ranks = [rank for rank, _ in pairs]
            agent.supervisors.update((self._group_id, rank) for rank in ranks)
            agent.order(messages.StartRanks(self._group_id, ranks))

    def output(self) -> str:
        return self.speaker.launcher.output()

    def kill(self) -> None:
        for agent in () if self._is_killed else dict.fromkeys(self._running()):
            agent.order(messages.KillRanks(self._group_id))
        self._is_killed = True

    terminate = close = kill

    def _running(self) -> list[Agent]:
        """The agent of each supervisor that has not ended."""
        ranks = enumerate(self.agents)
        return [agent for rank, agent in ranks if (self._group_id, rank) in agent.supervisors]


class Agents:
    """At most one agent for each host. One that is gone is launched again when a group needs it.

    Args:
        on_lost: Is told of a host whose agent has worked and is lost, with the cause, and the
            time of that agent's launch.
        retire: Takes over the launcher of an agent that is gone, and is told whether that will
            exit by itself.
    """

    def __init__(
        self,
        config: ClusterConfig,
        backend: Backend,
        preload: messages.Preload,
        groups: Mapping[int, WorkerGroup],
        on_lost: Callable[[str, str, float], None],
        retire: Callable[[Starter, bool], None],
    ) -> None:
        self._config = config
        self._backend = backend
        self._warm_starts = WarmStarts(config, preload)
        self._groups = groups
        self._on_lost = on_lost
        self._retire = retire
        self._on_host: dict[str, Agent] = {}
        self._by_peer: dict[Peer, Agent] = {}
        self._unheard: dict[int, Agent] = {}
        """Those that have yet to connect, by their ids."""
        self._count = 0

    def __bool__(self) -> bool:
        return bool(self._on_host)

    def starter_for(self, group_id: int, slots: Slots) -> ThroughAgents:
        """The first group brings an agent to every host, so that no later one waits for it."""
        hosts: Iterable[str] = self._config.allocation.slots
        for host in (slot.host for slot in slots) if self._count else hosts:
            if host not in self._on_host:
                self._launch(host)
        return ThroughAgents(group_id, [self._on_host[slot.host] for slot in slots])

    def take(self, peer: Peer, message: object) -> None:
        """Act on a message if it is from an agent."""
        if isinstance(message, messages.AgentHello):
            self._greet(peer, message)
        elif agent := self._by_peer.get(peer):
            self._receive(agent, message)

    def advance(self, seconds: float) -> None:
        """Act on the deadlines. As for groups, the time that the driver is busy does not count."""
        patience = self._config.launcher.patience
        for agent in list(self._on_host.values()):
            is_awaited = agent.stage is not Stage.READY or agent.unanswered
            agent.waited = agent.waited + seconds if is_awaited else 0.0
            match agent.stage:
                case Stage.CONNECTING:
                    if failure := launch_failure(agent.launcher, agent.waited, patience):
                        self._fail(agent, *failure)
                case Stage.IMPORTING if agent.waited > TIME_TO_LOAD:
                    self._fail(agent, f"The agent was not ready after {TIME_TO_LOAD:g} s.", _FIX)
                case Stage.READY if agent.waited > TIME_TO_ANSWER:
                    self._lose(agent, f"has an agent that has been frozen for {TIME_TO_ANSWER:g} s")

    def dismiss(self) -> None:
        """An agent exits when the driver hangs up."""
        for agent in list(self._on_host.values()):
            self._remove(agent)

    def _launch(self, host: str) -> None:
        self._count += 1
        launcher = self._backend.launch_agent(self._count, host)
        agent = Agent(self._count, host, launcher, self._backend.now())
        self._on_host[host] = self._unheard[agent.id] = agent
        launcher.start()

    def _greet(self, peer: Peer, greeting: messages.AgentHello) -> None:
        if (agent := self._unheard.pop(greeting.agent_id, None)) is None:
            return peer.close()
        self._by_peer[peer] = agent
        agent.peer, agent.stage, agent.waited = peer, Stage.IMPORTING, 0.0
        peer.give_up_after(messages.DRIVER_PATIENCE)
        peer.send(self._warm_starts.order_for(agent.host, greeting.hello))

    def _receive(self, agent: Agent, message: object) -> None:
        match message:
            case messages.AgentReady():
                agent.stage, agent.waited = Stage.READY, 0.0
            case messages.CannotPreload(reason):
                self._warm_starts.give_up(agent.host, reason)
                self._hang_up(agent)
                agent.stage, agent.waited = Stage.CONNECTING, 0.0
                self._unheard[agent.id] = agent
            case messages.Obeyed():
                agent.unanswered, agent.waited = agent.unanswered - 1, 0.0
            case messages.SupervisorEnded(group_id, rank, error):
                agent.supervisors.discard((group_id, rank))
                group = self._groups.get(group_id)
                if group and isinstance(group.state, Connecting):
                    problem = f"Rank {rank}: {error or 'its supervisor exited'}."
                    _cannot_start(group, agent, rank, problem, FIX_HOST)
            case messages.Signalled(signum):
                for group, ranks in self._served_by(agent):
                    # A group that has no ranks yet would wait for them to exit.
                    if not isinstance(group.state, Connecting):
                        group.pass_on(signum, ranks)
            case Closed(host_lost=False) if agent.stage is Stage.IMPORTING:
                self._fail(agent, "The agent died while it was importing torch.", _FIX)
            case Closed(host_lost):
                self._lose(agent, SILENT if host_lost else "has an agent that has died")

    def _fail(self, agent: Agent, problem: str, fix: str | None = None) -> None:
        """The agent has not started, which matters only to the groups that wait for it."""
        for group, ranks in self._served_by(agent):
            _cannot_start(group, agent, ranks[0], problem, fix)
        self._remove(agent)

    def _lose(self, agent: Agent, how: str) -> None:
        """Its ranks end too, since under Slurm they go with its step."""
        self._on_lost(agent.host, f"It {how}.", agent.launched_at)
        for group, ranks in self._served_by(agent):
            group.lose(ranks, how)
        self._remove(agent)

    def _remove(self, agent: Agent) -> None:
        del self._on_host[agent.host]
        self._unheard.pop(agent.id, None)
        self._retire(agent.launcher, agent.peer is not None)
        self._hang_up(agent)
        agent.stage = Stage.GONE
        agent.supervisors.clear()

    def _hang_up(self, agent: Agent) -> None:
        if peer := agent.peer:
            del self._by_peer[peer]
            peer.close()
        agent.peer = None

    def _served_by(self, agent: Agent) -> list[tuple[WorkerGroup, list[int]]]:
        """Each group that has ranks on this agent's host, with those ranks."""
        return [
            (group, ranks)
            for group in self._groups.values()
            if isinstance(group.starter, ThroughAgents) and (ranks := group.starter.ranks_of(agent))
        ]


def _cannot_start(
    group: WorkerGroup, agent: Agent, rank: int, problem: str, fix: str | None
) -> None:
    if isinstance(group.starter, ThroughAgents) and not group.exits.problem:
        group.starter.speaker = agent
    group.cannot_start(problem, rank, fix)
