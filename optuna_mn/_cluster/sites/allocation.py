"""The hosts and slots that a `Cluster` may use, whichever site they come from."""

from __future__ import annotations

import abc
import dataclasses
import math
import os
import socket
from collections.abc import Mapping, Sequence

from optuna_mn._cluster.cluster import Cluster, uses_nccl
from optuna_mn._cluster.host import gpus
from optuna_mn._cluster.sites.launchers.launcher import Env, ForMpiexec, Launcher
from optuna_mn._cluster.wire.messages import Hello

_MOST_SHOWN = 16


@dataclasses.dataclass(frozen=True)
class Host:
    name: str
    slots: int
    cores: int | None = None
    """How many of the host's cores the job has, if its scheduler says so."""
    shared_gpus: int | None = None
    """With `trials_per_gpu`, the number of GPUs among which the slots are divided."""
    has_gpus: bool = dataclasses.field(default=False, compare=False)
    """Whether the slots are known to be GPUs, or parts of them."""

    @property
    def gpus(self) -> int:
        """How many GPUs the slots stand for, if the host has any."""
        return self.shared_gpus or self.slots


class Misfit(ValueError):
    """A host does not have what the user's settings say, so waiting for it would not help."""

    def __init__(self, host: str, problem: str, fix: str) -> None:
        super().__init__(f"{problem} {fix}")
        self.host, self.problem, self.fix = host, problem, fix


class Site(abc.ABC):
    """Where the driver runs: in a job of some scheduler, or on a machine that has none."""

    job_variable: str
    """The variable that is set in this scheduler's jobs."""
    host_variable = ""
    """The variable that holds the scheduler's own name for the host of a process."""
    step_variables = ""
    """A pattern for the variables that describe the driver's process, and must not be passed on."""

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """What the log calls it."""

    @abc.abstractmethod
    def hosts(self, cluster: Cluster) -> tuple[Host, ...]:
        """The hosts and slots that the cluster takes, if it lists none itself."""

    def launcher(self, cluster: Cluster) -> Launcher | None:
        """The scheduler's own launcher, if it has one."""
        return None

    @property
    def has_unequal_hosts(self) -> bool:
        """Whether a launch on several hosts reaches only the GPUs that each of them has."""
        return False

    def for_mpiexec(self, hosts: Sequence[str]) -> ForMpiexec:
        return ForMpiexec({})

    def own_gpus(self, cluster: Cluster, host: Host, hello: Hello, given: gpus.Gpus) -> gpus.Gpus:
        """Those of the `given` GPUs that the search may use. It may raise `Misfit`."""
        return given

    def in_a_step(self, agents: Env, hosts: Sequence[str], rank: int) -> Env:
        """Those of an agent's variables that would differ had the scheduler started this rank.

        `hosts` has the host of each of the trial's ranks.
        """
        return {}

    def is_this_host(self, name: str) -> bool:
        own = ("localhost", socket.gethostname(), os.environ.get(self.host_variable, ""))
        return name.startswith("127.") or any(same_host(name, each) for each in own)


@dataclasses.dataclass(frozen=True)
class Allocation:
    site: Site
    hosts: tuple[Host, ...]

    @property
    def slots(self) -> dict[str, int]:
        return {host.name: host.slots for host in self.hosts}

    @property
    def gpus(self) -> dict[str, int]:
        """The most ranks that one trial can have on each host."""
        return {host.name: host.gpus for host in self.hosts}

    @property
    def gpu_count(self) -> int:
        """It is 0 unless all slots are known to be on GPUs."""
        return sum(self.gpus.values()) * all(host.has_gpus for host in self.hosts)

    @property
    def is_local(self) -> bool:
        return all(self.site.is_this_host(host.name) for host in self.hosts)

    def describe(self) -> str:
        shown = ", ".join(f"{host.name}:{host.slots}" for host in self.hosts[:_MOST_SHOWN])
        if len(self.hosts) > _MOST_SHOWN:
            shown += f" and {len(self.hosts) - _MOST_SHOWN} more hosts"
        slots, count = sum(self.slots.values()), sum(self.gpus.values())
        shared = f", which share {count} GPU(s)" * (count < slots)
        return f"Under {self.site.name}, there are {slots} slot(s) on {shown}{shared}."


