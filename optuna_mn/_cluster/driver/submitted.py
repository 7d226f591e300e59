"""The driver of a job that ``optuna-mn submit`` has started."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

import optuna
from optuna.exceptions import DuplicatedStudyError, StorageInternalError
from optuna.trial import FrozenTrial, TrialState

from optuna_mn._compat import optuna as internals
from optuna_mn._jobs import notes
from optuna_mn._jobs.registry import Departure
from optuna_mn._jobs.running_job import RunningJob
from optuna_mn._jobs.shared_search import SharedSearch
from optuna_mn._log import logger
from optuna_mn._options import Callback, Limits
from optuna_mn._search.confirm.runs import Runs
from optuna_mn._search.trials.store import COUNTED, TrialStore
from optuna_mn._storage import opening, retries
from optuna_mn._storage.journal import file as journal

_JOURNAL = "Pass `storage='study.journal'`, or the URL of a database server."
_NO_SQLITE = f"Several jobs cannot share SQLite, whose locks fail between hosts. {_JOURNAL}"
_NEEDS_LOADING = "Each job must find the study that the first has made. Pass `load_if_exists=True`."
_PUT_IT_BACK = (
    "To carry on, put it back and submit the line again. To start afresh, only submit it."
)
# A script may make several reruns, and the first step of a later one is progress too.
_reruns = itertools.count()
_confirms = itertools.count()


def job_to_share() -> notes.SubmittedJob | None:
    """The submitted job, if this is its first ``optimize``."""
    job = notes.this_job()
    if job is None or job.is_past_search:
        return None
    job.is_past_search = True
    job.write("searched")
    # A program that a trial starts is no part of the search.
    del os.environ[notes.VARIABLE]
    return job


def refuse(job: notes.SubmittedJob, *problems: str) -> NoReturn:
    job.cancel_queued([job.submission.name])
    raise ValueError(
        "This search cannot run under `optuna-mn submit`, so its queued jobs are cancelled.\n"
        + "\n".join(f"  {each}" for each in problems)
    )


def check(job: notes.SubmittedJob, study: optuna.Study, limits: Limits, *, may_exist: bool) -> None:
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
def opening_a_study(storage: object) -> Iterator[None]:
    """Some errors that come before ``optimize`` concern the whole submission."""
    check_journal_is_there(storage)
    job = notes.this_job()
    try:
        yield
    except DuplicatedStudyError:
        if job and not job.is_past_search:
            job.cancel_queued([job.submission.name])
        raise
    except StorageInternalError:
        # If any job has opened it before, the storage is away and its URL is not wrong.
        if job and job.submission.from_all_jobs("searched"):
            job.write("lost")
        raise


def check_journal_is_there(storage: object) -> None:
    """Call this before the storage is opened, which would make an empty journal in its place."""
    job, path = notes.this_job(), journal.path_in(storage)
    if job and path and not (job.is_past_search or os.path.exists(path)):
        used = [joined["storage"] for joined in job.submission.from_all_jobs("joined")]
        if path in (*used, *job.submission.sent.get("journals", ())):
            refuse(job, f"The journal {path} has been moved or deleted. {_PUT_IT_BACK}")


def check_study_is_the_same(
    job: notes.SubmittedJob, running: RunningJob, store: TrialStore
) -> None:
    """A study knows each submission that has had a job in it."""
    # One job may have joined the search, and the next only its confirmation.
    is_confirm, joined = bool(store.only), job.submission.from_all_jobs("joined")
    joined = [note for note in joined if note.get("is_confirm", False) == is_confirm]
    # A change reads under the lock, so it sees all that was stored before those notes.
    if joined and job.submission.name not in running.change(lambda before: before).submissions:
        refuse(
            job,
            f"This is not the study {joined[0]['study']!r} that earlier jobs of this submission "
            f"ran. That was moved or deleted, or the line names another. {_PUT_IT_BACK}",
        )


def stop_queued(job: notes.SubmittedJob, running: RunningJob) -> None:
    """``optuna-mn stop`` may have been typed where Slurm's commands are missing."""
    registry = running.registry
    job.stop(registry.submissions.keys() & registry.stopped_submissions)


def tell_runner(note: notes.Note) -> None:
    if job := notes.this_job():
        job.write(note)


class ProgressNotes:
    """Tells the runner what the trials have got done, at once, since a kill may come next."""

    def __init__(self, runs: Runs | None, *, is_shared: bool, is_rerun: bool) -> None:
        # Any later search would make progress in each run, and never come to an end.
        job = notes.this_job()
        has_an_end = _are_as_before(job, runs) if job and runs else is_shared or is_rerun
        self._job = job if has_an_end else None
        self._is_rerun = is_rerun
        self._written: set[notes.Note] = set()
        self._furthest = (self._job and self._job.read("rerun-step")) or []
        """A rerun is stored nowhere, so its last step in earlier runs is noted with the job."""
        self._rerun = next(_reruns) if is_rerun else 0

    def __call__(self, trial: FrozenTrial, is_given_up: bool) -> None:
        if (job := self._job) is None:
            return
        if self._is_rerun:
            if (step := trial.last_step) is not None and [self._rerun, step] > self._furthest:
                self._furthest = [self._rerun, step]
                job.write("rerun-step", self._furthest)
                job.write("progress")
            return
        if trial.state in COUNTED or retries.has_advanced(trial):
            self._write_once(job, "progress")
        if trial.state == TrialState.COMPLETE:
            self._write_once(job, "completed")
        if is_given_up and job.read("time-is-up"):
            job.write("given-up", [*(job.read("given-up") or ()), trial.number])

    def _write_once(self, job: notes.SubmittedJob, note: notes.Note) -> None:
        if note not in self._written:
            self._written.add(note)
            job.write(note)


def _are_as_before(job: notes.SubmittedJob, runs: Runs) -> bool:
    """Whether this call of ``confirm`` had the same runs before the job was queued again.

    It has others each time if its objective uses a value such as the script's start time.
    """
    call, earlier = str(next(_confirms)), job.read("confirms") or {}
    job.write("confirms", earlier | {call: runs.checksum})
    return bool(earlier.get(call, runs.checksum) == runs.checksum)


def share(
    job: notes.SubmittedJob,
    running: RunningJob,
    store: TrialStore,
    callbacks: Sequence[Callback],
    is_interrupted: Callable[[], bool],
) -> SharedSearch:
    """The search of a job that has just stored its record, unless the job must not take part."""
    joined = {"study": store.search_name, "storage": store.address, "is_confirm": bool(store.only)}
    job.write("joined", joined)
    if job.submission.is_stopped or job.submission.name in running.stored.stopped_submissions:
        job.stop([])
        logger.warning("This job's search has been stopped. To carry on, submit the line again.")
        raise SystemExit(0)
    existing = functools.partial(notes.submissions_in, job.submitted_from)
    search = SharedSearch(store, running, existing, callbacks)
    if store.kind == "sqlite" and search.has_company(is_interrupted):
        refuse(job, _NO_SQLITE)
    return search


def depart(job: notes.SubmittedJob, running: RunningJob, departure: Departure) -> None:
    """Return only in the job that goes on."""
    if (end := running.stored.end_for(running.record)) and end.last:
        job.cancel_queued(running.stored.ended_submissions(), end.last)
    if departure is not Departure.GO_ON:
        logger.info("This job has nothing left to run, and leaves the rest to another job.")
        raise SystemExit(0)
    logger.info("The search has ended. This job is the last to leave it, and goes on.")
