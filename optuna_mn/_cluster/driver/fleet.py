"""All of a driver's worker groups: starting them, routing their messages, and removing them."""

from __future__ import annotations

import collections
from collections.abc import Callable

from optuna_mn._cluster.driver import states
from optuna_mn._cluster.driver.agents import Agents, ThroughAgents
from optuna_mn._cluster.driver.backend import Backend
from optuna_mn._cluster.driver.config import ClusterConfig
from optuna_mn._cluster.driver.group import WorkerGroup
from optuna_mn._cluster.driver.launcher_process import Starter
from optuna_mn._cluster.driver.scheduler import Launch
from optuna_mn._cluster.driver.slots import hosts_of
from optuna_mn._cluster.driver.workload import Workload
from optuna_mn._cluster.sites import environment
from optuna_mn._cluster.sites.allocation import Misfit
from optuna_mn._cluster.wire import messages
from optuna_mn._cluster.wire.listener import Closed, Peer
from optuna_mn._log import logger

_TIME_FOR_LAUNCHER = 2.0
# Handlers that take all of `failure_timeout` still have to exit.
_TIME_TO_EXIT = 1.0


class Fleet:
    def __init__(
        self,
        config: ClusterConfig,
        backend: Backend,
        workload: Workload,
        failure_timeout: float,
        on_lost: Callable[[str, str, float], None],
    ) -> None:
        """`on_lost` is told of each host that has lost its agent. See `Agents`."""
        self.groups: dict[int, WorkerGroup] = {}
        self.events: collections.deque[tuple[WorkerGroup, states.Event]] = collections.deque()
        """What the groups have told the driver, in order, and it has yet to act on."""
        self._config = config
        self._backend = backend
        self._workload = workload
        self._grace = failure_timeout + _TIME_TO_EXIT
        self._owners: dict[Peer, tuple[WorkerGroup, int]] = {}
        self._exiting: dict[Starter, float] = {}
        self._agents = Agents(config, backend, workload.preload, self.groups, on_lost, self._retire)
        self._unstarted: list[WorkerGroup] = []
        self._has_warned_of_cores = False
        self._fitting_hosts: set[str] = set()

    @property
    def is_empty(self) -> bool:
        return not (self.groups or self._agents or self._exiting)

    @property
    def has_running_trials(self) -> bool:
        tasks = (group.state.task for group in self.groups.values())
        return any(isinstance(task, (states.Running, states.Growing)) for task in tasks)

    @property
    def has_reached_all_hosts(self) -> bool:
        """Whether the launcher has worked for every group, though an agent may still import."""
        for group in self.groups.values():
            has_agents = isinstance(group.starter, ThroughAgents) and group.starter.has_reached_all
            if group.is_leaving or not (has_agents or group.is_connected):
                return False
        return True

    def launch(self, launch: Launch) -> None:
        make = self._agents.starter_for if self._config.has_agents else self._backend.launch
        self.groups[launch.group_id] = WorkerGroup(
            launch.group_id,
            launch.slots,
            states.Starting(self._backend.now(), launch.request),
            make(launch.group_id, launch.slots),
            patience=self._config.launcher.patience,
            grace=self._grace,
            on_event=lambda group, event: self.events.append((group, event)),
        )
        self._unstarted.append(self.groups[launch.group_id])

    def start_launchers(self) -> None:
        """Start those that wait, once their agents are ready or their hosts are not crowded."""
        waiting, self._unstarted = self._unstarted, []
        if not waiting:
            return
        on_the_way = collections.Counter(
            host
            for group in self.groups.values()
            if isinstance(group.state, states.Connecting) and group.starter.is_started
            for host in hosts_of(group.slots)
        )
        for group in (group for group in waiting if not group.is_leaving):
            hosts = hosts_of(group.slots)
            if isinstance(group.starter, ThroughAgents):
                may_start = group.starter.may_start
            else:
                may_start = all(on_the_way[h] < self._config.launcher.most_at_once for h in hosts)
            if may_start:
                on_the_way.update(hosts)
                group.start(self._backend.now())
            else:
                self._unstarted.append(group)

    def on_arrival(self, peer: Peer, message: object) -> None:
        """From any thread. It changes no group."""
        if (owner := self._owners.get(peer)) and (attempt := owner[0].attempt):
            attempt.on_arrival(owner[1], message)

    def deliver(self, peer: Peer, message: object) -> WorkerGroup | None:
        """Hand a message to its group, and return that group."""
        if isinstance(message, messages.Hello | messages.LinkHello):
            return self._attach(peer, message)
        if peer not in self._owners:
            self._agents.take(peer, message)
            return None
        group, rank = self._owners.pop(peer) if isinstance(message, Closed) else self._owners[peer]
        group.receive(rank, peer, message)
        return group

    def advance(self, seconds: float, now: float) -> None:
        self._agents.advance(seconds)
        # A launcher exits after its processes, unless it is waiting for a lost host.
        for starter, deadline in list(self._exiting.items()):
            if starter.all_have_exited or now > deadline + _TIME_FOR_LAUNCHER:
                starter.close()
                del self._exiting[starter]
            elif now > deadline:
                starter.terminate()

    def remove(self, group: WorkerGroup) -> None:
        """Forget a group that is gone."""
        del self.groups[group.id]
        group.hang_up()
        for rank in group.ranks:
            for peer in filter(None, (rank.supervisor, rank.link)):
                self._owners.pop(peer, None)
        self._retire(group.starter, True)

    def dismiss_agents(self) -> None:
        """The search is over. The agents go once the last group has."""
        if not self.groups:
            self._agents.dismiss()

    def close(self) -> None:
        self._agents.dismiss()
        self._backend.close()
        for starter in [
            *(group.starter for group in self.groups.values()),
            *self._exiting,
        ]:
            starter.terminate()
            starter.close()

    def _retire(self, starter: Starter, exits_by_itself: bool) -> None:
        self._exiting[starter] = self._backend.now() + _TIME_FOR_LAUNCHER * exits_by_itself

    def _attach(self, peer: Peer, hello: messages.Hello | messages.LinkHello) -> WorkerGroup | None:
        if (group := self.groups.get(hello.group_id)) is None:
            peer.close()
            return None
        self._owners[peer] = (group, hello.rank)
        group.attach(peer, hello)
        if isinstance(group.state, states.Connecting) and group.is_connected:
            self._prepare(group)
        return group

    def _prepare(self, group: WorkerGroup) -> None:
        config, first = self._config, group.ranks[0].supervisor
        hellos = [rank.hello for rank in group.ranks if rank.hello]
        assert first is not None
        if config.has_agents:
            hellos = environment.below_agents(config.allocation.site, group.slots, hellos)
        else:
            group.slots = environment.in_launched_order(config.allocation.site, group.slots, hellos)
        try:
            settings = environment.for_ranks(
                config.cluster,
                config.allocation,
                config.launcher,
                group.slots,
                hellos,
                first.address,
                self._workload.role,
            )
        except Misfit as misfit:
            # A host that has fitted before has lost a GPU, and may get it back.
            group.exits.is_refused = misfit.host not in self._fitting_hosts
            rank = [slot.host for slot in group.slots].index(misfit.host)
            return group.cannot_start(misfit.problem, rank, misfit.fix)
        except ValueError as error:
            return group.cannot_start(str(error))
        self._fitting_hosts.update(hosts_of(group.slots))
        self._pin(group, settings)
        self._workload.prepare(group, [setting.env for setting in settings])

    def _pin(self, group: WorkerGroup, settings: list[environment.RankSetting]) -> None:
        if self._config.launcher.is_told_how_to_bind:
            return
        for rank, (host, _), (_, cpus) in zip(group.ranks, group.slots, settings, strict=True):
            if cpus and rank.supervisor:
                rank.supervisor.send(messages.Pin(cpus))
            elif not self._has_warned_of_cores:
                self._has_warned_of_cores = True
                logger.warning(
                    f"The {self._config.allocation.slots[host]} slots on {host} have fewer cores "
                    "than that, so their ranks share them. Ask for at least one core for each "
                    "slot, or use fewer ranks."
                )
