"""The groups of a job take turns to start their trials, and share one budget."""

from __future__ import annotations

import collections
import dataclasses
import queue
import threading
import time

from optuna.trial import TrialState

from optuna_mn._comm.messenger import Messenger
from optuna_mn._search.budget import Budget
from optuna_mn._search.progress import Progress


@dataclasses.dataclass(frozen=True)
class AskForTurn:
    first_rank: int
    last_state: TrialState | None
    """How that group's last trial ended."""


@dataclasses.dataclass(frozen=True)
class Turn:
    granted: bool
    running: frozenset[int] = frozenset()
    """The numbers of the trials that the job's other groups are running."""
    error: RuntimeError | None = None


@dataclasses.dataclass(frozen=True)
class ReleaseTurn:
    first_rank: int
    started: int | None
    """The number of the trial that the group started, if it started one."""


@dataclasses.dataclass(frozen=True)
class Stop:
    """Any rank may send this to rank 0: let the running trials finish, and start no more."""


class TurnServer:
    """Gives out one turn at a time, on the job's rank 0.

    The messenger's thread calls `handle`, so no group waits for rank 0's training.
    """

    def __init__(self, messenger: Messenger, budget: Budget, progress: Progress) -> None:
        self._messenger = messenger
        self._budget = budget
        self._progress = progress
        self._holder: int | None = None
        self._waiting: collections.deque[int] = collections.deque()
        self._running: dict[int, int] = {}
        self._lock = threading.RLock()

    def handle(self, message: AskForTurn | ReleaseTurn | Stop) -> None:
        with self._lock:
            match message:
                case AskForTurn(first_rank, state):
                    self._running.pop(first_rank, None)
                    if state is not None:
                        self._progress.advance(state)
                    if state is not None and (error := self._budget.count_end(state)):
                        self._messenger.send(first_rank, Turn(False, error=error))
                    else:
                        self._waiting.append(first_rank)
                case ReleaseTurn(first_rank, started):
                    self._holder = None
                    if started is not None:
                        self._running[first_rank] = started
                        self._budget.count_start()
                case Stop():
                    self._budget.stop()
            self._serve()

    def _serve(self) -> None:
        granted = self._budget.allows_another(time.monotonic())
        while self._waiting and (self._holder is None or not granted):
            first_rank = self._waiting.popleft()
            if granted:
                self._holder = first_rank
            self._messenger.send(first_rank, Turn(granted, frozenset(self._running.values())))


class Turns:
    """A first rank's side of `TurnServer`. Every granted turn must be released."""

    def __init__(self, messenger: Messenger, rank: int) -> None:
        self._messenger = messenger
        self._rank = rank
        self._answers: queue.SimpleQueue[Turn] = queue.SimpleQueue()
        messenger.subscribe(Turn, self._answers.put)

    def ask(self, last_state: TrialState | None) -> Turn:
        self._messenger.send(0, AskForTurn(self._rank, last_state))
        return self._answers.get()

    def release(self, started: int | None) -> None:
        self._messenger.send(0, ReleaseTurn(self._rank, started))
