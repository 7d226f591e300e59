"""Reading a command's metrics. This runs in a supervisor, so it imports little."""

from __future__ import annotations

import dataclasses
import re
from typing import NamedTuple

Metric = str | re.Pattern[str]


@dataclasses.dataclass(frozen=True)
class Watch:
    """What to look for in the output of a command's first rank."""

    metrics: tuple[Metric, ...]
    step: Metric | None
    most_reports: int


class Reading(NamedTuple):
    metric: int
    """Its place in the list of metrics."""
    value: float
    step: int | None
    line: str
    """The text around it."""
