"""Noticing, in the driver, that a trial's ranks are copies of one serial run."""

from __future__ import annotations

import contextlib
import os
import shlex
from collections.abc import Mapping

from optuna_mn._cluster.command import containers
from optuna_mn._cluster.command.mpi_libraries import OPEN_MPI
from optuna_mn._cluster.command.peers import ENOUGH_LINES
from optuna_mn._cluster.sites.launchers import mpiexec
from optuna_mn._cluster.wire.messages import Peers


def are_connected(seen: Mapping[int, Peers]) -> bool:
    """Whether any rank has held a connection to another, or may have."""
    holders = {pair: rank for rank, peers in seen.items() for pair in peers.ports}
    is_joined = any(holders.get((far, near), rank) != rank for (near, far), rank in holders.items())
    return is_joined or any(peers.is_cleared for peers in seen.values())


def are_copies(seen: Mapping[int, Peers], ranks: int, *, has_ended: bool) -> bool:
    """A program may print its metric once before it connects, so a running one must do so twice."""
    enough = 1 if has_ended else ENOUGH_LINES
    printers = sum(peers.printed >= enough for peers in seen.values())
    return printers == ranks and not are_connected(seen)


def advice(ranks: int, libraries: Mapping[str, str], started: str | None) -> str:
    """The first rank has loaded these families of MPI, and has `started` this launcher."""
    lines = [
        f"each of the {ranks} ranks has printed the metric, and none has connected to another. "
        "They are copies of one serial run.",
        "To train one model on all of them, give the program its own options for that, such as "
        "Lightning's `devices` of {ranks}. If it needs a launcher such as `accelerate launch`, put "
        "that in the command and pass --per-host. If it uses MPI, pass --framework mpi.",
        "To give each trial one rank, add  --ranks-per-trial 1",
        "If the copies are meant, add  --metric-rank 0",
    ]
    for family, library in list(libraries.items())[:1]:
        launcher = _launcher_for(family, library)
        option = f" --launcher {shlex.quote(launcher)}" if launcher else ""
        lines[1] = f"To run it as one job of {family}, which it has loaded, add  --framework mpi"
        lines[1] += option
    if started:
        lines[1] = f"To start {started} once on each host, and not for each rank, add  --per-host"
    return "\n".join([*lines[:2], containers.ADVICE, *lines[2:]])


def _launcher_for(family: str, library: str) -> str | None:
    """An mpiexec of that family, if the usual one is of another."""
    beside = os.path.join(os.path.dirname(os.path.dirname(library)), "bin", "mpiexec")
    # Debian installs each family's under a name of its own.
    named = "mpiexec.openmpi" if family == OPEN_MPI else "mpiexec.mpich"
    on_path = (os.path.join(folder, "mpiexec") for folder in os.get_exec_path())
    for program in ("mpiexec", named, beside, *on_path):
        with contextlib.suppress(OSError):
            if mpiexec.Mpiexec(program, is_local=True).mpi_family == family:
                return None if program == "mpiexec" else mpiexec.find(program)
    return None
