"""A worker's connection to the driver, which its main thread and its watchdog share."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import pickle
import threading
import time
from typing import Any, NoReturn

from optuna_mn._cluster.wire import protocol, tcp
from optuna_mn._storage.values import as_sent
from optuna_mn._trial_spec import Answer, TrialCall


class DriverLink:
    def __init__(self, connection: tcp.Connection) -> None:
        self.time_out: protocol.TimeOut | None = None
        self.peer_failed: protocol.PeerFailed | None = None
        self._connection = connection
        self._inbox: collections.deque[Any] = collections.deque()
        self._received_at = time.monotonic()
        self._asking = threading.Lock()
        self._reading = threading.Lock()
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._connection.send(message)

    def try_send(self, message: object) -> bool:
        """For the watchdog, which must not wait for another thread."""
        if not self._sending.acquire(blocking=False):
            return False
        try:
            with contextlib.suppress(OSError):
                self._connection.send(message)
        finally:
            self._sending.release()
        return True

    def receive(self) -> Any:
        with self._reading:
            while not self._inbox:
                try:
                    self._sort(self._connection.receive())
                except (EOFError, OSError):
                    wait_to_be_killed()
            self._received_at = time.monotonic()
            return self._inbox.popleft()

    def poll(self) -> None:
        """For the watchdog: look for the driver's orders, unless another thread is reading."""
        if self._reading.acquire(blocking=False):
            try:
                with contextlib.suppress(EOFError, OSError):
                    for message in self._connection.arrived():
                        self._sort(message)
            finally:
                self._reading.release()

    def answer(self, call: TrialCall) -> Answer:
        """Takes the place of Optuna's trial on the first rank."""
        if call.method == "set_user_attr":
            as_sent(*call.args)
        elif call.method == "report":
            call = dataclasses.replace(call, args=(as_number(call.args[0]), call.args[1]))
        elif call.method == "set_constraint":
            call = dataclasses.replace(call, args=(call.args[0], as_number(call.args[1])))
        answer: Answer = self._ask(call)
        return answer

    def forward(self, method: str, *args: Any) -> Any:
        """Takes the place of the study's storage on the first rank."""
        return self._ask(protocol.StorageCall(method, args))

    def _ask(self, call: object) -> Any:
        pickled = pickle.dumps(call)
        with self._asking:
            self.send(protocol.Request(pickled, time.monotonic() - self._received_at))
            reply: protocol.Reply = self.receive()
        if reply.failure:
            raise reply.failure.rebuild()
        return pickle.loads(reply.pickled)

    def _sort(self, message: object) -> None:
        if isinstance(message, protocol.TimeOut):
            self.time_out = message
        elif isinstance(message, protocol.PeerFailed):
            self.peer_failed = message
        else:
            self._inbox.append(message)


@dataclasses.dataclass(frozen=True)
class NotANumber:
    """Stands in for a value that the driver may be unable to unpickle."""

    text: str

    def __repr__(self) -> str:
        return self.text


def as_number(value: Any) -> Any:
    """A tensor becomes a float here, so that the driver need not import its framework.

    Anything else is left for Optuna to refuse, by its description if it is not plain.
    """
    try:
        return float(value)
    except Exception:
        return value if value is None or isinstance(value, str) else NotANumber(repr(value))


def wait_to_be_killed() -> NoReturn:
    """The supervisor does it. An exit of our own would look like a death."""
    while True:
        time.sleep(60)
