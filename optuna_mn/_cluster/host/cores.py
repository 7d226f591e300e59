"""Finding the cores that a process may use. It needs only the standard library."""

from __future__ import annotations

import os
import re
from pathlib import Path

Core = tuple[int, ...]
"""A physical core, as the numbers of its hardware threads, which Linux calls CPUs."""

_CPUS = Path("/sys/devices/system/cpu")


def usable() -> list[Core]:
    """Those of one socket are next to each other."""
    cores: dict[tuple[int, int], list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        cores.setdefault(_socket_and_core(cpu), []).append(cpu)
    return [tuple(cores[place]) for place in sorted(cores)]


def _socket_and_core(cpu: int) -> tuple[int, int]:
    folder = _CPUS / f"cpu{cpu}" / "topology"
    try:
        siblings = (folder / "thread_siblings_list").read_text()
        return int((folder / "physical_package_id").read_text()), int(re.split("[,-]", siblings)[0])
    except OSError:
        # Some containers hide these files.
        return 0, cpu
