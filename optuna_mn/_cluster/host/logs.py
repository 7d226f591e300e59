"""Where each rank's output goes."""

from __future__ import annotations

import dataclasses
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Logs:
    """The names of one study's log files."""

    folder: Path

    def of_trial(self, number: int, rank: int) -> str:
        return str(self.folder / f"trial-{number}" / f"rank-{rank}.log")

    def of_start(self, name: str, rank: int) -> str:
        """For what workers print before their first trial. An empty one is removed."""
        return str(self.folder / f"start-{name}-rank-{rank}.log")
