"""Slurm: a job's hosts and GPUs, and its variables."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import re
import shutil
from collections.abc import Mapping, Sequence

from optuna_mn import _host_names
from optuna_mn._cluster.cluster import Cluster
from optuna_mn._cluster.host import gpus
from optuna_mn._cluster.sites.allocation import Host, Misfit, Site, slots_of_job
from optuna_mn._cluster.sites.launchers.launcher import Env, ForMpiexec, Launcher
from optuna_mn._cluster.sites.launchers.srun import (
    STEP_OUTLIVES_OOM,
    Srun,
    are_unequal,
    gpus_of_step,
)
from optuna_mn._cluster.sites.local import ThisMachine
from optuna_mn._cluster.wire.messages import Hello
from optuna_mn._jobs import slurm
from optuna_mn._log import logger


class Slurm(Site):
    job_variable = "SLURM_JOB_ID"
    host_variable = "SLURMD_NODENAME"
    # srun would take these for its options.
    step_variables = (
        r"SLURM_(STEP|NTASKS|NPROCS|PROCID|LOCALID|GPU|TRES|CPU_BIND|CPUS_PER|DISTRIBUTION|PTY).*"
        r"|SLURM_(NNODES|EXPORT_ENV|EXACT|EXCLUSIVE|CLUSTERS|OOM_KILL_STEP)"
        r"|SRUN_CPUS_PER_TASK|SLURMD_.*"
    )

    @property
    def name(self) -> str:
        return f"Slurm job {slurm.job_name()}"

    def hosts(self, cluster: Cluster) -> tuple[Host, ...]:
        if self._is_cut_off:
            return ThisMachine().hosts(cluster)
        nodes = self._nodes
        if "HetJobOffset=" in self._description:
            logger.warning(
                f"{self.name} is heterogeneous. The search uses only the component that runs the "
                f"script, on {', '.join(node.name for node in nodes)}. Ask for all its nodes there."
            )
        if kept := self._narrowed_to:
            nodes = [dataclasses.replace(n, slots=min(n.slots, len(kept.names))) for n in nodes]
        return slots_of_job(cluster, nodes, self._tasks(len(nodes)))

    def launcher(self, cluster: Cluster) -> Launcher | None:
        if self._is_cut_off:
            return None
        if strangers := [name for name in cluster.hosts or () if name not in self._gpus]:
            raise ValueError(
                f"srun cannot reach {', '.join(strangers)}, since {self.name} has only "
                f"{', '.join(self._gpus)}. Use those names, or leave `hosts` out."
            )
        return Srun(cluster.launcher_args, self._gpus, needs_mpi=cluster.framework != "torch")

    @property
    def has_unequal_hosts(self) -> bool:
        return are_unequal(self._gpus_if_known)

    def for_mpiexec(self, hosts: Sequence[str]) -> ForMpiexec:
        """Inside a job, mpiexec starts a step of its own, which must be like ours."""
        if not shutil.which("srun"):
            return ForMpiexec({"HYDRA_LAUNCHER": "ssh"})
        options = {"SLURM_OVERLAP": "1", "SLURM_WHOLE": "1", "SLURM_CPU_BIND": "none"}
        options |= STEP_OUTLIVES_OOM
        each, poorer = gpus_of_step(self._gpus_if_known, hosts)
        if each:
            options["SLURM_GPUS_PER_NODE"] = str(each)
        return ForMpiexec(options, poorer and f"--exclude={poorer}")

    def own_gpus(self, cluster: Cluster, host: Host, hello: Hello, given: gpus.Gpus) -> gpus.Gpus:
        """Slurm sets its variables anew in each step, whatever the user has made of them."""
        if not ((kept := self._narrowed_to) and gpus.listed_in(hello.env)):
            return given
        names = kept.names[: host.gpus]
        if not set(names) <= set(given.names):
            raise Misfit(
                host.name,
                f"{kept.variable} keeps the search to GPU(s) {','.join(kept.names)}, but on "
                f"{host.name} Slurm gives it {','.join(given.names) or 'none'}.",
                f"Leave {kept.variable} as Slurm has set it. To use fewer GPUs, set `ranks`.",
            )
        return dataclasses.replace(given, names=names)

    def in_a_step(self, agents: Env, hosts: Sequence[str], rank: int) -> Env:
        nodes = list(dict.fromkeys(hosts))
        each = len(hosts) // len(nodes)
        node, local = divmod(rank, each)
        on_each = f"{each}(x{len(nodes)})" if len(nodes) > 1 else each
        values = {
            "PROCID": rank,
            "LOCALID": local,
            "NODEID": node,
            "GTIDS": ",".join(map(str, range(node * each, (node + 1) * each))),
            "NTASKS_PER_NODE": each,
            "STEP_NODELIST": ",".join(nodes),
            **dict.fromkeys(("NTASKS", "NPROCS", "STEP_NUM_TASKS"), len(hosts)),
            **dict.fromkeys(("NNODES", "STEP_NUM_NODES"), len(nodes)),
            **dict.fromkeys(("TASKS_PER_NODE", "STEP_TASKS_PER_NODE"), on_each),
        }
        named = {f"SLURM_{name}": str(value) for name, value in values.items()}
        is_in_a_step = "SLURM_PROCID" in agents
        return {name: named[name] for name in named if name in agents} if is_in_a_step else {}

    @functools.cached_property
    def _narrowed_to(self) -> gpus.Gpus | None:
        """The user's list of GPUs, if that is shorter than Slurm's."""
        lists = (gpus.Gpus(names, name) for name, names in gpus.lists_in(os.environ).items())
        shortest = min(lists, key=lambda each: len(each.names), default=None)
        if shortest is None:
            return None
        # A driver that is itself a step may have been given fewer than the job.
        slurms = os.environ.get("SLURM_GPUS_ON_NODE") or max([0, *self._gpus_if_known.values()])
        if len(shortest.names) >= int(slurms):
            return None
        if not shortest.names:
            raise ValueError(
                f"{shortest.variable} hides every GPU, but {self.name} has some. Leave it as Slurm "
                "has set it, since the driver opens no GPU, or ask for a job without GPUs."
            )
        return shortest

    @functools.cached_property
    def _gpus_if_known(self) -> dict[str, int]:
        """With `hosts`, a search has no other need of scontrol."""
        with contextlib.suppress(OSError, RuntimeError):
            return self._gpus
        return {}

    @functools.cached_property
    def _gpus(self) -> dict[str, int]:
        return {node.name: node.slots for node in self._nodes}

    @functools.cached_property
    def _nodes(self) -> list[Host]:
        nodes = parse_nodes(self._description) or like_nodes(self._description, os.environ)
        if not nodes:
            raise RuntimeError(
                "SLURM_JOB_ID is set, but Slurm shows no nodes for that job. Run the script inside "
                "a running allocation, or unset the variable."
            )
        return nodes

    @property
    def _is_cut_off(self) -> bool:
        """Whether this is a job's only node, and lacks Slurm's commands, as a container does."""
        is_alone = os.environ.get("SLURM_JOB_NUM_NODES") == "1"
        is_there = self.is_this_host(os.environ.get("SLURM_JOB_NODELIST", "localhost"))
        return is_alone and is_there and not all(map(shutil.which, ("scontrol", "srun")))

    @functools.cached_property
    def _description(self) -> str:
        """This job alone. Slurm also shows the other tasks of an array, and other components."""
        job = os.environ[self.job_variable]
        shown = re.split(r"^(?=JobId=)", _describe(job), flags=re.M)
        return next((each for each in shown if each.startswith(f"JobId={job} ")), "")

    def _tasks(self, nodes: int) -> list[int]:
        tasks = parse_counts(os.environ.get("SLURM_TASKS_PER_NODE", ""))
        if len(tasks) == nodes and "SLURM_STEP_ID" not in os.environ:
            return tasks
        # Inside a step, the variable describes that step. The job's own figure is a total.
        total = int(re.findall(r"NumTasks=(\d+)", self._description + " NumTasks=1")[0])
        return [max(1, total // nodes)] * nodes


def parse_nodes(description: str) -> list[Host]:
    """The nodes in ``scontrol --details show job``, each with a slot for each of its GPUs."""
    nodes = []
    for names, cpus, rest in re.findall(r"^\s+Nodes=(\S+) CPU_IDs=(\S+)(.*)", description, re.M):
        spans = (span.partition("-") for span in cpus.split(","))
        cores = sum(int(last or first) - int(first) + 1 for first, _, last in spans)
        nodes += [Host(name, _count_gpus(rest), cores) for name in _host_names.expand(names)]
    return nodes


def like_nodes(description: str, env: Mapping[str, str]) -> list[Host]:
    """Where Slurm hides what a job has on each node, each is taken to have as many GPUs."""
    listed = re.search(r"(?s)JobState=RUNNING .*\sNodeList=(\S+)", description)
    names = _host_names.expand(listed[1]) if listed else []
    asked = _count_gpus("".join(re.findall(r"TresPerNode=(\S+)", description)))
    count = asked or int(env.get("SLURM_GPUS_ON_NODE", 0))
    cores = dict(zip(names, parse_counts(env.get("SLURM_JOB_CPUS_PER_NODE", "")), strict=False))
    return [Host(name, count, cores.get(name)) for name in names]


def _count_gpus(resources: str) -> int:
    counts = re.findall(r"\bgpu(?::[^:(,\s]+)?(?::|\(CNT:)(\d+)(?=[(),\s]|$)", resources)
    return sum(map(int, counts))


def parse_counts(text: str) -> list[int]:
    """Slurm's way of writing a number for each node, as in ``4(x2),3``."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(count) for count, times in runs for _ in range(int(times or 1))]


def _describe(job: str) -> str:
    advice = "To do without it, list the job's nodes in `hosts`."
    if not shutil.which("scontrol"):
        raise FileNotFoundError(
            f"SLURM_JOB_ID is set, but `scontrol` is not on the PATH. {advice} For a driver in a "
            'container, see "Containers" in docs/sites.md.'
        )
    try:
        return slurm.patiently(lambda: slurm.describe_with_nodes(job), logger.warning)
    except slurm.SlurmError as error:
        raise RuntimeError(f"Slurm has not described job {job} ({error}). {advice}") from None
