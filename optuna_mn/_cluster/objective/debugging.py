"""Helping a user to find out why a trial has failed in a worker."""

from __future__ import annotations

import bdb
import contextlib
import os
import pdb
import threading
from typing import Any, NoReturn

from optuna_mn._outcome import Outcome
from optuna_mn._trial_spec import failure_in


class FailureLog:
    """Writes a trial's failure to the log that the driver's report names, once, from any thread."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._unwritten = threading.Lock()

    def begin_trial(self) -> None:
        self._unwritten = threading.Lock()

    def write(self, outcome: Outcome) -> None:
        failure = failure_in(outcome)
        if failure and (failure.rank or 0) == self._rank and self._unwritten.acquire(False):
            # The user may have replaced `sys.stderr`, and another thread may hold its lock.
            with contextlib.suppress(OSError):
                os.write(2, f"{failure.traceback.rstrip()}\n".encode(errors="backslashreplace"))


def explain_breakpoints(number: int) -> None:
    """A debugger that needs no terminal, chosen with ``PYTHONBREAKPOINT``, still works."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise bdb.BdbQuit(
            "A worker has no terminal for a debugger. To run this trial in your own process, open "
            "the study without the `Cluster` (for torch, with `comm=optuna_mn.torch.world()`), and "
            f"call `study.rerun(objective, study.trials[{number}])`."
        )

    pdb.set_trace = refuse
