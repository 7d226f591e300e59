"""Messages over TCP between the driver and its workers. It needs only the standard library.

Both ends prove that they know the key before either unpickles anything. The worker sends a nonce,
the driver answers with its own nonce and its proof, and the worker sends its proof.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import fcntl
import hmac
import os
import pickle
import select
import signal
import socket
import struct
import sys
from collections.abc import Iterator, Sequence
from typing import Any

KEY_VARIABLE = "OPTUNA_MN_KEY"
NONCE = PROOF = 32
_HEADER = 8
_CONNECT_SECONDS = 3.0
# The place of `tcpi_last_ack_recv` in Linux's `struct tcp_info`.
_LAST_ACK_OFFSET = 56
CHUNK = 1 << 18


def proof(key: bytes, role: bytes, nonce: bytes) -> bytes:
    return hmac.digest(key, role + nonce, "sha256")


def encode(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(_HEADER, "little") + data


class Decoder:
    """Turns a stream of bytes back into messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    @property
    def is_in_mid_message(self) -> bool:
        return bool(self._buffer)

    def feed(self, data: bytes) -> list[Any]:
        buffer, messages = self._buffer, []
        buffer += data
        while len(buffer) >= (end := _HEADER + int.from_bytes(buffer[:_HEADER], "little")):
            messages.append(pickle.loads(buffer[_HEADER:end]))
            del buffer[:end]
        return messages


def give_up_after(connection: socket.socket, seconds: int) -> None:
    """Fail the connection once the peer's kernel has been silent for this long.

    The kernel answers for a process that is stopped or holds the GIL, so only a lost host fails.
    """
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 2)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, seconds * 1000)


def silent_for(connection: socket.socket) -> float:
    """The seconds since the peer's kernel last answered.

    Sending restarts the timer of `give_up_after`, so a deadline that must hold looks at this too.
    """
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_ACK_OFFSET + 4)
    return int.from_bytes(info[_LAST_ACK_OFFSET:], sys.byteorder) / 1000


class Connection:
    """A worker's end. Reading raises `EOFError` or `OSError` once the driver is gone."""

    def __init__(self, opened: socket.socket) -> None:
        self.socket = opened
        self._decoder = Decoder()
        self._inbox: collections.deque[Any] = collections.deque()

    def send(self, message: object) -> None:
        self.socket.sendall(encode(message))

    def receive(self) -> Any:
        while not self._inbox:
            self._read()
        return self._inbox.popleft()

    def arrived(self) -> list[Any]:
        """The messages that can be had without waiting."""
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        if poller.poll(0):
            self._read()
        return [self._inbox.popleft() for _ in range(len(self._inbox))]

    @contextlib.contextmanager
    def dying_if_closed(self) -> Iterator[None]:
        """While no message is due, have SIGIO end this process if the driver is gone."""
        signal.signal(signal.SIGIO, signal.SIG_DFL)
        flags = fcntl.fcntl(self.socket, fcntl.F_GETFL)
        fcntl.fcntl(self.socket, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(self.socket, fcntl.F_SETFL, flags | os.O_ASYNC)
        try:
            # This raises if it has gone already.
            self.arrived()
            yield
        finally:
            fcntl.fcntl(self.socket, fcntl.F_SETFL, flags)

    def abort(self) -> None:
        """Close without a farewell, which would arrive once the link is back and hide the cut."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.socket.close()

    def _read(self) -> None:
        if not (data := self.socket.recv(CHUNK)):
            raise EOFError("The driver has closed the connection.")
        self._inbox.extend(self._decoder.feed(data))


@dataclasses.dataclass(frozen=True)
class Contact:
    """How a launched process reaches the driver."""

    addresses: Sequence[str]
    port: int
    key: bytes

    @classmethod
    def from_launch(cls, arguments: Sequence[str]) -> Contact:
        """The key leaves the environment, so that no rank gets it."""
        port, *addresses = arguments
        return cls(addresses, int(port), bytes.fromhex(os.environ.pop(KEY_VARIABLE)))

    def connect(self) -> Connection:
        """If that fails, exit with the cause. The driver finds it in the launcher's output."""
        try:
            return connect(self.addresses, self.port, self.key)
        except OSError as error:
            sys.exit(str(error))

    def narrowed_to(self, connection: Connection) -> Contact:
        """Only the address that has worked, since trying the others takes seconds."""
        return dataclasses.replace(self, addresses=[connection.socket.getpeername()[0]])


def connect(addresses: Sequence[str], port: int, key: bytes) -> Connection:
    """Connect to the first of the driver's addresses at which it proves to be the driver."""
    problems = []
    for address in addresses:
        try:
            opened = socket.create_connection((address, port), _CONNECT_SECONDS)
        except OSError as error:
            problems.append(f"{address}: {error}")
            continue
        # The driver may be suspended, for any length of time.
        opened.settimeout(None)
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        nonce = os.urandom(NONCE)
        opened.sendall(nonce)
        reply = opened.recv(NONCE + PROOF, socket.MSG_WAITALL)
        if hmac.compare_digest(reply[NONCE:], proof(key, b"driver", nonce)):
            opened.sendall(proof(key, b"worker", reply[:NONCE]))
            return Connection(opened)
        opened.close()
        problems.append(f"{address}: this is not the driver")
    raise ConnectionError(
        f"{socket.gethostname()} cannot reach the driver on port {port} ({'; '.join(problems)}). "
        "Workers must be able to connect to the driver's host, so check its firewall."
    )
