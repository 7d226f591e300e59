"""The facts that ``status`` shows. Their keys are those of ``--json``, and are permanent."""

from __future__ import annotations

import collections
from collections.abc import Callable, Container, Sequence
from typing import Any

from optuna.trial import FrozenTrial, TrialState

from optuna_mn._attributes import FAILURE_ATTR, FIXED_PARAMS_ATTR
from optuna_mn._cli.status.estimate import Estimate, Running
from optuna_mn._cli.status.submitted_jobs import SubmittedJobs
from optuna_mn._cli.study_selection import Chosen
from optuna_mn._cli.thinning import thinned
from optuna_mn._jobs import liveness, registry
from optuna_mn._jobs.record import JobRecord
from optuna_mn._jobs.registry import Registry
from optuna_mn._sampling.ranking import Ranking, is_feasible
from optuna_mn._search.code import versions
from optuna_mn._search.trials.first_trials import is_baseline, state_in_words
from optuna_mn._search.trials.store import COUNTED
from optuna_mn._search.usage import placements
from optuna_mn._search.usage.placements import Period, Stretch
from optuna_mn._search.usage.slot_time import SlotTime
from optuna_mn._storage import retries
from optuna_mn._storage.reader import Reader

Facts = dict[str, Any]
Placed = tuple[FrozenTrial, list[Stretch]]

OtherCode = Callable[[FrozenTrial], list[str]]
"""It gives the files in which a trial's code differs from the latest."""

_MOST_BEST = 5


class Overview:
    """It takes each finished trial into account once, so a later `read` costs only what is new."""

    def __init__(self, chosen: Chosen) -> None:
        self._submitted = SubmittedJobs()
        self.backend = chosen.backend
        self._chosen = chosen
        self.reader = Reader(chosen.backend)
        self._version = 0
        self._finished: set[int] = set()
        self._ranking = Ranking(_MOST_BEST, chosen.study.directions)
        self._causes: dict[str, dict[str, Facts]] = {"failures": {}, "interruptions": {}}
        self._slot_time = SlotTime()
        self._estimate = Estimate()
        self._finished_in = collections.Counter[Period]()
        self._unrecorded = 0
        self._baseline = -1
        """The number of the latest baseline's latest attempt."""
        self._last_users: dict[str, int] = {}
        """For each version of the code, the number of the latest trial that has run it."""

    def read(self, now: float) -> Facts:
        self.reader.refresh()
        trials, study = self.reader.trials, self._chosen.study
        for trial in trials.since(self._version):
            if trial.state.is_finished() and trial.number not in self._finished:
                self._add(trial)
            if is_baseline(trial):
                self._baseline = max(self._baseline, trial.number)
            if trial.state != TrialState.WAITING:
                for code in versions.versions_of(trial)[-1:]:
                    self._last_users[code] = max(trial.number, self._last_users.get(code, 0))
        self._version = trials.version
        other_code = self._comparing_code()
        records = registry.in_attrs(self.reader.attrs["system"])
        storage = self.backend.direct
        silences = {job: liveness.silence_of(job, storage, now) for job in records.jobs.values()}
        stopped = set(filter(records.request_to, silences))
        jobs = {job.period: job for job, silence in silences.items() if silence is None}
        running = [
            (t, placements.stretches_of(t, now, jobs)) for t in trials.select([TrialState.RUNNING])
        ]
        live = [(trial, its) for trial, its in running if its and its[-1].period in jobs]
        slot_time = self._slot_time.copy()
        slot_time.add(stretch for _, stretches in running for stretch in stretches)
        done = trials.count(COUNTED)
        total = self._total(records, list(jobs.values()), done, len(live))
        front, runs = self._ranking.numbers(), self._chosen.running_confirmation()
        return {
            "study": study.study_name,
            "storage": self._chosen.storage,
            "directions": [direction.name.lower() for direction in study.directions],
            "outage": None,
            "confirming": runs.study_name if runs else None,
            "done": done,
            "total": total,
            "seconds_left": self._seconds_left(
                jobs, stopped, live, total and total - done, slot_time, now
            ),
            "counts": self._counts(),
            "slot_share": slot_time.share(),
            "hours": slot_time.hours()._asdict(),
            "unrecorded": self._unrecorded,
            "jobs": [
                _job(job, job in stopped, silences[job], running, now)
                for job in sorted(silences, key=_began)
            ],
            "submitted": self._unrecorded_jobs(silences),
            "running": [_running(trial, stretches, now) for trial, stretches in running],
            "best": [
                _best(trials.with_number(number), other_code)
                for number in thinned(front, _MOST_BEST)
            ],
            "baseline": _baseline(trials.with_number(self._baseline), other_code),
            "pareto_front": len(front) if len(study.directions) > 1 else None,
            **{
                kind: sorted(causes.values(), key=lambda cause: -cause["count"])
                for kind, causes in self._causes.items()
            },
        }

    def _unrecorded_jobs(self, silences: dict[JobRecord, float | None]) -> list[Facts]:
        """The queue may tell why a job is silent, unless it only says that the job runs."""
        alive = {job.name for job, silence in silences.items() if silence is None}
        recorded = {job.name for job in silences}
        return [
            job
            for job in self._submitted.read(self._chosen.study.study_name)
            if job["name"] not in (recorded if job["state"] == "running" else alive)
        ]

    def _add(self, trial: FrozenTrial) -> None:
        self._finished.add(trial.number)
        if stretches := placements.stretches_of(trial, 0):
            self._slot_time.add(stretches)
            self._finished_in[stretches[-1].period] += 1
            seconds = sum(stretch.seconds for stretch in stretches)
            self._estimate.add(_slot_seconds(stretches), seconds, counts=trial.state in COUNTED)
        else:
            self._unrecorded += 1
        if trial.state == TrialState.COMPLETE:
            self._ranking.add(trial)
        elif trial.state == TrialState.FAIL:
            record = trial.user_attrs.get(FAILURE_ATTR)
            record = record if isinstance(record, dict) else {}
            causes = self._causes["interruptions" if retries.was_lost(trial) else "failures"]
            name = str(record.get("type", "no recorded cause"))
            causes[name] = {
                "cause": name,
                "count": causes.get(name, {}).get("count", 0) + 1,
                "last_trial": trial.number,
                "message": str(record.get("message", "")).partition("\n")[0],
            }

    def _comparing_code(self) -> OtherCode:
        """Each file counts as the latest trial that used it had it."""
        attrs, latest = self.reader.attrs["system"], dict[str, str]()
        for code in sorted(self._last_users, key=self._last_users.__getitem__):
            latest |= versions.stored_parts(attrs, code)
        return lambda trial: versions.in_words(
            versions.differing(attrs, versions.versions_of(trial), latest)
        )

    def _counts(self) -> dict[str, int]:
        states = (TrialState.COMPLETE, TrialState.PRUNED, TrialState.RUNNING, TrialState.WAITING)
        failed, interrupted = (
            sum(cause["count"] for cause in causes.values()) for causes in self._causes.values()
        )
        counts = {state.name.lower(): self.reader.trials.count([state]) for state in states}
        return counts | {"failed": failed, "interrupted": interrupted}

    def _total(
        self, records: Registry, jobs: Sequence[JobRecord], done: int, running: int
    ) -> int | None:
        """How many trials will be done when the last job ends, if none fails from now on."""
        if not jobs:
            return records.total_trials
        if totals := [job.total_trials for job in jobs if job.total_trials is not None]:
            return max(totals)
        if any(job.n_trials is None for job in jobs):
            return None
        left = sum((job.n_trials or 0) - self._finished_in[job.period] for job in jobs)
        return done + max(left, running)

    def _seconds_left(
        self,
        jobs: dict[Period, JobRecord],
        stopped: Container[JobRecord],
        live: Sequence[Placed],
        trials_left: int | None,
        slot_time: SlotTime,
        now: float,
    ) -> float | None:
        working = [job for job in jobs.values() if job not in stopped]
        running = [Running(len(its[-1].slots), _slot_seconds(its)) for _, its in live]
        slots = sum(job.slots for job in working or jobs.values()) * (slot_time.share(jobs) or 1)
        to_drain = self._estimate.seconds_left(0, running, slots)
        if not working:
            return to_drain
        guesses = []
        if trials_left is not None:
            guesses.append(self._estimate.seconds_left(trials_left, running, slots))
        if all(job.deadline for job in working):
            deadline = max(job.deadline or 0 for job in working)
            guesses.append(max(deadline - now, to_drain or 0))
        return min((guess for guess in guesses if guess is not None), default=None)


