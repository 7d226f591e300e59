"""What a launcher and its ranks find in their environment, and how they reach the driver."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import json
import os
import re
import socket
import sys
from collections.abc import Mapping
from typing import NamedTuple

import psutil

from optuna_mn import _network
from optuna_mn._cluster.cluster import Cluster
from optuna_mn._cluster.driver.slots import Slots, gpu_of, hosts_of
from optuna_mn._cluster.host import gpus
from optuna_mn._cluster.host.entry import PATH_VARIABLE
from optuna_mn._cluster.sites import shares
from optuna_mn._cluster.sites.allocation import (
    Allocation,
    Host,
    Misfit,
    Site,
    check_gpus,
    same_host,
)
from optuna_mn._cluster.sites.launchers.launcher import Launcher
from optuna_mn._cluster.wire.messages import Hello
from optuna_mn._comm import torchrun
from optuna_mn._comm.environment import LOOPBACK, ON_LOOPBACK

# These describe the driver's own process or host. Settings of the same libraries are passed on.
_OF_THIS_PROCESS = (
    r"HOST(NAME)?|SSH_(CLIENT|CONNECTION|TTY)",
    r"PMI_(RANK|SIZE|FD|PORT|ID|JOBID|SPAWNED|HOSTNAME|UNIVERSE_SIZE|LOCAL_(RANK|SIZE))",
    r"PMI_(CONTROL_(PORT|FD)|SHARED_SECRET)",
    r"PMIX_(RANK|ID|NAMESPACE|HOSTNAME|VERSION|SECURITY_MODE|SYSTEM_TMPDIR|(SERVER|DSTORE)_.*)",
    r"PMIX_(GDS_MODULE|PTL_MODULE|BFROP_BUFFER_TYPE)",
    r"OMPI_(COMM_WORLD|UNIVERSE)_.*|MPI_LOCAL.*|PALS_(APID|NODEID|RANKID|LOCAL_(RANKID|SIZE))",
    torchrun.NAMES,
    *gpus.VARIABLES,
)
# The exceptions are settings, which a site or a user makes.
_OF_A_SLURM_JOB = (
    r"SLURM_(?!CONF|JWT|CLUSTERS$|MPI_TYPE|TIME_FORMAT).*",
    "(SLURMD|SRUN)_.*|TMPDIR",
)
# With these, a launcher makes a process a rank of an MPI job. An agent's ranks are of none.
_OF_AN_MPI_JOB = re.compile(r"(OMPI|OPAL|PRTE|PMIX?|HYDI|HYDRA|PALS|I_MPI|MPIR_CVAR)_|MPI_LOCAL")


class Role(enum.Enum):
    """What a launched process is to take itself for."""

    RANK = enum.auto()
    RANK_UNDER_TORCHRUN = enum.auto()
    WHOLE_HOST = enum.auto()
    """It is no rank, and has all that the trial has on its host."""


class RankSetting(NamedTuple):
    env: dict[str, str]
    cpus: list[int]
    """The rank's own hardware threads. It is empty if its host has too few to divide."""


def import_path() -> dict[str, str]:
    return {PATH_VARIABLE: json.dumps([os.path.abspath(entry) for entry in sys.path])}


def for_launcher(site: Site) -> dict[str, str]:
    # A rank's last words must reach its log even if it crashes. A fork has its agent's setting.
    return {"PYTHONUNBUFFERED": "1"} | _for_any_process(os.environ, site) | import_path()


def for_a_new_job() -> dict[str, str]:
    """What sbatch is to pass on. Inside a job, as in Jupyter, that job's variables stay out."""
    if "SLURM_JOB_ID" not in os.environ:
        return dict(os.environ)
    dropped = re.compile("|".join([*_OF_THIS_PROCESS, *_OF_A_SLURM_JOB]))
    return {name: value for name, value in os.environ.items() if not dropped.fullmatch(name)}


def _for_any_process(env: Mapping[str, str], site: Site) -> dict[str, str]:
    dropped = re.compile("|".join([*_OF_THIS_PROCESS, site.step_variables]))
    return {name: value for name, value in env.items() if not dropped.fullmatch(name)}


def driver_addresses(allocation: Allocation) -> list[str]:
    """The addresses at which workers try to reach the driver, the likeliest first."""
    if allocation.is_local:
        return [LOOPBACK]
    remote = next(
        host.name for host in allocation.hosts if not allocation.site.is_this_host(host.name)
    )
    # A node's name need not resolve.
    found: list[str] = []
    with contextlib.suppress(OSError):
        found += filter(None, [_network.own_address_towards(socket.gethostbyname(remote))])
    for addresses in psutil.net_if_addrs().values():
        found += [each.address for each in addresses if each.family == socket.AF_INET]
    return [each for each in dict.fromkeys(found) if not each.startswith("127.")] or [LOOPBACK]


