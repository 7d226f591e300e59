"""Where each rank's output goes."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Logs:
    """The names of one study's log files."""

    folder: Path

    def of_trial(self, number: int, rank: int) -> str:
        return str(self.folder / f"trial-{number}" / f"rank-{rank}.log")

    def of_start(self, name: str, rank: int) -> str:
        """For what workers print before their first trial."""
        return str(self.folder / f"start-{name}-rank-{rank}.log")


def remove_if_empty(log: str) -> None:
    """Call it on the host that wrote the log, since NFS may show others an old size.

    A trial's folder goes with its last log.
    """
    with contextlib.suppress(OSError):
        if not os.path.getsize(log):
            os.remove(log)
            if os.path.basename(log).startswith("rank-"):
                os.rmdir(os.path.dirname(log))
