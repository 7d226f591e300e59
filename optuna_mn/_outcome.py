"""How a trial ended. Running a trial gives an outcome, and the search stores it."""

from __future__ import annotations

import dataclasses
from typing import Any

from optuna_mn._failure import Failure


@dataclasses.dataclass(frozen=True)
class Completed:
    value: Any
    """What the objective returned on this rank."""


@dataclasses.dataclass(frozen=True)
class Pruned:
    reason: str = ""


@dataclasses.dataclass(frozen=True)
class Failed:
    failure: Failure


Outcome = Completed | Pruned | Failed
