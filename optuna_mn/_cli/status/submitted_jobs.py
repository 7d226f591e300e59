"""The jobs that were submitted from this folder, and that no study shows: queued or failed ones."""

from __future__ import annotations

import contextlib
import math
import os
import re
import time
from collections.abc import Iterator
from typing import Any

from optuna_mn._jobs import notes, slurm
from optuna_mn._passwords import scrub

# Some sites limit a user's requests, so a watcher asks Slurm far less often than it redraws.
_ASK_EVERY = 60.0
_TAIL_BYTES = 16_384
_ERROR = re.compile(r"(?i)error\b|^optuna-mn:")


class SubmittedJobs:
    def __init__(self) -> None:
        self._found: list[tuple[str | None, dict[str, Any]]] = []
        """Each job's facts, after the name of its study if that is known."""
        self._asked_at = -math.inf

    def read(self, study_name: str | None) -> list[dict[str, Any]]:
        """It leaves out the jobs that are known to be of another study."""
        if time.monotonic() - self._asked_at >= _ASK_EVERY:
            self._found, self._asked_at = list(_find()), time.monotonic()
        return [job for study, job in self._found if study in (None, study_name or study)]


def _find() -> Iterator[tuple[str | None, dict[str, Any]]]:
    submissions, tasks = notes.submissions_in(), None
    with contextlib.suppress(slurm.SlurmError):
        tasks = slurm.tasks_of(submissions)
    in_order = sorted(submissions.values(), key=lambda each: each.sent.get("time", 0))
    for submission in in_order:
        listed = {task.place: task for task in tasks or () if task.submission == submission.name}
        # The failures of an earlier submission that has left the queue are of no more interest.
        if not (listed or submission is in_order[-1]):
            continue
        sent, joined = submission.sent, submission.from_all_jobs("joined")
        for index in sorted({*listed, *range(sent.get("jobs", 0))}):
            job, task = submission.job(index), listed.get(index)
            output = job.read("output") or sent.get("output", "").replace("%a", str(index))
            if task:
                state, cause = ("queued", task.reason) if task.is_queued else ("running", None)
            elif cause := _failure_of(job, output, is_out_of_the_queue=tasks is not None):
                state = "failed"
            else:
                continue
            name = task.id if task else f"{sent.get('array', '?')}_{index}"
            facts = {"name": name, "state": state, "cause": cause, "output": output or None}
            yield (joined[0]["study"] if joined else None), facts


def _failure_of(job: notes.SubmittedJob, output: str, *, is_out_of_the_queue: bool) -> str | None:
    failure = job.read("failure")
    if isinstance(failure, str):
        return failure
    if failure:
        return f"It exited with {failure}. {_last_error(output)}".strip()
    # A job that was cancelled in the queue has no output.
    if failure is None and is_out_of_the_queue and os.path.isfile(output):
        return f"It was killed, or could not start. {_last_error(output)}".strip()
    return None


def _last_error(output: str) -> str:
    """The last line that looks like an error, or else the last line."""
    try:
        with open(output, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
            lines = file.read().decode(errors="replace").strip().splitlines()
    except OSError:
        return ""
    return scrub("".join((list(filter(_ERROR.search, lines)) or lines)[-1:]).strip())
