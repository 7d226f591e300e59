"""What every file is written from: a study as it was at one moment."""

from __future__ import annotations

import dataclasses
import functools
import shlex
import time
from typing import Any

import optuna

from optuna_mn._attributes import COMMAND_ATTR
from optuna_mn._cli.export.attempts import MergedTrial, merged
from optuna_mn._cli.export.redaction import redacted
from optuna_mn._cli.status.overview import Facts, Overview
from optuna_mn._cli.study_selection import Chosen
from optuna_mn._jobs import liveness, registry
from optuna_mn._search.usage.placements import Stretch
from optuna_mn._search.usage.slot_time import Hours, SlotTime


@dataclasses.dataclass(frozen=True)
class Results:
    study: optuna.Study
    now: float
    facts: Facts
    """What ``status`` shows, without secrets."""
    _overview: Overview

    @classmethod
    def read(cls, chosen: Chosen) -> Results:
        overview, now = Overview(chosen), time.time()
        return cls(chosen.study, now, redacted(overview.read(now)), overview)

    @functools.cached_property
    def trials(self) -> list[MergedTrial]:
        records = registry.in_attrs(self._attrs)
        jobs = liveness.alive_in(records, self._overview.backend.direct, self.now)
        stored = self._overview.reader.trials.select()
        return merged(stored, self.now, {job.period for job in jobs})

    @functools.cached_property
    def metrics(self) -> list[str] | None:
        """The objectives' names, if they have any."""
        goals = self._attrs.get(COMMAND_ATTR, {}).get("goals", "")
        names: list[str] = redacted(self.study.metric_names or shlex.split(goals)[1::2])
        return names if len(set(names)) == len(self.study.directions) else None

    @functools.cached_property
    def slot_time(self) -> SlotTime:
        slot_time = SlotTime()
        slot_time.add(stretch for each in self.trials for _, stretch in each.spans)
        return slot_time

    @functools.cached_property
    def hours(self) -> Hours:
        return self.slot_time.hours()

    def duration_of(self, stretch: Stretch) -> float:
        """In hours. If its job was killed, it lasts for as long as that is known to have run."""
        return (self.slot_time.end_of(stretch) - stretch.start) / 3600

    def size_of(self, stretch: Stretch) -> float:
        """Its slots, or its GPUs if `hours` are GPU hours."""
        share = stretch.period.gpus / stretch.period.slots if self.hours.unit == "GPU" else 1
        return share * len(stretch.slots)

    @property
    def _attrs(self) -> dict[str, Any]:
        return self._overview.reader.attrs["system"]
