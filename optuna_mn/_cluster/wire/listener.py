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
import threading
import time
from collections.abc import Callable
from typing import Any

from optuna_mn._cluster.wire import tcp
from optuna_mn._cluster.wire.messages import Receipt

_UNREACHABLE = (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH)
# A host that is there answers a probe every two seconds.
_SILENCE_OF_A_CUT = 5.0
_SPARE_FILES = 1024
_MAX_STRANGERS = 256
_STAND_IN_AFTER = 0.05


@dataclasses.dataclass(frozen=True)
class Closed:
    """Stands for the end of a peer's messages."""

    host_lost: bool


class Peer:
    """One connection. It is a stranger until it has proved that it knows the key."""

    def __init__(
        self,
        opened: socket.socket,
        address: str,
        selector: selectors.BaseSelector,
        lock: threading.RLock,
    ) -> None:
        self.socket = opened
        self.address = address
        self.is_trusted = False
        self.is_open = True
        """It stays open until the driver has been handed all of its messages."""
        self.transfer_at = -math.inf
        """When a part last went either way of a message that is too large to pass at once."""
        self._selector = selector
        self._lock = lock
        self._has_ended = self._is_lost = False
        self._handshake = b""
        self._nonce = os.urandom(tcp.NONCE)
        self._decoder = tcp.Decoder()
        self._unsent: collections.deque[memoryview] = collections.deque()
        self._awaits_room = False
        opened.setblocking(False)
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        selector.register(opened, selectors.EVENT_READ, self)

    def give_up_after(self, seconds: int) -> None:
        if self.is_open:
            tcp.give_up_after(self.socket, seconds)

    def silent_for(self) -> float:
        return 0.0 if self._has_ended else tcp.silent_for(self.socket)

    def send(self, message: object) -> None:
        self.send_encoded(tcp.encode(message))

    def send_encoded(self, data: bytes) -> None:
        with self._lock:
            if not self._has_ended:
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
        except OSError as error:
            # The kernel reports an error once, and the next read finds only the end.
            self._is_lost |= self._shows_a_lost_host(error)
            self._unsent.clear()
        if self._awaits_room != bool(self._unsent):
            self._awaits_room = bool(self._unsent)
            events = selectors.EVENT_READ | selectors.EVENT_WRITE * self._awaits_room
            self._selector.modify(self.socket, events, self)

    def read(self, key: bytes) -> list[Any]:
        wanted = tcp.CHUNK if self.is_trusted else tcp.NONCE + tcp.PROOF - len(self._handshake)
        try:
            data = self.socket.recv(wanted)
        except BlockingIOError:
            return []
        except OSError as error:
            data = b""
            self._is_lost |= self._shows_a_lost_host(error)
        if self.is_trusted and data:
            return self._decode(data)
        if self.is_trusted:
            self._end()
            return [Closed(self._is_lost)]
        if data:
            self._shake_hands(data, key)
        else:
            self.close()
        return []

    def close(self) -> None:
        with self._lock:
            if self.is_open:
                self.is_open = False
                self._end()
                # A forked child of the driver may hold the descriptor too.
                with contextlib.suppress(OSError):
                    self.socket.shutdown(socket.SHUT_RDWR)
                self.socket.close()

    def _end(self) -> None:
        if not self._has_ended:
            self._has_ended = True
            self._selector.unregister(self.socket)

    def _shows_a_lost_host(self, error: OSError) -> bool:
        """After a short cut, a supervisor that has given up answers the next probe with a reset."""
        return error.errno in _UNREACHABLE or self.silent_for() >= _SILENCE_OF_A_CUT

    def _decode(self, data: bytes) -> list[Any]:
        received = []
        for message in self._decoder.feed(data):
            if isinstance(message, Receipt):
                self.send(message)
            else:
                received.append(message)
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
    """The driver reads in `poll`. A thread stands in for it while it is busy with anything else.

    Passing every message from one thread to the other would slow down each trial call.
    """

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
        self._lock = threading.RLock()
        self._arrived: list[tuple[Peer, Any]] = []
        self._on_arrival: Callable[[Peer, object], None] = lambda peer, message: None
        self._polled_at = time.monotonic()
        """It is infinite during `poll`."""
        self._error: Exception | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._stand_in, name="optuna_mn-reader", daemon=True)

    def start(self, on_arrival: Callable[[Peer, object], None]) -> None:
        """`on_arrival` sees each message as it is read, on either thread, one at a time."""
        self._on_arrival = on_arrival
        self._thread.start()

    def poll(self, seconds: float) -> list[tuple[Peer, Any]]:
        """What trusted peers have sent. It waits for `seconds` at most if there is nothing."""
        self._polled_at = math.inf
        with self._lock:
            if self._error:
                raise self._error
            self._read(0 if self._arrived else seconds)
            received, self._arrived = self._arrived, []
        for peer, message in received:
            if isinstance(message, Closed):
                peer.close()
        self._polled_at = time.monotonic()
        return received

    def close(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join()
        peers = [key.data for key in self._selector.get_map().values() if key.data]
        for peer in peers + [peer for peer, _ in self._arrived]:
            peer.close()
        self._selector.close()
        self._socket.close()
        resource.setrlimit(resource.RLIMIT_NOFILE, self._limits)

    def _stand_in(self) -> None:
        has_read = False
        try:
            while not self._closing.wait(0.001 if has_read else _STAND_IN_AFTER):
                has_read = False
                if time.monotonic() - self._polled_at >= _STAND_IN_AFTER:
                    with self._lock:
                        has_read = self._read(0)
        except Exception as error:
            self._error = error

    def _read(self, seconds: float) -> bool:
        """Return whether any connection had news."""
        ready = self._selector.select(seconds)
        for key, events in ready:
            peer = key.data
            if peer is None:
                self._accept()
            elif peer.is_open:
                if events & selectors.EVENT_WRITE:
                    peer.flush()
                for message in peer.read(self.key) if events & selectors.EVENT_READ else ():
                    self._arrived.append((peer, message))
                    self._on_arrival(peer, message)
                if peer.is_trusted or not peer.is_open:
                    self._strangers.pop(peer, None)
        return bool(ready)

    def _accept(self) -> None:
        for _ in range(_MAX_STRANGERS):
            try:
                opened, (address, _) = self._socket.accept()
            except (BlockingIOError, ConnectionError):
                return
            self._strangers[Peer(opened, address, self._selector, self._lock)] = None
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
