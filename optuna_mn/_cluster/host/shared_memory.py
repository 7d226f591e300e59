"""Removing the shared memory that MPI ranks of a Slurm job's earlier run have left."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path


def clear_for_step(env: Mapping[str, str]) -> None:
    """Call this before any rank of the step has started.

    MPICH 5 names its segments after the job and the step, and a killed rank leaves them. A requeued
    job has the same step ids again, and its ranks would fail on what they find there.
    """
    if "SLURM_RESTART_COUNT" in env and "SLURM_STEP_ID" in env:
        name = _fnv_1a(f"{env['SLURM_JOB_ID']}.{env['SLURM_STEP_ID']}")
        for segment in Path("/dev/shm").glob(f"mpich_*_{name:x}_*"):
            with contextlib.suppress(OSError):
                segment.unlink()


def _fnv_1a(text: str) -> int:
    """The hash that MPICH uses."""
    value = 0x811C9DC5
    for byte in text.encode():
        value = (value ^ byte) * 0x01000193 % 2**32
    return value
