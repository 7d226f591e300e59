"""The driver's end of all connections. Nothing here ever waits for one peer."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import errno
import hmac
import math
import os
import resource
import selectors
import socket
import time
from typing import Any

from optuna_mn._cluster.wire import tcp
from optuna_mn._cluster.wire.messages import Receipt

_UNREACHABLE = (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH)
_SPARE_FILES = 1024
_MAX_STRANGERS = 256


@dataclasses.dataclass(frozen=True)
class Closed:
    """Stands for the end of a peer's messages."""

    host_lost: bool


class Peer:
    """One connection. It is a stranger until it has proved that it knows the key."""

    def __init__(
        self, opened: socket.socket, address: str, selector: selectors.BaseSelector
    ) -> None:
        self.socket = opened
        self.address = address
        self.is_trusted = False
        self.is_open = True
        self.transfer_at = -math.inf
        """When a part last went either way of a message that is too large to pass at once."""
        self._selector = selector
        self._handshake = b""
        self._nonce = os.urandom(tcp.NONCE)
        self._decoder = tcp.Decoder()
        self._unsent: collections.deque[memoryview] = collections.deque()
        self._awaits_room = False
        opened.setblocking(False)
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        selector.register(opened, selectors.EVENT_READ, self)

    def give_up_after(self, seconds: int) -> None:
        tcp.give_up_after(self.socket, seconds)

    def silent_for(self) -> float:
        return tcp.silent_for(self.socket)

    def send(self, message: object) -> None:
        self.send_encoded(tcp.encode(message))

    def send_encoded(self, data: bytes) -> None:
        if self.is_open:
            self._unsent.append(memoryview(data))
            self.flush()

    def flush(self) -> None:
        try:
            while self._unsent:
                sent = self.socket.send(self._unsent[0])
                if self._awaits_room:
                    self.transfer_at = time.monotonic()
                if rest := self._unsent.popleft()[sent:]:
                    self._unsent.appendleft(rest)
        except BlockingIOError:
            pass
        except OSError:
            # The next read reports it.
            self._unsent.clear()
        if self._awaits_room != bool(self._unsent):
            self._awaits_room = bool(self._unsent)
            events = selectors.EVENT_READ | selectors.EVENT_WRITE * self._awaits_room
            self._selector.modify(self.socket, events, self)

    def read(self, key: bytes) -> list[Any]:
        wanted = tcp.CHUNK if self.is_trusted else tcp.NONCE + tcp.PROOF - len(self._handshake)
        try:
            data, host_lost = self.socket.recv(wanted), False
        except BlockingIOError:
            return []
        except OSError as error:
            data, host_lost = b"", error.errno in _UNREACHABLE
        if not data:
            self.close()
            return [Closed(host_lost)] * self.is_trusted
        if self.is_trusted:
            return self._decode(data)
        self._shake_hands(data, key)
        return []

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._selector.unregister(self.socket)
            # A forked child of the driver may hold the descriptor too.
            with contextlib.suppress(OSError):
                self.socket.shutdown(socket.SHUT_RDWR)
            self.socket.close()

    def _decode(self, data: bytes) -> list[Any]:
        received = []
        for message in self._decoder.feed(data):
            self.send(message) if isinstance(message, Receipt) else received.append(message)
        if self._decoder.is_in_mid_message:
            self.transfer_at = time.monotonic()
        return received

    def _shake_hands(self, data: bytes, key: bytes) -> None:
        had_nonce, self._handshake = len(self._handshake) >= tcp.NONCE, self._handshake + data
        nonce, proof = self._handshake[: tcp.NONCE], self._handshake[tcp.NONCE :]
        if len(nonce) == tcp.NONCE and not had_nonce:
            self.send_encoded(self._nonce + tcp.proof(key, b"driver", nonce))
        if len(proof) == tcp.PROOF:
            self.is_trusted = hmac.compare_digest(proof, tcp.proof(key, b"worker", self._nonce))
            if not self.is_trusted:
                self.close()


class Listener:
    def __init__(self, address: str, connections: int) -> None:
        """`connections` is how many the workers may have at once."""
        self.key = os.urandom(32)
        self._limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        _allow_open_files(connections + _MAX_STRANGERS + _SPARE_FILES)
        self._room = connections + _MAX_STRANGERS
        self._socket = socket.create_server((address, 0), backlog=socket.SOMAXCONN)
        self._socket.setblocking(False)
        self.port: int = self._socket.getsockname()[1]
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._socket, selectors.EVENT_READ)
        self._strangers: dict[Peer, None] = {}

    def poll(self, seconds: float) -> list[tuple[Peer, Any]]:
        """What trusted peers have sent. It waits for `seconds` at most if there is nothing."""
        received = []
        for key, events in self._selector.select(seconds):
            peer = key.data
            if peer is None:
                self._accept()
            elif peer.is_open:
                if events & selectors.EVENT_WRITE:
                    peer.flush()
                if events & selectors.EVENT_READ:
                    received += [(peer, message) for message in peer.read(self.key)]
                if peer.is_trusted or not peer.is_open:
                    self._strangers.pop(peer, None)
        return received

    def close(self) -> None:
        for key in list(self._selector.get_map().values()):
            if key.data:
                key.data.close()
        self._selector.close()
        self._socket.close()
        resource.setrlimit(resource.RLIMIT_NOFILE, self._limits)

    def _accept(self) -> None:
        for _ in range(_MAX_STRANGERS):
            try:
                opened, (address, _) = self._socket.accept()
            except (BlockingIOError, ConnectionError):
                return
            self._strangers[Peer(opened, address, self._selector)] = None
            if len(self._selector.get_map()) > self._room:
                oldest = next(iter(self._strangers))
                del self._strangers[oldest]
                oldest.close()


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if count - _SPARE_FILES > hard:
        raise OSError(
            f"The driver needs about {count} open files for these slots, but the hard limit is "
            f"{hard}. Raise it (`ulimit -Hn`), or use fewer `ranks`."
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(count, hard)), hard))
