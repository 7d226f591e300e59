"""The communicator that objectives train on, and what lockstep may ask of it."""

from __future__ import annotations

import contextlib
from types import FrameType
from typing import Any

from optuna_mn._placement import Placement


class TrialComm:
    """The communicator that objectives get, for the length of one ``optimize``.

    The watchdog calls the methods that say "from any thread". They must not block, or wait for a
    lock that the main thread can hold.
    """

    def __init__(self, comm: Any) -> None:
        self._comm = comm

    @property
    def comm(self) -> Any:
        return self._comm

    @property
    def needs_rebuild(self) -> bool:
        """Whether the objective left the communicator unfit for the next trial."""
        return False

    def in_trial(self, placement: Placement) -> contextlib.AbstractContextManager[object]:
        """Every rank enters this before each trial, and leaves it after any `rebuild`."""
        return contextlib.nullcontext()

    def operations_begun(self) -> int | None:
        """Local, from any thread. None where collectives check in, or cannot be made to fail."""
        return None

    def is_in_collective(self, innermost: FrameType) -> bool:
        """Whether a thread at this frame may be waiting for a collective."""
        return False

    def free_peers(self) -> None:
        """Local, from any thread: make collectives on `comm` fail, where that is possible."""

    def is_secondary(self, error: BaseException) -> bool:
        """Whether `error` looks like the effect of another rank's `free_peers`."""
        return False

    def rebuild(self) -> None:
        """Collective: make `comm` fit for use after a trial that ended out of step."""

    def close(self) -> None:
        """Collective: leave the user's communicator as it was."""