def _began(job: JobRecord) -> float:
    return job.began


def _slot_seconds(stretches: Sequence[Stretch]) -> float:
    return sum(stretch.slot_seconds for stretch in stretches)


def _job(
    job: JobRecord, is_stopped: bool, silence: float | None, running: Sequence[Placed], now: float
) -> Facts:
    state = "stopping" if is_stopped else "running"
    return {
        "name": job.name,
        "host": job.host,
        "slots": job.slots,
        "trials": [t.number for t, its in running if its and its[-1].period == job.period],
        "seconds": max(0.0, now - job.began),
        "state": state if silence is None else "silent",
        "silent_seconds": silence,
    }


def _running(trial: FrozenTrial, stretches: Sequence[Stretch], now: float) -> Facts:
    step, began = trial.last_step, trial.datetime_start
    return {
        "number": trial.number,
        "params": trial.params,
        "step": step,
        "value": None if step is None else trial.intermediate_values[step],
        "hosts": dict(collections.Counter(host for s in stretches[-1:] for host, _ in s.slots)),
        "seconds": max(0.0, now - began.timestamp()) if began else 0.0,
    }


def _baseline(trial: FrozenTrial | None, other_code: OtherCode) -> Facts | None:
    if trial is None:
        return None
    values = trial.values if trial.state == TrialState.COMPLETE else None
    params = trial.params or trial.system_attrs.get(FIXED_PARAMS_ATTR, {})
    return _best(trial, other_code) | {
        "state": state_in_words(trial),
        "values": values,
        "params": params,
    }


def _best(trial: FrozenTrial | None, other_code: OtherCode) -> Facts:
    assert trial is not None
    return {
        "number": trial.number,
        "values": trial.values,
        "params": trial.params,
        "feasible": is_feasible(trial),
        "other_code": other_code(trial),
    }
