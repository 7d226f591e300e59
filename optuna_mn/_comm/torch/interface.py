"""Having gloo listen where the other hosts of a launched job can reach it."""

from __future__ import annotations

import os
import socket

import torch.distributed as dist

from optuna_mn import _network


def choose(store: dist.Store, rank: int, size: int, master: str | None) -> None:
    """Collective: if gloo needs to be told an interface, name the one that leads to the others.

    `master` is the host of the job's store. On that host its name may stand for loopback, so each
    rank says what the name means to it.
    """
    store, own = dist.PrefixStore("hosts", store), socket.gethostname()
    masters_address = _network.resolve(master) if master else None
    store.set(str(rank), f"{own} {masters_address or ''}")
    if _network.GLOO_INTERFACE in os.environ or not _network.gloo_would_listen_on_loopback():
        return
    for other in range(size):
        host, _, seen_there = store.get(str(other)).decode().partition(" ")
        address = host != own and (masters_address or seen_there or _network.resolve(host))
        if address and (name := _network.interface_with(_network.own_address_towards(address))):
            os.environ[_network.GLOO_INTERFACE] = name
            return
