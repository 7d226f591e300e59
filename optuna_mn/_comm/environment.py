"""Making a launched rank's environment describe its trial, for libraries and child processes."""

from __future__ import annotations

import contextlib
import os
import socket
import weakref
from collections.abc import Iterator, Mapping

from optuna_mn import _network
from optuna_mn._comm.torchrun import World
from optuna_mn._comm.transport import Transport
from optuna_mn._comm.trial_comm import TrialComm
from optuna_mn._placement import Placement

LOOPBACK = "127.0.0.1"
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
"""Without these, gloo and NCCL listen on the host's network even for ranks that share the host."""


class Environment:
    """The variables that describe the ranks of a transport, with a rendezvous address of their own.

    Making one is collective. The port stays reserved for as long as this object lives.
    """

    def __init__(self, ranks: Transport) -> None:
        address = ""
        if ranks.rank == 0:
            host = LOOPBACK if len(set(ranks.hosts)) == 1 else _own_address()
            address = f"{host} {self._reserve_port()}"
        host, port = ranks.broadcast(address.encode()).decode().split()
        self._rank = ranks.rank
        self._world = World(ranks.hosts, host, int(port))

    def _reserve_port(self) -> int:
        # A server that also sets SO_REUSEADDR can listen here, but the kernel offers it to nobody.
        reservation = socket.socket()
        weakref.finalize(self, reservation.close)
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("", 0))
        port: int = reservation.getsockname()[1]
        return port

    def variables(self, device: int) -> dict[str, str]:
        return self._world.in_a_job(self._rank, device)

    def missing_variables(self, device: int) -> dict[str, str]:
        return {
            name: value for name, value in self.variables(device).items() if name not in os.environ
        }


def _own_address() -> str:
    """This host's address on the network over which the job met, or else its name."""
    master = _network.resolve(os.environ["MASTER_ADDR"]) if "MASTER_ADDR" in os.environ else None
    if master and (address := _network.own_address_towards(master)):
        return address
    return socket.gethostname()


@contextlib.contextmanager
def _exported(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)


def loopback_settings() -> dict[str, str]:
    """An interface that the user has named stays."""
    return {name: value for name, value in ON_LOOPBACK.items() if name not in os.environ}


def on_loopback_if(is_on_one_host: bool) -> contextlib.AbstractContextManager[None]:
    return _exported(loopback_settings() if is_on_one_host else {})


def says_one_host() -> bool:
    """Whether torchrun's variables say that all ranks of the job are on this host."""
    size = os.environ.get("WORLD_SIZE")
    return size is not None and os.environ.get("LOCAL_WORLD_SIZE") == size


class ExportingComm(TrialComm):
    """Makes the environment describe the trial's ranks while a trial runs."""

    def __init__(self, comm: object, group: Transport, *, is_whole_job: bool) -> None:
        super().__init__(comm)
        self._ranks = group
        self._is_whole_job = is_whole_job
        self._environment = Environment(group)

    @contextlib.contextmanager
    def in_trial(self, placement: Placement) -> Iterator[None]:
        # Without `RANK`, only the launcher's own variables describe a job, and rightly so.
        is_needed = "RANK" in os.environ or not self._is_whole_job
        device = placement.devices[self._ranks.rank]
        with _exported(self._environment.variables(device) if is_needed else {}):
            yield

    def rebuild(self) -> None:
        # A child that the failed trial left behind may still be using the old address.
        self._environment = Environment(self._ranks)
