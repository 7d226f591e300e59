"""All of a driver's workers: starting them, routing their messages, and giving their slots back."""

from __future__ import annotations

import collections
import sys
from collections.abc import Iterable

from optuna_mn._cluster.driver.attempt import describe_exit
from optuna_mn._cluster.driver.config import Deployment
from optuna_mn._cluster.driver.group import State, Workers
from optuna_mn._cluster.driver.launcher_process import Launched
from optuna_mn._cluster.driver.scheduler import Launch
from optuna_mn._cluster.driver.slots import Slot, SlotPool, hosts_of
from optuna_mn._cluster.driver.workload import Workload
from optuna_mn._cluster.host import entry, gpus
from optuna_mn._cluster.sites import environment
from optuna_mn._cluster.wire import messages, tcp
from optuna_mn._cluster.wire.listener import Closed, Listener, Peer
from optuna_mn._log import logger
from optuna_mn.exceptions import WorkerLostError

MAX_FAILED_STARTS = 3
_TIME_FOR_LAUNCHER = 2.0
# Handlers that take all of `failure_timeout` still have to exit.
_TIME_TO_EXIT = 1.0


class Fleet:
    def __init__(
        self, deployment: Deployment, pool: SlotPool, workload: Workload, failure_timeout: float
    ) -> None:
        self.workers: dict[int, Workers] = {}
        self._deployment = deployment
        self._pool = pool
        self._workload = workload
        self._grace = failure_timeout + _TIME_TO_EXIT
        self._addresses = environment.driver_addresses(deployment.allocation)
        address = environment.LOOPBACK if self._addresses == [environment.LOOPBACK] else ""
        self._listener = Listener(address, 2 * pool.free_count)
        self._owners: dict[Peer, tuple[int, int]] = {}
        self._failed_starts: collections.Counter[Slot] = collections.Counter()
        self._exiting: dict[Launched, float] = {}

    @property
    def is_empty(self) -> bool:
        return not (self.workers or self._exiting)

    def launch(self, launch: Launch) -> None:
        launcher = self._deployment.launcher
        argv = [sys.executable, entry.__file__, "supervisor", str(launch.workers)]
        argv += [",".join(launcher.rank_variables), str(self._listener.port), *self._addresses]
        env = environment.for_launcher() | {tcp.KEY_VARIABLE: self._listener.key.hex()}
        launched = Launched(launcher.command_lines(launch.slots, argv), env)
        self.workers[launch.workers] = Workers(
            launch.slots, launched, launcher.patience, self._grace
        )

    def poll(self, seconds: float) -> list[tuple[Peer, object]]:
        return self._listener.poll(seconds)

    def deliver(self, peer: Peer, message: object, waited: float) -> int | None:
        """Hand a message to its workers, and return their id."""
        if isinstance(message, messages.Hello | messages.LinkHello):
            if message.workers not in self.workers:
                peer.close()
                return None
            self._owners[peer] = (message.workers, message.rank)
            self.workers[message.workers].attach(peer, message)
            return message.workers
        if peer not in self._owners:
            return None
        key, rank = self._owners.pop(peer) if isinstance(message, Closed) else self._owners[peer]
        self.workers[key].receive(rank, peer, message, waited)
        return key

    def advance(self, workers: Workers, seconds: float) -> None:
        if workers.state is State.CONNECTING and workers.is_connected and not workers.is_leaving:
            self._prepare(workers)
        workers.advance(seconds)

    def reap(self, now: float) -> None:
        """A launcher exits after its supervisors, unless it is waiting for a lost host."""
        for launched, deadline in list(self._exiting.items()):
            if launched.all_have_exited or now > deadline + _TIME_FOR_LAUNCHER:
                launched.close()
                del self._exiting[launched]
            elif now > deadline:
                launched.terminate()

    def remove(self, key: int, now: float) -> None:
        """Forget workers that are gone, and retire the slots that they have shown to be bad."""
        workers = self.workers.pop(key)
        workers.hang_up()
        for rank in workers.ranks:
            for peer in filter(None, (rank.supervisor, rank.link)):
                self._owners.pop(peer, None)
        self._exiting[workers.launched] = now + _TIME_FOR_LAUNCHER
        for host in hosts_of(workers.slots[rank] for rank in workers.fate.lost):
            self.retire(self._pool.slots_on(host), "the host has stopped answering")
        if workers.fate.survivors:
            self.retire(workers.slots, "their processes have outlasted SIGKILL")
        if workers.was_ready:
            for slot in workers.slots:
                del self._failed_starts[slot]

    def count_failed_start(self, workers: Workers) -> None:
        absent = [
            slot for slot, rank in zip(workers.slots, workers.ranks, strict=True) if not rank.hello
        ]
        self._failed_starts.update(absent or workers.slots)
        bad = [slot for slot in workers.slots if self._failed_starts[slot] >= MAX_FAILED_STARTS]
        self.retire(bad, f"workers have failed to start there {MAX_FAILED_STARTS} times")

    def retire(self, slots: Iterable[Slot], reason: str) -> None:
        if usable := [slot for slot in slots if self._pool.are_usable((slot,))]:
            self._pool.retire(usable)
            hosts = ", ".join(hosts_of(usable))
            logger.warning(f"{len(usable)} slot(s) on {hosts} are no longer used: {reason}.")

    def close(self) -> None:
        """Hang up, which makes any supervisor that is left kill its rank."""
        self._listener.close()
        for launched in [*(workers.launched for workers in self.workers.values()), *self._exiting]:
            launched.terminate()
            launched.close()

    def _prepare(self, workers: Workers) -> None:
        deployment, first = self._deployment, workers.ranks[0].supervisor
        hellos = [rank.hello for rank in workers.ranks if rank.hello]
        assert first is not None
        workers.slots = environment.in_launched_order(workers.slots, hellos)
        try:
            envs = environment.for_ranks(
                deployment.cluster, deployment.allocation, workers.slots, hellos, first.address
            )
        except ValueError as error:
            return workers.cannot_start(str(error))
        workers.has_gpus = any(env.get(gpus.VISIBLE) for env in envs)
        self._workload.prepare(workers, envs)


def failed_start(workers: Workers) -> WorkerLostError:
    """Why workers that are gone never became ready."""
    fate, outputs = workers.fate, [workers.launched.output()]
    if fate.problem:
        cause = fate.problem
    elif fate.lost:
        cause = f"{workers.slots[fate.lost[0]].host} stopped answering."
    else:
        rank, status = next(iter(fate.exits.items()), (0, None))
        cause = f"Rank {rank} {describe_exit(status)}."
        outputs += [words.tail] if (words := workers.ranks[rank].last_words) else []
    if all(rank.hello for rank in workers.ranks):
        fix = "Every host needs the driver's Python and modules, at the same paths."
    else:
        fix = "Check that the launcher takes these arguments, and can reach each of these hosts."
    output = "\n".join(filter(None, outputs)) or "(nothing)"
    return WorkerLostError(
        f"Workers could not start on {', '.join(hosts_of(workers.slots))}. {cause.rstrip()}\n"
        f"{fix}\nThe command was: {workers.launched.command_line}\nIts output ends:\n{output}"
    )
