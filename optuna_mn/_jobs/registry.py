"""The records of all of a study's jobs, and the rules for stopping and ending a search.

The registry is one attribute of the study, and each change to it is atomic. So when several jobs
leave together, exactly one finds the others gone.
The format is in ``docs/reference/stored-format.md``.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from optuna_mn._attributes import REGISTRY_ATTR
from optuna_mn._jobs import record
from optuna_mn._jobs.record import JobRecord
from optuna_mn._storage.write_behind.backend import Backend


class StopRequest(NamedTuple):
    who: str
    is_now: bool


@dataclasses.dataclass(frozen=True)
class SearchEnd:
    """The search has ended for the jobs of these submissions, unless they ask for more trials."""

    submissions: Sequence[str] = ()
    total: int = 0
    last: str | None = None
    """The task that goes on after ``optimize``. It is None until that is decided."""

    def covers(self, submission: str | None, total: int | None) -> bool:
        return submission in self.submissions and (total or 0) <= self.total


class Departure(enum.Enum):
    """What a submitted job does when it has no trial to run."""

    STAY = enum.auto()
    EXIT = enum.auto()
    GO_ON = enum.auto()
    """It returns from ``optimize``, and runs the rest of the script."""


@dataclasses.dataclass(frozen=True)
class Registry:
    """Each change returns a new registry, and does no harm if it is made twice."""

    jobs: Mapping[str, JobRecord] = dataclasses.field(default_factory=dict)
    total_trials: int | None = None
    """The total of the job that began last."""
    submissions: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """Those that are known to be of this study, each with the total of its latest job."""
    end: SearchEnd | None = None
    stops: int = 0
    """How many requests ``optuna-mn stop`` has made."""
    stops_until_now: int = 0
    """How many it had made up to the latest one with ``--now``."""
    stopped_by: str = ""
    stopped_submissions: Sequence[str] = ()

    @classmethod
    def parse(cls, stored: Mapping[str, Any] | None) -> Registry:
        stored = stored or {}
        jobs = {key: record.parse(JobRecord, job) for key, job in stored.get("jobs", {}).items()}
        end = record.parse(SearchEnd, stored["end"]) if stored.get("end") else None
        return record.parse(cls, {**stored, "jobs": jobs, "end": end})

    def as_stored(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"stopped_submissions": list(self.stopped_submissions)}

    def request_to(self, job: JobRecord) -> StopRequest | None:
        """A paused job gets its request too, even if its record has been removed meanwhile."""
        if self.stops <= job.stops_before:
            return None
        return StopRequest(self.stopped_by, self.stops_until_now > job.stops_before)

    def end_for(self, job: JobRecord) -> SearchEnd | None:
        return self.end if self.end and self.end.covers(job.submission, job.total_trials) else None

    def other_submitted(self, job: JobRecord) -> set[str]:
        return {key for key, other in self.jobs.items() if other.submission and key != job.key}

    def ended_submissions(self) -> list[str]:
        """Those whose queued jobs are known to have nothing left to do."""
        end = self.end or SearchEnd()
        return sorted(name for name, total in self.submissions.items() if end.covers(name, total))

    def departure_of(self, job: JobRecord) -> Departure:
        """What `leaving` has decided."""
        if job.key in self.jobs:
            return Departure.STAY
        end = self.end_for(job)
        return Departure.GO_ON if end and end.last == job.task else Departure.EXIT

    def beginning(self, job: JobRecord) -> Registry:
        own = {job.submission: job.total_trials or 0} if job.submission else {}
        submissions = {**self.submissions, **own}
        begun = dataclasses.replace(self, total_trials=job.total_trials, submissions=submissions)
        return begun.showing(job)

    def showing(self, job: JobRecord) -> Registry:
        """Store the job's record in place of the one that it had before it was queued again."""
        if self._has_a_last_job_for(job):
            return self.without([job.key])
        earlier = [key for key, other in self.jobs.items() if job.task and other.task == job.task]
        return dataclasses.replace(self, jobs={**self.without(earlier).jobs, job.key: job})

    def without(self, keys: Collection[str]) -> Registry:
        jobs = {key: job for key, job in self.jobs.items() if key not in keys}
        return dataclasses.replace(self, jobs=jobs)

    def stopping(self, who: str, existing: Collection[str], *, is_now: bool) -> Registry:
        """``optuna-mn stop``. The `existing` submissions may or may not be of this study."""
        return dataclasses.replace(
            self,
            stops=self.stops + 1,
            stops_until_now=self.stops + 1 if is_now else self.stops_until_now,
            stopped_by=who,
            stopped_submissions=sorted({*self.stopped_submissions, *self.submissions, *existing}),
        )

    def ending(self, job: JobRecord, existing: Collection[str]) -> Registry:
        """The job has called ``study.stop()``, which ends the search for every running job."""
        if self.end_for(job):
            return self
        totals = (other.total_trials or 0 for other in self.jobs.values() if other.submission)
        return self._ended(job, existing, totals, None)

    def leaving(
        self,
        job: JobRecord,
        alive: Collection[str],
        if_alone: Departure,
        existing: Collection[str] = (),
        done: int = 0,
    ) -> Registry:
        """A job may exit if it has just seen another job's heartbeat, since that one leaves later.

        Args:
            alive: The keys of the jobs whose heartbeats it has just seen.
            existing: The submissions that exist now, which may or may not be of this study.
            done: How many trials count towards a total.
        """
        others = self.other_submitted(job)
        # A job that has been stopped will not go on, though one that began later may.
        heirs = [key for key in others.intersection(alive) if not self.request_to(self.jobs[key])]
        if heirs or self.request_to(job) or self._has_a_last_job_for(job):
            return self.without([job.key])
        if others or if_alone is Departure.STAY:
            return self.showing(job)
        if if_alone is Departure.EXIT:
            return self.without([job.key])
        reached = (total for total in self.submissions.values() if total <= done)
        return self._ended(job, existing, reached, job.task).without([job.key])

    def _has_a_last_job_for(self, job: JobRecord) -> bool:
        return bool((end := self.end_for(job)) and end.last)

    def _ended(
        self, job: JobRecord, existing: Collection[str], totals: Iterable[int], last: str | None
    ) -> Registry:
        earlier = self.end.submissions if self.end else ()
        submissions = sorted({*earlier, *self.submissions, *existing})
        end = SearchEnd(submissions, max([job.total_trials or 0, *totals]), last)
        return dataclasses.replace(self, end=end)


def read(backend: Backend) -> Registry:
    return in_attrs(backend.direct.get_study_system_attrs(backend.study_id))


def in_attrs(system_attrs: Mapping[str, Any]) -> Registry:
    return Registry.parse(system_attrs.get(REGISTRY_ATTR))


def change(backend: Backend, how: Callable[[Registry], Registry]) -> Registry:
    """Change the stored registry in one step, and return it as it is then."""
    return Registry.parse(
        backend.change_study_attr(REGISTRY_ATTR, lambda old: how(Registry.parse(old)).as_stored())
    )
