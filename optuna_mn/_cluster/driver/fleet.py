"""All of a driver's worker groups: starting them, routing their messages, and removing them."""

from __future__ import annotations

import collections
from collections.abc import Iterable

from optuna_mn._cluster.driver import states
from optuna_mn._cluster.driver.attempt import describe_exit
from optuna_mn._cluster.driver.backend import Backend
from optuna_mn._cluster.driver.config import ClusterConfig
from optuna_mn._cluster.driver.group import WorkerGroup
from optuna_mn._cluster.driver.launcher_process import LauncherProcess
from optuna_mn._cluster.driver.scheduler import Launch
from optuna_mn._cluster.driver.slots import Slot, SlotPool, hosts_of
from optuna_mn._cluster.driver.workload import Workload
from optuna_mn._cluster.sites import environment
from optuna_mn._cluster.wire import messages
from optuna_mn._cluster.wire.listener import Closed, Peer
from optuna_mn._log import logger
from optuna_mn.exceptions import WorkerLostError

MAX_FAILED_STARTS = 3
_TIME_FOR_LAUNCHER = 2.0
# Handlers that take all of `failure_timeout` still have to exit.
_TIME_TO_EXIT = 1.0


class Fleet:
    def __init__(
        self,
        config: ClusterConfig,
        backend: Backend,
        pool: SlotPool,
        workload: Workload,
        failure_timeout: float,
    ) -> None:
        self.groups: dict[int, WorkerGroup] = {}
        self.events: collections.deque[tuple[WorkerGroup, states.Event]] = collections.deque()
        """What the groups have told the driver, in order, and it has yet to act on."""
        self._config = config
        self._backend = backend
        self._pool = pool
        self._workload = workload
        self._grace = failure_timeout + _TIME_TO_EXIT
        self._owners: dict[Peer, tuple[WorkerGroup, int]] = {}
        self._failed_starts: collections.Counter[Slot] = collections.Counter()
        self._exiting: dict[LauncherProcess, float] = {}

    @property
    def is_empty(self) -> bool:
        return not (self.groups or self._exiting)

    def launch(self, launch: Launch) -> None:
        launcher_process = self._backend.launch(launch.group_id, launch.slots)
        self.groups[launch.group_id] = WorkerGroup(
            launch.group_id,
            launch.slots,
            states.Starting(self._backend.now(), launch.request),
            launcher_process,
            patience=self._config.launcher.patience,
            grace=self._grace,
            on_event=lambda group, event: self.events.append((group, event)),
        )

    def deliver(self, peer: Peer, message: object, waited: float) -> WorkerGroup | None:
        """Hand a message to its group, and return that group."""
        if isinstance(message, messages.Hello | messages.LinkHello):
            return self._attach(peer, message)
        if peer not in self._owners:
            return None
        group, rank = self._owners.pop(peer) if isinstance(message, Closed) else self._owners[peer]
        group.receive(rank, peer, message, waited)
        return group

    def reap(self, now: float) -> None:
        """A launcher exits after its supervisors, unless it is waiting for a lost host."""
        for launcher_process, deadline in list(self._exiting.items()):
            if launcher_process.all_have_exited or now > deadline + _TIME_FOR_LAUNCHER:
                launcher_process.close()
                del self._exiting[launcher_process]
            elif now > deadline:
                launcher_process.terminate()

    def remove(self, group: WorkerGroup) -> None:
        """Forget a group that is gone, and retire the slots that it has shown to be bad."""
        assert isinstance(group.state, states.Gone)
        del self.groups[group.id]
        group.hang_up()
        for rank in group.ranks:
            for peer in filter(None, (rank.supervisor, rank.link)):
                self._owners.pop(peer, None)
        self._exiting[group.launcher_process] = self._backend.now() + _TIME_FOR_LAUNCHER
        for host in hosts_of(group.slots[rank] for rank in group.exits.lost):
            self.retire(self._pool.slots_on(host), "the host has stopped answering")
        if group.state.has_survivors:
            self.retire(group.slots, "their processes have outlasted SIGKILL")
        if group.was_ready:
            for slot in group.slots:
                del self._failed_starts[slot]

    def count_failed_start(self, group: WorkerGroup) -> None:
        absent = [
            slot for slot, rank in zip(group.slots, group.ranks, strict=True) if not rank.hello
        ]
        self._failed_starts.update(absent or group.slots)
        bad = [slot for slot in group.slots if self._failed_starts[slot] >= MAX_FAILED_STARTS]
        self.retire(bad, f"workers have failed to start there {MAX_FAILED_STARTS} times")

    def retire(self, slots: Iterable[Slot], reason: str) -> None:
        if usable := [slot for slot in slots if self._pool.are_usable((slot,))]:
            self._pool.retire(usable)
            hosts = ", ".join(hosts_of(usable))
            logger.warning(f"{len(usable)} slot(s) on {hosts} are no longer used: {reason}.")

    def close(self) -> None:
        self._backend.close()
        for launcher_process in [
            *(group.launcher_process for group in self.groups.values()),
            *self._exiting,
        ]:
            launcher_process.terminate()
            launcher_process.close()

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
        group.slots = environment.in_launched_order(group.slots, hellos)
        try:
            envs = environment.for_ranks(
                config.cluster,
                config.allocation,
                group.slots,
                hellos,
                first.address,
                as_torchrun=self._workload.imitates_torchrun,
            )
        except ValueError as error:
            return group.cannot_start(str(error))
        self._workload.prepare(group, envs)


def failed_start(group: WorkerGroup) -> WorkerLostError:
    """Why a group that is gone never became ready."""
    exits, outputs = group.exits, [group.launcher_process.output()]
    if exits.problem:
        cause = exits.problem
    elif exits.lost:
        cause = f"{group.slots[exits.lost[0]].host} stopped answering."
    else:
        rank, status = next(iter(exits.statuses.items()), (0, None))
        cause = f"Rank {rank} {describe_exit(status)}."
        outputs += [words.tail] if (words := group.ranks[rank].last_words) else []
    if all(rank.hello for rank in group.ranks):
        fix = "Every host needs the driver's Python and modules, at the same paths."
    else:
        fix = "Check that the launcher takes these arguments, and can reach each of these hosts."
    output = "\n".join(filter(None, outputs)) or "(nothing)"
    return WorkerLostError(
        f"Workers could not start on {', '.join(hosts_of(group.slots))}. {cause.rstrip()}\n"
        f"{fix}\nThe command was: {group.launcher_process.command_line}\nIts output ends:\n{output}"
    )
