"""Where a trial runs."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass(frozen=True)
class Placement:
    """Each field has one entry for each of the trial's ranks, in their order."""

    ranks: tuple[int, ...]
    """The ranks' numbers in the whole job."""
    hosts: tuple[str, ...]
    devices: tuple[int, ...]
    """Each rank's index among the job's processes on its host, which chooses its GPU."""
