"""The record that a running job keeps in its study.

The format is in ``docs/reference/stored-format.md``.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from optuna_mn._search.usage.placements import Period

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

T = TypeVar("T", bound="DataclassInstance")


@dataclasses.dataclass(frozen=True)
class JobRecord:
    """One call of ``optimize``. Times are seconds since the epoch."""

    name: str = "unknown"
    host: str = "unknown"
    began: float = 0.0
    slots: int = 0
    ranks_per_trial: int | None = None
    total_trials: int | None = None
    n_trials: int | None = None
    deadline: float | None = None
    submission: str | None = None
    """It is set only for the one call that the jobs of ``optuna-mn submit`` share."""
    index: int = 0
    """The job's place in that submission's array."""
    heartbeat: str | None = None
    """The name of its heartbeat file beside a journal. Without one, it renews `seen` instead."""
    seen: float = 0.0
    grace: float = 0.0
    """The seconds of silence after which it is taken to have been killed."""
    stops_before: int = 0
    """How many requests to stop the study had had when the job began. Later ones apply to it."""

    @property
    def period(self) -> Period:
        return Period(self.began, self.slots)

    @property
    def key(self) -> str:
        return f"{self.began:.6f}"

    @property
    def task(self) -> str | None:
        """Unlike `key`, this stays the same when a submitted job is queued again."""
        return self.submission and f"{self.submission}/{self.index}"


def parse(kind: type[T], stored: Mapping[str, Any]) -> T:
    """A later release may add fields, which are ignored. Missing ones get their defaults."""
    names = {field.name for field in dataclasses.fields(kind)}
    return kind(**{name: stored[name] for name in names & stored.keys()})
