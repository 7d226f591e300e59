"""The groups of a job take turns to start their trials, and share one budget and failure policy."""

from __future__ import annotations

import collections
import dataclasses
import queue
import threading
import time

from optuna.trial import TrialState

from optuna_mn._comm.messenger import Messenger
from optuna_mn._options import Limits
from optuna_mn._search.budget import Budget
from optuna_mn._search.code.files import Parts
from optuna_mn._search.lifecycle import Ending
from optuna_mn._search.policy import FailurePolicy, events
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
    error: BaseException | None = None
    script: Parts | None = None
    """What the objective uses from the script, on rank 0. A variable may differ between ranks."""


@dataclasses.dataclass(frozen=True)
class ReleaseTurn:
    first_rank: int
    started: int | None
    """The number of the trial that the group started, if it started one."""


@dataclasses.dataclass(frozen=True)
class Stop:
    """Any rank may send this to rank 0: let the running trials finish, and start no more."""

    first_rank: int | None = None
    ending: Ending | None = None
    """The error with which that rank's group has left the search."""


class TurnServer:
    """Gives out one turn at a time, on the job's rank 0.

    The messenger's thread calls `handle`, so no group waits for rank 0's training.
    """

    def __init__(self, messenger: Messenger, limits: Limits, progress: Progress) -> None:
        self._messenger = messenger
        self._budget = Budget(limits, time.monotonic())
        self._policy = FailurePolicy()
        self._has_a_total = limits.total_trials is not None
        self._progress = progress
        self._holder: int | None = 0
        """Rank 0 holds the turn until `open`."""
        self._waiting: collections.deque[int] = collections.deque()
        self._running: dict[int, int] = {}
        self._script: Parts | None = None
        self._has_announced = False
        self._lock = threading.RLock()

    def open(self, script: Parts | None) -> None:
        """Rank 0 is ready: the progress bar counts trials, and a request to stop finds the job."""
        with self._lock:
            self._holder, self._script = None, script
            self._serve()

    def handle(self, message: AskForTurn | ReleaseTurn | Stop) -> None:
        with self._lock:
            match message:
                case AskForTurn(first_rank, state):
                    number = self._running.pop(first_rank, None)
                    if state is not None and number is not None:
                        self._count_end(number, state)
                    self._waiting.append(first_rank)
                case ReleaseTurn(first_rank, started):
                    self._holder = None
                    if started is not None:
                        self._running[first_rank] = started
                        self._budget.count_start()
                        self._policy.tell(events.Started(started))
                    else:
                        self._budget.count_wait()
                case Stop(stopped, ending):
                    self._budget.stop()
                    if ending and not self._has_announced:
                        self._has_announced = True
                        ending.announce([n for r, n in self._running.items() if r != stopped])
            self._serve()

    def _count_end(self, number: int, state: TrialState) -> None:
        self._progress.advance(state)
        if state == TrialState.FAIL:
            self._policy.tell(events.Raised(number, counts=self._has_a_total))
        else:
            self._policy.tell(events.Succeeded(number))

    def _serve(self) -> None:
        is_in_doubt = self._policy.is_in_doubt
        if is_in_doubt and self._waiting and not self._running and self._holder is None:
            self._budget.stop()
            self._messenger.send(self._waiting.pop(), Turn(False, error=self._policy.error()))
        granted = self._budget.allows_another(time.monotonic())
        while self._waiting and not (granted and (is_in_doubt or self._holder is not None)):
            first_rank = self._waiting.popleft()
            if granted:
                self._holder = first_rank
            running = frozenset(self._running.values())
            self._messenger.send(first_rank, Turn(granted, running, script=self._script))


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