def same_host(name: str, other: str) -> bool:
    """Either may be a full name while the other is short."""
    return f"{name}.".startswith(f"{other}.") or f"{other}.".startswith(f"{name}.")


def check_gpus(cluster: Cluster, ranks: int, count: int, where: str) -> None:
    if cluster.trials_per_gpu > 1 and not count:
        raise ValueError(
            f"`trials_per_gpu` is {cluster.trials_per_gpu}, but {where} has no GPU. Leave it out. "
            "To run more trials at once on CPUs, raise `ranks`."
        )
    if cluster.trials_per_gpu > 1 and ranks > count:
        raise ValueError(
            f"With `trials_per_gpu`, the numbers in `hosts` count GPUs, but {where} has {count} "
            f"and not {ranks}. Lower its number."
        )
    if ranks > count and uses_nccl(cluster, has_gpus=count > 0):
        other = "gloo" if cluster.framework == "torch" else "naive"
        raise ValueError(
            f"NCCL needs a GPU for each rank, but {where} has {count} GPU(s) for {ranks} rank(s). "
            f"Use fewer ranks, or pass `backend={other!r}`."
        )


def slots_of_job(cluster: Cluster, hosts: list[Host], tasks: list[int]) -> tuple[Host, ...]:
    """A job's slots are its GPUs, which `hosts` count. If those are too few, they are its tasks."""
    count = sum(host.slots for host in hosts)
    check_gpus(cluster, cluster.ranks or count or sum(tasks), count, "the allocation")
    if count < (cluster.ranks or 1) and count < sum(tasks):
        hosts = [dataclasses.replace(host, slots=n) for host, n in zip(hosts, tasks, strict=True)]
    else:
        hosts = [dataclasses.replace(host, has_gpus=True) for host in hosts]
    return first_slots([host for host in hosts if host.slots], cluster.ranks, "the allocation has")


def slots_of_like_hosts(
    cluster: Cluster, counts: Mapping[str, int], *, are_cores: bool
) -> tuple[Host, ...]:
    """For a scheduler that gives only a count for each host. Each has as many GPUs as this one."""
    count = len(gpus.visible(os.environ).names)
    hosts = [Host(name, count, n if are_cores else None) for name, n in counts.items()]
    tasks = list(counts.values())
    if (cluster.ranks or 0) > sum(tasks):
        # A count may stand for a whole host. As on one machine, `ranks` may exceed it.
        tasks = [math.ceil((cluster.ranks or 0) / len(tasks))] * len(tasks)
    return slots_of_job(cluster, hosts, tasks)


def first_slots(hosts: list[Host], ranks: int | None, owner_has: str) -> tuple[Host, ...]:
    """`ranks` slots on as few hosts as have them, in equal shares if that can be done."""
    total = sum(host.slots for host in hosts)
    if ranks is None:
        return tuple(hosts)
    if ranks > total:
        raise ValueError(
            f"ranks={ranks}, but {owner_has} only {total} slot(s). Leave `ranks` out, or ask for "
            "more."
        )
    shares: list[int] = []
    left = ranks
    while left > 0:
        shares.append(min(hosts[len(shares)].slots, left))
        left -= shares[-1]
    even, rest = divmod(ranks, len(shares))
    if not rest and all(host.slots >= even for host in hosts[: len(shares)]):
        shares = [even] * len(shares)
    return tuple(dataclasses.replace(h, slots=n) for h, n in zip(hosts, shares, strict=False))


def shared_slots(hosts: Sequence[Host], each: int, ranks: int | None) -> tuple[Host, ...]:
    """Give each GPU `each` slots, or with `ranks`, spread that many slots evenly over the GPUs.

    The slots of `hosts` are their GPUs.
    """
    count = sum(host.slots for host in hosts)
    if (ranks or 0) > count * each:
        raise ValueError(
            f"ranks={ranks}, but {count} GPU(s) with {each} trials on each are only {count * each} "
            "slots. Leave `ranks` out, or raise `trials_per_gpu`."
        )
    on_all, rest = divmod(ranks or count * each, count)
    more = {host.name: host.slots for host in first_slots(list(hosts), rest, "")} if rest else {}
    slots = [on_all * host.slots + more.get(host.name, 0) for host in hosts]
    return tuple(
        dataclasses.replace(host, slots=n, shared_gpus=min(n, host.slots), has_gpus=True)
        for host, n in zip(hosts, slots, strict=True)
        if n
    )
