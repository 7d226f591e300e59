"""The driver of a job that ``optuna-mn submit`` has started."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Collection, Iterator
from typing import NoReturn

import optuna
from optuna.exceptions import DuplicatedStudyError, StorageInternalError
from optuna.trial import FrozenTrial

from optuna_mn._jobs import notes
from optuna_mn._log import logger
from optuna_mn._options import Limits
from optuna_mn._search.membership import Membership
from optuna_mn._search.roster import Verdict
from optuna_mn._search.trials.store import COUNTED, TrialStore
from optuna_mn._storage import internals, opening, retries

_JOURNAL = "Pass `storage='study.journal'`, or the URL of a database server."
_NO_SQLITE = f"Several jobs cannot share SQLite, whose locks fail between hosts. {_JOURNAL}"
_NEEDS_LOADING = "Each job must find the study that the first has made. Pass `load_if_exists=True`."
# A script may make several reruns, and the first step of a later one is progress too.
_reruns = itertools.count()


def job_to_share() -> notes.Job | None:
    """The submitted job, if this is its first ``optimize``."""
    job = notes.this_job()
    if job is None or job.is_past_search:
        return None
    job.is_past_search = True
    job.write("searched")
    # A program that a trial starts is no part of the search.
    del os.environ[notes.VARIABLE]
    return job


def refuse(job: notes.Job, *problems: str) -> NoReturn:
    job.cancel_queued([job.submission])
    raise ValueError(
        "This search cannot run under `optuna-mn submit`, so its queued jobs are cancelled.\n"
        + "\n".join(f"  {each}" for each in problems)
    )


def check(job: notes.Job, study: optuna.Study, limits: Limits, *, may_exist: bool) -> None:
    kind, problems = opening.kind_of(study), []
    if kind in opening.IN_MEMORY:
        problems.append(f"The study is in memory, and would be lost with the job. {_JOURNAL}")
    elif kind == "sqlite" and int(os.environ.get("SLURM_ARRAY_TASK_COUNT", 1)) > 1:
        problems.append(_NO_SQLITE)
    elif kind == "other" or opening.interval_of(internals.storage_of(study)) is None:
        problems.append(
            "The storage has no heartbeats. Pass it as a path or a URL, as in "
            "`storage='study.journal'`, and leave `heartbeat_interval` at its default."
        )
    if study.study_name.startswith("no-name-"):
        problems.append("Each job would make a study of its own. Pass a `study_name`.")
    if not may_exist:
        problems.append(_NEEDS_LOADING)
    if limits.total_trials is None:
        problems.append("The jobs need a total to share. Pass `total_trials` to `optimize`.")
    if problems:
        refuse(job, *problems)


@contextlib.contextmanager
def opening_a_study() -> Iterator[None]:
    """Two errors that come before ``optimize`` concern the whole submission."""
    job = notes.this_job()
    try:
        yield
    except DuplicatedStudyError:
        if job and not job.is_past_search:
            job.cancel_queued([job.submission])
        raise
    except StorageInternalError:
        # If any job has opened it before, the storage is away and its URL is not wrong.
        if job and job.submissions.has_searched(job.submission):
            job.write("lost")
        raise


def exit_if_stopped(job: notes.Job, stopped: Collection[str]) -> None:
    """The job was queued, or was still starting, when its search was stopped."""
    if job.is_stopped or job.submission in stopped:
        job.stop([job.submission])
        logger.warning("This job's search has been stopped. To carry on, submit the line again.")
        raise SystemExit(0)


def tell_runner(note: notes.Note) -> None:
    if job := notes.this_job():
        job.write(note)


class ProgressNotes:
    """Tells the runner of a finished trial or a new step, at once, since a kill may come next."""

    def __init__(self, *, is_shared: bool, is_rerun: bool) -> None:
        # Any later search would make progress in each run, and never come to an end.
        self._job = notes.this_job() if is_shared or is_rerun else None
        self._is_rerun = is_rerun
        self._furthest = (self._job and self._job.read("rerun-step")) or []
        """A rerun is stored nowhere, so its last step in earlier runs is noted with the job."""
        self._rerun = next(_reruns) if is_rerun else 0

    def __call__(self, trial: FrozenTrial) -> None:
        if (job := self._job) is None:
            return
        if not self._is_rerun:
            if trial.state in COUNTED or retries.has_advanced(trial):
                job.write("progress")
                self._job = None
        elif (step := trial.last_step) is not None and [self._rerun, step] > self._furthest:
            self._furthest = [self._rerun, step]
            job.write("rerun-step", self._furthest)
            job.write("progress")


@contextlib.contextmanager
def taking_part(
    job: notes.Job, store: TrialStore, total: int, is_interrupted: Callable[[], bool]
) -> Iterator[Membership]:
    membership = Membership(store, job.submission, job.index, total, job.submissions.names)
    try:
        membership.join()
        if store.kind == "sqlite" and membership.has_company(is_interrupted):
            refuse(job, _NO_SQLITE)
        yield membership
    finally:
        membership.drop_out()


def act_on(job: notes.Job, membership: Membership) -> None:
    """Return only in the job that goes on."""
    roster = membership.roster
    if (end := roster.end_for(membership.me)) and end.last:
        job.cancel_queued(
            sorted({*roster.submissions, *job.twins()} & {*end.submissions}), end.last
        )
    if membership.verdict is Verdict.LEAVE:
        logger.info("This job has nothing left to run, and leaves the rest to another job.")
        raise SystemExit(0)
    logger.info("The search has ended. This job is the last to leave it, and goes on.")
