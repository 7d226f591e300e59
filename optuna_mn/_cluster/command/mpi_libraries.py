"""Which MPI a command has loaded.

Under the launcher of another MPI, each rank takes itself for a whole job, and nothing fails. The
program may be behind a wrapper, so the only sure way to know is to look at its processes.
"""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

import psutil

OPEN_MPI, MPICH = "Open MPI", "MPICH"
# Intel's, Cray's and MVAPICH are of MPICH's family, and keep its library's version.
_LIBRARIES = {
    OPEN_MPI: re.compile(r"/\S*/libmpi\.so\.[2-9]0\b\S*"),
    MPICH: re.compile(r"/\S*/libmpi(?:ch|_[a-z]+_?\d*)?\.so\.12\b\S*"),
}


def loaded() -> dict[str, str]:
    """The families of MPI in this process's descendants, each with its library's path."""
    found: dict[str, str] = {}
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(OSError):
            found |= in_maps(Path(f"/proc/{process.pid}/maps").read_text(errors="replace"))
    return found


def in_maps(maps: str) -> dict[str, str]:
    lines = "\n".join(line for line in maps.splitlines() if "/libmpi" in line)
    found = {name: match[0] for name, each in _LIBRARIES.items() if (match := each.search(lines))}
    if MPICH in found and "/libpmix." in maps:
        # An MPICH that is built on PMIx can be started by Open MPI's launchers.
        found.setdefault(OPEN_MPI, found[MPICH])
    return found
