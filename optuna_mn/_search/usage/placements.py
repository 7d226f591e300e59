"""The record of where and when each trial ran.

The format is in ``docs/reference/stored-format.md``.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Iterable
from typing import Any

from optuna.trial import FrozenTrial, Trial, TrialState

from optuna_mn._attributes import HISTORY_ATTR, PLACEMENT_ATTR
from optuna_mn._compat import optuna as internals
from optuna_mn._storage.retries import has_lapsed


@dataclasses.dataclass(frozen=True)
class Period:
    """One call of ``optimize``: when it began, and how many slots it had."""

    began: float
    slots: int
    gpus: int = dataclasses.field(default=0, compare=False)
    """How many GPUs those slots stand for. It is 0 if they are not known to be GPUs."""


@dataclasses.dataclass(frozen=True)
class Stretch:
    """A time for which a trial ran on the same slots. Times are seconds since the epoch."""

    slots: tuple[tuple[str, int], ...]
    period: Period
    start: float
    end: float | None = None
    """None while it lasts, and for the last one, which ends with the trial."""
    startup: tuple[float, float] | None = None
    """When its workers were launched and when they were ready, if it was their first trial."""
    logs: str | None = None
    """On a `Cluster`, the study's log folder."""

    @property
    def seconds(self) -> float:
        """It is 0 if the end is not known."""
        return (self.end or self.start) - self.start

    @property
    def slot_seconds(self) -> float:
        return len(self.slots) * self.seconds


def record(trial: Trial, stretches: Iterable[Stretch]) -> None:
    stored = []
    for stretch in stretches:
        hosts: dict[str, list[int]] = {}
        for host, device in stretch.slots:
            hosts.setdefault(host, []).append(device)
        period = [stretch.period.began, stretch.period.slots]
        always = {"start": stretch.start, "end": stretch.end, "hosts": hosts, "period": period}
        optional = {
            "startup": stretch.startup and list(stretch.startup),
            "logs": stretch.logs,
            "gpus": stretch.period.gpus,
        }
        stored.append(always | {key: value for key, value in optional.items() if value})
    trial.storage.set_trial_system_attr(internals.trial_id(trial), PLACEMENT_ATTR, stored)


def size_of(trial: FrozenTrial) -> int | None:
    """How many ranks the trial last had, if that was recorded."""
    stretches = _recorded(trial)
    return len(stretches[-1].slots) if stretches else None


def first_size_of(trial: FrozenTrial) -> int | None:
    """The same, before it grew."""
    stretches = _recorded(trial)
    return len(stretches[0].slots) if stretches else None


def stretches_of(
    trial: FrozenTrial, now: float, alive: Container[Period] | None = None
) -> list[Stretch]:
    """The trial's stretches, each with its end, unless its job was killed during it.

    A running trial lasts until `now` if its job is among those that are `alive`, as all are by
    default.
    """
    stretches = _recorded(trial)
    if has_lapsed(trial):
        return stretches
    if trial.datetime_complete:
        now = trial.datetime_complete.timestamp()
    elif stretches and alive is not None and stretches[-1].period not in alive:
        return stretches
    return [
        dataclasses.replace(stretch, end=max(stretch.start, stretch.end or now))
        for stretch in stretches
    ]


def _recorded(trial: FrozenTrial) -> list[Stretch]:
    if trial.state == TrialState.WAITING or trial.datetime_start is None:
        return []
    try:
        stretches = list(map(_parse, trial.system_attrs.get(PLACEMENT_ATTR, ())))
    except (TypeError, KeyError, ValueError, AttributeError):
        return []
    # A retry holds the record of the attempt before it, until it gets slots of its own.
    is_retry = HISTORY_ATTR in trial.system_attrs
    # Some databases round the time to seconds.
    started = trial.datetime_start.timestamp() - 1
    return [] if is_retry and stretches and stretches[0].start < started else stretches


def _parse(stored: dict[str, Any]) -> Stretch:
    slots = tuple((str(host), int(n)) for host, devices in stored["hosts"].items() for n in devices)
    (began, count), end = stored["period"], stored["end"]
    period = Period(float(began), int(count), int(stored.get("gpus", 0)))
    startup = stored.get("startup")
    return Stretch(
        slots,
        period,
        float(stored["start"]),
        None if end is None else float(end),
        startup and (float(startup[0]), float(startup[1])),
        str(stored["logs"]) if "logs" in stored else None,
    )
