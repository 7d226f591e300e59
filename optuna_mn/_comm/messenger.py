"""The thread that carries messages between ranks while their main threads are busy."""

from __future__ import annotations

import collections
import pickle
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from optuna_mn._comm.transport import Transport

M = TypeVar("M")

_LONGEST_ROUND = 1.0


class Messenger:
    """Delivers each message, which is a dataclass, to the receiver's handler for its type.

    Handlers run on the messenger's thread, or for a message to oneself on the sender's. They must
    not block. Where the transport has no mailbox, only messages to oneself arrive.
    """

    def __init__(self, job: Transport, interval: float) -> None:
        self.error: Exception | None = None
        """What has stopped the messenger's thread, if anything."""
        self._handlers: dict[type, Callable[[Any], object]] = {}
        self._job = job
        self._mailbox = job.mailbox if job.size > 1 else None
        self._interval = interval
        self._outbox: collections.deque[tuple[int, bytes]] = collections.deque()
        self._wake = threading.Event()
        self._closing = False
        self._rounds = 0
        self._round_at = time.monotonic()
        self._thread = threading.Thread(target=self._pump, name="optuna_mn-messenger", daemon=True)

    def start(self) -> None:
        if self._mailbox is not None:
            self._thread.start()

    def subscribe(self, kind: type[M], handler: Callable[[M], object]) -> None:
        self._handlers[kind] = handler

    def send(self, rank: int, message: object) -> None:
        if rank == self._job.rank:
            self._handlers[type(message)](message)
        elif self._mailbox is not None:
            self._outbox.append((rank, pickle.dumps(message)))
            self._wake.set()

    @property
    def is_stuck(self) -> bool:
        """Whether the mailbox itself has stopped answering."""
        return not self._closing and time.monotonic() - self._round_at > _LONGEST_ROUND

    def flush(self, patience: float) -> None:
        """Wait until the messages that were sent have left this process."""
        deadline = time.monotonic() + patience
        while self._outbox and self._thread.is_alive() and time.monotonic() < deadline:
            time.sleep(0.0002)

    def catch_up(self, patience: float) -> None:
        """Wait until the messages that have already arrived are delivered."""
        # The round that is under way may have looked too early.
        goal, deadline = self._rounds + 2, time.monotonic() + patience
        while self._rounds < goal and self._thread.is_alive() and time.monotonic() < deadline:
            self._wake.set()
            time.sleep(0.002)

    def close(self) -> None:
        """Collective."""
        if self._mailbox is not None:
            self._closing = True
            self._wake.set()
            self._thread.join()
            self._mailbox.empty()

    def _pump(self) -> None:
        assert self._mailbox is not None
        try:
            while not self._closing:
                while self._outbox:
                    self._mailbox.post(*self._outbox[0])
                    self._outbox.popleft()
                for message in map(pickle.loads, self._mailbox.collect()):
                    self._handlers[type(message)](message)
                self._rounds += 1
                self._round_at = time.monotonic()
                self._wake.wait(self._interval)
                self._wake.clear()
        except Exception as error:
            self.error = error
