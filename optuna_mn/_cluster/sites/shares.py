"""Dividing a host's GPUs and cores among its slots."""

from __future__ import annotations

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
    return drivers if do_exist and len(names) >= host.slots else hello.gpus
