"""Slurm's commands, as a submission and its jobs use them."""

from __future__ import annotations

import math
import os
import re
import subprocess
from collections.abc import Collection
from typing import NamedTuple

from optuna_mn._jobs.notes import FOLDER, SCRIPT

_PATIENCE = 30
# These would change which jobs are listed or cancelled.
_FILTERS = ("SQUEUE_", "SCANCEL_")


class SlurmError(Exception):
    """Its message is Slurm's own."""


class Times(NamedTuple):
    """A job's seconds so far, and its limit."""

    used: float
    limit: float
    is_preempted: bool = False
    """Whether it is only running out its grace time."""


class Task(NamedTuple):
    """One job of a submitted array."""

    id: str
    submission: str
    place: int
    """Its index in the array."""
    is_queued: bool


def job_name() -> str | None:
    """The id by which the queue shows the job that this process is in."""
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
        return f"{array}_{os.environ.get('SLURM_ARRAY_TASK_ID')}"
    return os.environ.get("SLURM_JOB_ID")


def times_of(job: str) -> Times:
    shown = _ask("scontrol", "--oneliner", "show", "job", job)
    if found := re.findall(r" RunTime=([\d:-]+) TimeLimit=([\d:-]+|UNLIMITED) ", shown):
        used, limit = map(seconds_in, found[0])
        return Times(used, limit, bool(re.search(r" PreemptTime=(?!None)", shown)))
    raise SlurmError(f"`scontrol show job {job}` gives no time limit.")


def seconds_in(text: str) -> float:
    if text == "UNLIMITED":
        return math.inf
    parts = map(int, reversed(re.split("[:-]", text)))
    return sum(part * unit for part, unit in zip(parts, (1, 60, 3600, 86_400), strict=False))


def may_be_requeued(job: str) -> bool:
    return " Requeue=0 " not in _ask("scontrol", "--oneliner", "show", "job", job)


def requeue(job: str) -> None:
    _ask("scontrol", "requeue", job)


def tasks_of(submissions: Collection[str]) -> list[Task]:
    """Those that are queued or running. A job is known by its script, as Slurm uses ids again."""
    states = "--states=PENDING,CONFIGURING,RUNNING,SUSPENDED"
    options = ["--noheader", "--array", "--all", states, f"--user={os.getuid()}"]
    listed = _ask("squeue", *options, "--format=%i %K %T %o")
    pattern = rf"^(\S+) (\d+) (\S+) .*/{re.escape(FOLDER)}/([\w-]+)/{re.escape(SCRIPT)}\s*$"
    return [
        Task(job, submission, int(index), state == "PENDING")
        for job, index, state, submission in re.findall(pattern, listed, re.MULTILINE)
        if submission in submissions
    ]


def cancel_queued(submissions: Collection[str], spared: str | None = None) -> list[str]:
    """Return the ids."""
    jobs = [
        task.id
        for task in tasks_of(submissions)
        if task.is_queued and f"{task.submission}/{task.place}" != spared
    ]
    if jobs:
        _ask("scancel", "--state=PENDING", *jobs)
    return jobs


def _ask(*line: str) -> str:
    env = {name: value for name, value in os.environ.items() if not name.startswith(_FILTERS)}
    try:
        done = subprocess.run(
            line, env=env, capture_output=True, errors="replace", timeout=_PATIENCE, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmError(str(error)) from None
    if done.returncode:
        raise SlurmError(f"{line[0]}: {(done.stderr or done.stdout).strip()}")
    return done.stdout
