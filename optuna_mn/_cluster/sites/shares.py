"""Dividing a host's GPUs and cores among its slots."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from optuna_mn._cluster.host.cores import Core
from optuna_mn._cluster.host.gpus import Gpus, listed_in
from optuna_mn._cluster.sites.allocation import Host
from optuna_mn._cluster.wire.messages import Hello


def gpus_of(host: Host, hello: Hello, drivers: Gpus | None, *, is_this_host: bool) -> Gpus:
    """The GPUs that a host's slots stand for. `drivers` is the driver's own restriction."""
    if drivers is None or listed_in(hello.env):
        return hello.gpus
    if is_this_host:
        return drivers
    # On another host the restriction holds if it makes sense there. A list of ids does not, nor
    # does one that only keeps the driver off its own host's GPUs.
    found, names = set(hello.gpus.names), drivers.names
    do_exist = found.issuperset(names) if found else all(name[0].isdigit() for name in names)
    return drivers if do_exist and len(names) >= host.gpus else hello.gpus


class CoreShare(NamedTuple):
    cpus: list[int]
    """The hardware threads of one slot. It is empty if there are too few to divide."""
    threads: int
    """How many threads a rank should start. It is the same for all of a host's slots."""


def cores_of(host: Host, cores: list[Core], device: int) -> CoreShare:
    """A slot gets whole cores if there are enough, and otherwise hardware threads."""
    if len(cores) < host.slots:
        # With the second threads last, the first slots that are taken share no core.
        threads = itertools.chain.from_iterable(itertools.zip_longest(*cores))
        cores = [(cpu,) for cpu in threads if cpu is not None]
    # A scheduler that does not confine a job lets it see more cores than it was given.
    count = min(len(cores), host.cores or len(cores)) // host.slots
    own = cores[device * len(cores) // host.slots : (device + 1) * len(cores) // host.slots]
    return CoreShare([cpu for core in own for cpu in core], count) if count else CoreShare([], 1)
