"""Joining the failure policy to the hosts: the evidence against them, and what they may take."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from optuna_mn._cluster.driver import states
from optuna_mn._cluster.driver.config import does_not_fit
from optuna_mn._cluster.driver.failed_starts import unable_hosts
from optuna_mn._cluster.driver.group import WorkerGroup
from optuna_mn._cluster.driver.slots import SlotPool, hosts_of
from optuna_mn._log import logger
from optuna_mn._search.policy import FailurePolicy, blame, events

_MOST_CAUSES = 3


class Health:
    def __init__(
        self,
        policy: FailurePolicy,
        pool: SlotPool,
        groups: Mapping[int, WorkerGroup],
        clock: Callable[[], float],
    ) -> None:
        self._policy = policy
        self._pool = pool
        self._groups = groups
        self._clock = clock
        self._is_waiting = False
        self._stuck: dict[str, str] = {}
        """The hosts that have slots which are retired, each with the cause."""

    @property
    def _rests(self) -> Mapping[str, blame.Rest]:
        return self._policy.state.hosts.rests

    def on_gone(self, group: WorkerGroup, began: float | None, problem: str | None) -> None:
        """`problem` says why the group could not start the work that it was given at `began`."""
        began = self._clock() if began is None else began
        for host in hosts_of(group.slots[rank] for rank in group.exits.lost):
            self.on_lost(host, f"It {group.exits.how_lost}.", began)
        if problem and not group.exits.lost:
            self._policy.tell(events.HostFailed(unable_hosts(group), problem, began))
        if isinstance(group.state, states.Gone) and group.state.has_survivors:
            hosts, cause = hosts_of(group.slots), "Processes there have outlasted SIGKILL."
            self._stuck |= dict.fromkeys(hosts, cause)
            count = len(group.slots)
            logger.warning(f"{count} slot(s) on {', '.join(hosts)} are no longer used. {cause}")
        self.restrict_pool()

    def on_lost(self, host: str, cause: str, began: float) -> None:
        self._policy.tell(events.HostFailed([host], cause, began))

    def on_trial(self) -> None:
        self._is_waiting = False

    def restrict_pool(self) -> None:
        """Tell the pool what each blamed host may take from now on."""
        rests, now = self._rests, self._clock()
        closed = {host for host, rest in rests.items() if now < rest.until}
        written_off = [host for host in closed if rests[host].is_past_patience]
        for group in self._groups.values() if len(closed) < len(rests) else ():
            # A host on probation is closed while it has work that it was given after its rest.
            if (since := group.task_since) is not None:
                closed.update(h for h, _ in group.slots if h in rests and since >= rests[h].until)
        self._pool.restrict(rests, closed, written_off)

    def wait_for_slots(self, size: int) -> bool:
        """No trial is running, and the next one has this size. Return whether it has to wait."""
        if self._pool.could_fit(size, healthy=True) or not self._pool.could_fit(size):
            return False
        self._policy.tell(events.ShortOfSlots())
        if not self._is_waiting:
            self._is_waiting = True
            logger.warning(
                f"Too few slots are left for a trial of {size} rank(s). The search waits for "
                f"these hosts, for up to {blame.PATIENCE / 60:g} minutes:{self._causes()}"
            )
        return True

    def why_unfit(self, size: int) -> str:
        return does_not_fit(size, self._pool) + self._causes()

    def _causes(self) -> str:
        hosts: dict[str, list[str]] = {}
        for host, cause in (self._stuck | {h: r.cause for h, r in self._rests.items()}).items():
            hosts.setdefault(cause, []).append(host)
        shown = [f"\n{', '.join(names)}: {cause}" for cause, names in hosts.items()]
        if others := [name for names in list(hosts.values())[_MOST_CAUSES:] for name in names]:
            shown[_MOST_CAUSES:] = [f"\n{', '.join(others)}: See the log."]
        return "".join(shown)