def below_agents(site: Site, slots: Slots, hellos: list[Hello]) -> list[Hello]:
    """As if a launcher had started these supervisors. Each has its agent's environment."""
    own, hosts, corrected = for_launcher(site), [slot.host for slot in slots], []
    for rank, hello in enumerate(hellos):
        env = {name: value for name, value in hello.env.items() if not _OF_AN_MPI_JOB.match(name)}
        env |= {name: value for name, value in own.items() if _OF_AN_MPI_JOB.match(name)}
        corrected.append(dataclasses.replace(hello, env=env | site.in_a_step(env, hosts, rank)))
    return corrected


def in_launched_order(site: Site, slots: Slots, hellos: list[Hello]) -> Slots:
    """A launcher may put the hosts in another order than it was given."""
    hosts = hosts_of(slots)
    each = len(slots) // len(hosts)
    reported = [hello.env.get(site.host_variable, hello.hostname) for hello in hellos[::each]]
    known = [next((host for host in hosts if same_host(host, name)), None) for name in reported]
    others = (host for host in hosts if host not in known)
    order = [host or next(others) for host in known]
    return (
        tuple(sorted(slots, key=lambda s: order.index(s.host)))
        if set(order) == set(hosts)
        else slots
    )


def for_ranks(
    cluster: Cluster,
    allocation: Allocation,
    launcher: Launcher,
    slots: Slots,
    hellos: list[Hello],
    first_address: str,
    role: Role,
) -> list[RankSetting]:
    """For each rank, what it would see in a job of its trial's size.

    The launcher has carried the driver's environment to each host, and what it has changed there
    stays.
    """
    hosts = {host.name: host for host in allocation.hosts}
    each = len(slots) // len(hosts_of(slots))
    address = LOOPBACK if each == len(slots) else first_address
    world = torchrun.World([slot.host for slot in slots], address, hellos[0].free_port)
    describe = {
        Role.RANK: world.in_a_worker,
        Role.RANK_UNDER_TORCHRUN: world.as_under_torchrun,
        Role.WHOLE_HOST: world.for_a_launcher,
    }[role]
    defaults = torchrun.DEFAULTS if role is Role.RANK_UNDER_TORCHRUN else {}
    if address == LOOPBACK:
        defaults = defaults | ON_LOOPBACK
    drivers, settings = gpus.listed_in(os.environ), []
    for rank, (slot, hello) in enumerate(zip(slots, hellos, strict=True)):
        host, first = hosts[slot.host], rank - rank % each
        share = shares.cores_of(host, hello.cores, slot.device)
        env = {name: value for name, value in hello.env.items() if name not in gpus.VARIABLES}
        cpus = share.cpus
        if role is Role.WHOLE_HOST:
            env = _for_any_process(env, allocation.site)
            devices = (device for _, device in slots[first : first + each])
            cpus = [cpu for n in devices for cpu in shares.cores_of(host, hello.cores, n).cpus]
        env = defaults | env | launcher.corrections(hello.env, share.threads) | describe(rank)
        if hello.interface:
            env.setdefault(_network.GLOO_INTERFACE, hello.interface)
        env.setdefault("OMP_NUM_THREADS", str(share.threads))
        is_this_host = allocation.site.is_this_host(host.name)
        given = shares.gpus_of(host, hello, drivers, is_this_host=is_this_host)
        given = allocation.site.own_gpus(cluster, host, hello, given)
        places = [gpu_of(n, host.slots, host.gpus) for _, n in slots[first : first + each]]
        count = len(given.names)
        # Whoever has listed too many GPUs must hear so from the first group, whatever its GPUs.
        if max(places) >= count or (cluster.hosts and not launcher.spans_alike):
            _check_count(cluster, host, count)
        own = (given.names[place % count] for place in places if count)
        env |= given.showing(dict.fromkeys(own))
        settings.append(RankSetting(env, cpus))
    return settings


def _check_count(cluster: Cluster, host: Host, count: int) -> None:
    """Slots that were taken for GPUs must not end up sharing one in silence."""
    try:
        check_gpus(cluster, host.gpus, count, host.name)
        if host.has_gpus and 0 < count < host.gpus:
            raise ValueError(f"{host.name} has {count} GPU(s), but {host.gpus} were expected.")
    except ValueError as error:
        if not cluster.hosts:
            raise
        raise Misfit(
            host.name, str(error), f"Correct the number for {host.name} in `hosts`."
        ) from None
