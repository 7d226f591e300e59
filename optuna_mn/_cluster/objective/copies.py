"""Noticing that a trial's ranks have not talked to each other, and so have trained copies."""

from __future__ import annotations

import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from optuna_mn._log import logger
from optuna_mn._stack import PACKAGE_FOLDER


def watch_traffic(framework: str) -> Callable[[Any], bool]:
    """In a worker, before the user's code is loaded.

    Return a function of the objective's ``comm`` that tells whether there may have been traffic
    which no check-in has shown.
    """
    return _watch_torch() if framework == "torch" else _watch_mpi()


def _watch_torch() -> Callable[[Any], bool]:
    from optuna_mn._compat.torch import operations_begun, registered_groups

    def operations() -> dict[object, list[int] | None]:
        """A group that has been replaced since, or has been added, counts as used."""
        return {weakref.ref(group): operations_begun(group) for group in registered_groups()}

    before = operations()
    # Not every backend counts its operations.
    return lambda comm: not (before and all(before.values())) or operations() != before


def _watch_mpi() -> Callable[[Any], bool]:
    """Calls on ``COMM_WORLD`` cannot be seen, so it is enough that the user's code asks for it."""
    module: Any = sys.modules["mpi4py.MPI"]
    world, askers = module.COMM_WORLD, set[str]()

    class Watched(types.ModuleType):
        @property
        def COMM_WORLD(self) -> object:
            if not (file := sys._getframe(1).f_code.co_filename).startswith(PACKAGE_FOLDER):
                askers.add(file)
                module.__class__ = types.ModuleType
            return world

    module.__class__ = Watched
    return lambda comm: bool(askers or getattr(comm, "mpi_comm", comm).was_used)


class CopiesCheck:
    """In the driver. The first trial that has trained speaks for all."""

    def __init__(self, *, is_due: bool) -> None:
        self._is_due = is_due

    def on_trained(self, number: int, ranks: int, *, have_talked: bool) -> None:
        if self._is_due and ranks > 1 and not have_talked:
            logger.warning(
                f"The {ranks} ranks of trial {number} made no collective call, so they were copies "
                "of one training. Pass `ranks_per_trial=1` to `create_study`, and each slot runs a "
                f"trial of its own. If they do train together, pass `ranks_per_trial={ranks}`."
            )
        self._is_due = False
