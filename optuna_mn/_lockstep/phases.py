"""The phases of a trial's life on one rank. Only the thread that runs ``optimize`` changes them."""

from __future__ import annotations

import dataclasses

from optuna_mn._outcome import Outcome


@dataclasses.dataclass(frozen=True)
class Idle:
    """There is no trial on this rank. The first rank may be in the sampler or in a callback."""


@dataclasses.dataclass(frozen=True)
class Running:
    """The objective is running."""

    trial: int


@dataclasses.dataclass(frozen=True)
class Returning:
    """The objective has ended in the usual way, and this rank waits for the others to do so."""

    trial: int


@dataclasses.dataclass(frozen=True)
class Leaving:
    """The trial is ending out of step. This rank has left the objective, and waits for the rest."""

    trial: int


@dataclasses.dataclass(frozen=True)
class Rebuilding:
    """All ranks have left the objective, and are making their communicator fit for the next one."""

    trial: int
    outcome: Outcome


@dataclasses.dataclass(frozen=True)
class Finished:
    """All ranks know the outcome, and the first rank is storing it."""

    trial: int
    outcome: Outcome


Phase = Idle | Running | Returning | Leaving | Rebuilding | Finished
