"""Every request that we make of Slurm's queue: sbatch, squeue, scontrol and scancel."""

from __future__ import annotations

import math
import os
import re
import subprocess
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from optuna_mn._jobs import notes

T = TypeVar("T")

CONTROLLER_IS_AWAY = (
    "Unable to contact slurm controller|Socket timed out on send/recv|Zero Bytes were transmitted"
    "|Slurm backup controller in standby mode|Unexpected message received"
)
"""A pattern for what Slurm's commands print while trying again may help."""
_ANSWER_SECONDS = 30
_WAIT_SECONDS = 600.0
_PAUSE = 5.0
# These would change which jobs are listed or cancelled, or which cluster is asked.
_FILTERS = ("SQUEUE_", "SCANCEL_", "SLURM_CLUSTERS")
_SCRIPT = rf"/{re.escape(notes.FOLDER)}/([\w-]+)/{re.escape(notes.SCRIPT)}"
_TASK = re.compile(rf"^(\S+) (\d+) (\S+) (.*?)\|.*{_SCRIPT}\s*$", re.MULTILINE)


class SlurmError(Exception):
    """Its message is Slurm's own."""


class ControllerAwayError(SlurmError):
    """The controller is down, or too busy to answer."""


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
    reason: str
    """Why it is still queued."""
    cluster: str | None


class SbatchReply(NamedTuple):
    """What sbatch has said."""

    is_refusal: bool
    array: str | None
    cluster: str | None
    """It is given only if the jobs may have gone to another cluster than this one."""
    remarks: str


def job_name() -> str | None:
    """The id by which the queue shows the job that this process is in."""
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
        # The array's bare id would mean all of its jobs.
        return f"{array}_{os.environ.get('SLURM_ARRAY_TASK_ID')}"
    return os.environ.get("SLURM_JOB_ID")


def sbatch(command: Sequence[str], env: Mapping[str, str]) -> SbatchReply:
    done = subprocess.run(command, env=env, capture_output=True, errors="replace", check=False)
    if found := re.search(r"^(\d+)(?:;(\S+))?$", done.stdout, re.MULTILINE):
        remarks = done.stderr + done.stdout.replace(found[0], "", 1)
        return SbatchReply(False, found[1], found[2], remarks.strip())
    return SbatchReply(bool(done.returncode), None, None, (done.stderr + done.stdout).strip())


def describe(job: str, cluster: str | None = None) -> str:
    return _ask("scontrol", *(_on(cluster) or ["--local"]), "show", "job", job)


def describe_with_nodes(job: str) -> str:
    """With a line for what the job has on each node, unless the site hides that.

    Under PrivateData=nodes, recent releases of scontrol print those lines and exit with 1. Release
    22.05 crashes.
    """
    try:
        return _ask("scontrol", "--local", "--details", "show", "job", job, enough="JobId=")
    except ControllerAwayError:
        raise
    except SlurmError:
        return describe(job)


def times_of(job: str) -> Times:
    shown = describe(job)
    if found := re.findall(r" RunTime=([\d:-]+) TimeLimit=([\d:-]+|UNLIMITED) ", shown):
        used, limit = map(seconds_in, found[0])
        return Times(used, limit, bool(re.search(r" PreemptTime=(?!None)", shown)))
    raise SlurmError(f"`scontrol show job {job}` gives no time limit.")


def seconds_in(text: str) -> float:
    if text == "UNLIMITED":
        return math.inf
    parts = map(int, reversed(re.split("[:-]", text)))
    return sum(part * unit for part, unit in zip(parts, (1, 60, 3600, 86_400), strict=False))


def may_be_requeued(job: str, cluster: str | None) -> bool:
    return " Requeue=0 " not in describe(job, cluster)


def requeue(job: str) -> None:
    _ask("scontrol", "requeue", job)


def tasks_of(names: Collection[str], folder: Path = Path()) -> list[Task]:
    """The queued and running jobs of these submissions, which may have been made in `folder`.

    A job is known by its script, since Slurm uses ids again.
    """
    clusters = {
        name: each.sent.get("cluster") for name, each in notes.submissions_in(folder).items()
    }
    options = ["--noheader", "--array", "--all", f"--user={os.getuid()}", "--format=%i %K %T %r|%o"]
    options.append("--states=PENDING,CONFIGURING,RUNNING,SUSPENDED")
    tasks = []
    for cluster in set(map(clusters.get, names)):
        listed = _ask("squeue", *_on(cluster), *options)
        for job, index, state, reason, name in _TASK.findall(listed):
            if name in names and cluster == clusters.get(name):
                tasks.append(Task(job, name, int(index), state == "PENDING", reason, cluster))
    return tasks


def cancel_queued(tasks: Collection[Task]) -> None:
    """A job that has started since it was listed is left alone."""
    for cluster in {task.cluster for task in tasks}:
        jobs = [task.id for task in tasks if task.cluster == cluster]
        _ask("scancel", *_on(cluster), "--state=PENDING", *jobs)


def patiently(request: Callable[[], T], say: Callable[[str], object]) -> T:
    """Make the request again while the controller is away, for ten minutes at most."""
    deadline, is_first = time.monotonic() + _WAIT_SECONDS, True
    while True:
        try:
            return request()
        except ControllerAwayError as error:
            if time.monotonic() > deadline:
                raise
            if is_first:
                say(f"Slurm is not answering, and is asked again for up to ten minutes. {error}")
        is_first = False
        time.sleep(_PAUSE)


def _on(cluster: str | None) -> list[str]:
    """Naming a cluster needs Slurm's database, so a job does not name its own."""
    is_here = cluster in (None, os.environ.get("SLURM_CLUSTER_NAME"))
    return [] if is_here else [f"--clusters={cluster}"]


def _ask(*line: str, enough: str | None = None) -> str:
    """An output that starts with `enough` counts, whatever the exit code."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(_FILTERS)}
    try:
        done = subprocess.run(
            line,
            env=env,
            capture_output=True,
            errors="replace",
            timeout=_ANSWER_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired as error:
        raise ControllerAwayError(str(error)) from None
    except OSError as error:
        raise SlurmError(str(error)) from None
    if done.returncode and not (enough and done.stdout.startswith(enough)):
        said = (done.stderr or done.stdout).strip()
        kind = ControllerAwayError if re.search(CONTROLLER_IS_AWAY, said) else SlurmError
        raise kind(f"{line[0]}: {said}")
    return done.stdout
