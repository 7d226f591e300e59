"""Slurm: a job's hosts and GPUs, and its variables."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
import shutil
import subprocess

from optuna_mn import _host_names
from optuna_mn._cluster.cluster import Cluster
from optuna_mn._cluster.sites.allocation import Host, Site, check_gpus, first_slots
from optuna_mn._cluster.sites.launchers.launcher import Launcher
from optuna_mn._cluster.sites.launchers.srun import Srun


class Slurm(Site):
    job_variable = "SLURM_JOB_ID"
    host_variable = "SLURMD_NODENAME"
    # srun would take these for its options.
    step_variables = (
        r"SLURM_(STEP|NTASKS|NPROCS|PROCID|LOCALID|GPU|TRES|CPU_BIND|CPUS_PER|DISTRIBUTION|PTY).*"
        r"|SLURM_(NNODES|EXPORT_ENV|EXACT|EXCLUSIVE)|SRUN_CPUS_PER_TASK|SLURMD_.*"
    )

    @property
    def name(self) -> str:
        return f"Slurm job {os.environ[self.job_variable]}"

    def hosts(self, cluster: Cluster) -> tuple[Host, ...]:
        description = self._description
        nodes = parse_nodes(description)
        tasks = parse_counts(os.environ.get("SLURM_TASKS_PER_NODE", ""))
        if len(tasks) != len(nodes) or "SLURM_STEP_ID" in os.environ:
            # Inside a step, the variable describes that step. The job's own figure is a total.
            total = int(re.findall(r"NumTasks=(\d+)", description + " NumTasks=1")[0])
            tasks = [max(1, total // len(nodes))] * len(nodes)
        gpu_count = sum(node.slots for node in nodes)
        check_gpus(cluster, cluster.ranks or gpu_count or sum(tasks), gpu_count, "the allocation")
        if gpu_count < (cluster.ranks or 1) and gpu_count < sum(tasks):
            nodes = [
                dataclasses.replace(node, slots=n) for node, n in zip(nodes, tasks, strict=True)
            ]
        return first_slots(
            [node for node in nodes if node.slots], cluster.ranks, "the allocation has"
        )

    def launcher(self, cluster: Cluster) -> Launcher | None:
        gpus = {node.name: node.slots for node in parse_nodes(self._description)}
        return Srun(cluster.launcher_args, gpus, needs_mpi=cluster.framework != "torch")

    @functools.cached_property
    def _description(self) -> str:
        return _scontrol("--details", "show", "job", os.environ[self.job_variable])


def parse_nodes(description: str) -> list[Host]:
    """The nodes in ``scontrol --details show job``, each with a slot for each of its GPUs."""
    nodes = []
    for names, cpus, rest in re.findall(r"^\s+Nodes=(\S+) CPU_IDs=(\S+)(.*)", description, re.M):
        spans = (span.partition("-") for span in cpus.split(","))
        cores = sum(int(last or first) - int(first) + 1 for first, _, last in spans)
        count = sum(
            map(int, re.findall(r"\bgpu(?::[^:(,\s]+)?(?::|\(CNT:)(\d+)(?=[(),\s]|$)", rest))
        )
        nodes += [Host(name, count, cores) for name in _host_names.expand(names)]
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
