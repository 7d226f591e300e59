"""Finding the hosts and slots that a `Cluster` may use."""

from __future__ import annotations

import dataclasses
import os
import re
import shutil
import socket
import subprocess
from collections.abc import Callable

from optuna_mn._cluster.cluster import Cluster, uses_nccl
from optuna_mn._cluster.host import gpus


@dataclasses.dataclass(frozen=True)
class Host:
    name: str
    slots: int
    cores: int | None = None
    """None unless Slurm has said so. The host's supervisors count them then."""


@dataclasses.dataclass(frozen=True)
class Allocation:
    hosts: tuple[Host, ...]
    is_slurm: bool = False

    @property
    def slots(self) -> dict[str, int]:
        return {host.name: host.slots for host in self.hosts}

    @property
    def is_local(self) -> bool:
        return all(is_this_host(host.name) for host in self.hosts)


def is_this_host(name: str) -> bool:
    own = ("localhost", socket.gethostname(), os.environ.get("SLURMD_NODENAME", ""))
    return name.startswith("127.") or any(same_host(name, each) for each in own)


def same_host(name: str, other: str) -> bool:
    """Either may be a full name while the other is short."""
    return f"{name}.".startswith(f"{other}.") or f"{other}.".startswith(f"{name}.")


def discover(cluster: Cluster) -> Allocation:
    if cluster.hosts is not None:
        hosts = [Host(name, slots) for name, slots in cluster.hosts.items()]
        return Allocation(_first_slots(hosts, cluster.ranks, "`hosts` has"))
    if "SLURM_JOB_ID" in os.environ:
        return _of_slurm(cluster)
    count = len(gpus.visible())
    ranks = cluster.ranks or count or len(os.sched_getaffinity(0))
    check_gpus(cluster, ranks, count, "this machine")
    return Allocation((Host(socket.gethostname(), ranks),))


def check_gpus(cluster: Cluster, ranks: int, count: int, where: str) -> None:
    if ranks > count and uses_nccl(cluster, has_gpus=count > 0):
        other = "gloo" if cluster.framework == "torch" else "naive"
        raise ValueError(
            f"NCCL needs a GPU for each rank, but {where} has {count} GPU(s) for {ranks} rank(s). "
            f"Use fewer ranks, or pass `backend={other!r}`."
        )


def _of_slurm(cluster: Cluster) -> Allocation:
    description = _scontrol("--details", "show", "job", os.environ["SLURM_JOB_ID"])
    nodes = parse_nodes(description, lambda names: _scontrol("show", "hostnames", names).split())
    tasks = parse_counts(os.environ.get("SLURM_TASKS_PER_NODE", ""))
    if len(tasks) != len(nodes) or "SLURM_STEP_ID" in os.environ:
        # Inside a step, the variable describes that step. The job's own figure is a total.
        total = int(re.findall(r"NumTasks=(\d+)", description + " NumTasks=1")[0])
        tasks = [max(1, total // len(nodes))] * len(nodes)
    gpu_count = sum(node.slots for node in nodes)
    check_gpus(cluster, cluster.ranks or gpu_count or sum(tasks), gpu_count, "the allocation")
    if gpu_count < (cluster.ranks or 1) and gpu_count < sum(tasks):
        nodes = [dataclasses.replace(node, slots=n) for node, n in zip(nodes, tasks, strict=True)]
    hosts = _first_slots(
        [node for node in nodes if node.slots], cluster.ranks, "the allocation has"
    )
    return Allocation(hosts, is_slurm=True)


def parse_nodes(description: str, expand: Callable[[str], list[str]]) -> list[Host]:
    """The nodes in ``scontrol --details show job``, each with a slot for each of its GPUs."""
    nodes = []
    for names, cpus, rest in re.findall(r"^\s+Nodes=(\S+) CPU_IDs=(\S+)(.*)", description, re.M):
        spans = (span.partition("-") for span in cpus.split(","))
        cores = sum(int(last or first) - int(first) + 1 for first, _, last in spans)
        count = sum(
            map(int, re.findall(r"\bgpu(?::[^:(,\s]+)?(?::|\(CNT:)(\d+)(?=[(),\s]|$)", rest))
        )
        nodes += [Host(name, count, cores) for name in expand(names)]
    if not nodes:
        raise RuntimeError(
            "SLURM_JOB_ID is set, but Slurm shows no nodes for that job. Run the script inside a "
            "running allocation, or unset the variable."
        )
    return nodes


def parse_counts(text: str) -> list[int]:
    """Slurm's way of writing a number for each node, as in ``4(x2),3``."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(count) for count, times in runs for _ in range(int(times or 1))]


def _scontrol(*arguments: str) -> str:
    advice = "To start workers with mpiexec instead, pass `hosts`."
    if not shutil.which("scontrol"):
        raise FileNotFoundError(f"SLURM_JOB_ID is set, but `scontrol` is not on the PATH. {advice}")
    line = ["scontrol", *arguments]
    done = subprocess.run(line, capture_output=True, text=True, timeout=120, check=False)
    if done.returncode:
        raise RuntimeError(f"`{' '.join(line)}` failed: {done.stderr.strip()}. {advice}")
    return done.stdout


def _first_slots(hosts: list[Host], ranks: int | None, owner_has: str) -> tuple[Host, ...]:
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
