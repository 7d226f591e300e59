"""Which of this host's addresses and interfaces other hosts can reach. A supervisor imports it."""

from __future__ import annotations

import contextlib
import ipaddress
import socket

import psutil

GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


def resolve(host: str) -> str | None:
    """The first address that `host` has here, unless it has none or that is a loopback one."""
    with contextlib.suppress(OSError, UnicodeError):
        address = str(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])
        return None if ipaddress.ip_address(address).is_loopback else address
    return None


def own_address_towards(address: str) -> str | None:
    """The address from which this host would connect to that one."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        # This sends nothing. It only makes the kernel choose a route.
        probe.connect((address, 9))
        return str(probe.getsockname()[0])
    return None


def gloo_would_listen_on_loopback() -> bool:
    """Gloo listens where the host's name resolves to, which on Debian and Ubuntu is 127.0.1.1."""
    return resolve(socket.gethostname()) is None


def interface_with(address: str | None) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if address in [a.address for a in own]), None)
