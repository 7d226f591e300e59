"""The thread that carries messages between ranks while their main threads are busy."""

from __future__ import annotations

import collections
import pickle
import threading
import time
from collections.abc import Callable
from typing import Any

from optuna_mn._transport import Transport


class Post:
    """Delivers ``send(rank, topic, *args)`` to that rank's ``handlers[topic](*args)``.

    Handlers run on the post's thread, or for a message to oneself on the sender's. They must
    not block. Where the transport has no mailbox, only messages to oneself arrive.
    """

    def __init__(
        self, job: Transport, interval: float, on_break: Callable[[Exception], None]
    ) -> None:
        self.handlers: dict[str, Callable[..., None]] = {}
        self._job = job
        self._mailbox = job.mailbox if job.size > 1 else None
        self._interval = interval
        self._on_break = on_break
        self._outbox: collections.deque[tuple[int, bytes]] = collections.deque()
        self._wake = threading.Event()
        self._closing = False
        self._rounds = 0
        self._thread = threading.Thread(target=self._pump, name="optuna_mn-post", daemon=True)

    def start(self) -> None:
        if self._mailbox is not None:
            self._thread.start()

    def send(self, rank: int, topic: str, *args: Any) -> None:
        if rank == self._job.rank:
            self.handlers[topic](*args)
        elif self._mailbox is not None:
            self._outbox.append((rank, pickle.dumps((topic, args))))
            self._wake.set()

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
                    self._mailbox.post(*self._outbox.popleft())
                for message in self._mailbox.collect():
                    topic, args = pickle.loads(message)
                    self.handlers[topic](*args)
                self._rounds += 1
                self._wake.wait(self._interval)
                self._wake.clear()
        except Exception as error:
            self._on_break(error)
