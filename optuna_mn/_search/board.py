"""The jobs that are running a search, and the requests to stop that they have been given.

It is one attribute of the study, which every job reads anyway. A request is put on the entries of
the jobs that are there, so a job that starts later never sees it. The format is in
``docs/stored-format.md``.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

from optuna.storages import BaseStorage

from optuna_mn._attributes import BOARD_ATTR
from optuna_mn._search.usage.placements import Period
from optuna_mn._storage import opening
from optuna_mn._storage.journal import beats
from optuna_mn._storage.write_behind.backend import Backend


@dataclasses.dataclass(frozen=True)
class Job:
    """One call of ``optimize``. Times are seconds since the epoch."""

    name: str
    host: str
    began: float
    slots: int
    total_trials: int | None
    n_trials: int | None
    deadline: float | None
    heartbeat: str | None
    """The name of its heartbeat beside a journal. Without one, it renews `seen` instead."""
    seen: float
    grace: float
    """The seconds of silence after which it is taken to have been killed."""
    stopped_by: str | None = None
    stops_now: bool = False
    ranks_per_trial: int | None = None

    @property
    def period(self) -> Period:
        return Period(self.began, self.slots)

    def silence(self, storage: BaseStorage, now: float) -> float | None:
        """The seconds since its last sign of life, if that is too long ago."""
        journal, seen = opening.journal_path_of(storage), self.seen
        if journal and self.heartbeat:
            seen = beats.time_of(journal, self.heartbeat) or seen
        return now - seen if now - seen > self.grace else None


def key_of(period: Period) -> str:
    """All groups of a job know when it began, and so do its trials' records."""
    return f"{period.began:.6f}"


@dataclasses.dataclass(frozen=True)
class Board:
    """Each change returns a new board, and does no harm if it is made twice."""

    jobs: Mapping[str, Job] = dataclasses.field(default_factory=dict)
    total_trials: int | None = None
    """That of the job which began last."""
    stopped_submissions: tuple[str, ...] = ()

    @classmethod
    def parse(cls, stored: dict[str, Any] | None) -> Board:
        if stored is None:
            return cls()
        # A later release may add keys, and an earlier one lacks some.
        names = {field.name for field in dataclasses.fields(Job)}
        jobs = {
            key: Job(**{name: job[name] for name in names & job.keys()})
            for key, job in stored["jobs"].items()
        }
        return cls(jobs, stored["total_trials"], tuple(stored["stopped_submissions"]))

    def as_stored(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"stopped_submissions": list(self.stopped_submissions)}

    def alive(self, storage: BaseStorage, now: float) -> list[Job]:
        return [job for job in self.jobs.values() if job.silence(storage, now) is None]

    def keeping(self, jobs: Collection[Job]) -> Board:
        return dataclasses.replace(self, jobs={key_of(job.period): job for job in jobs})

    def showing(self, job: Job, now: float) -> Board:
        """The job is running. A request that it has been given stays."""
        listed = dataclasses.replace(self.jobs.get(key_of(job.period), job), seen=now)
        return self.keeping([*self.jobs.values(), listed])

    def stopping(self, who: str, submissions: Collection[str], *, now: bool) -> Board:
        jobs = {
            key: dataclasses.replace(job, stopped_by=who, stops_now=job.stops_now or now)
            for key, job in self.jobs.items()
        }
        return Board(
            jobs, self.total_trials, tuple(sorted({*self.stopped_submissions, *submissions}))
        )


def change(backend: Backend, how: Callable[[Board], Board]) -> Board:
    """Change the stored board in one step, and return it as it is then."""
    stored = backend.change_study_attr(BOARD_ATTR, lambda old: how(Board.parse(old)).as_stored())
    return Board.parse(stored)


def read(storage: BaseStorage, study_id: int) -> Board:
    return Board.parse(storage.get_study_system_attrs(study_id).get(BOARD_ATTR))


def entry_in(attrs: Mapping[str, Any], period: Period) -> dict[str, Any]:
    """One job's entry among a study's system attributes, without parsing the others."""
    entry: dict[str, Any] = attrs.get(BOARD_ATTR, {}).get("jobs", {}).get(key_of(period), {})
    return entry
