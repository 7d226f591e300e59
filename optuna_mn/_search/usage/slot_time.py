"""The share of slot time that was spent in trials, for the log, the status view and the plot."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from optuna_mn._search.usage.placements import Period, Stretch


class Hours(NamedTuple):
    in_trials: float
    in_jobs: float
    unit: Literal["GPU", "slot"]


@dataclasses.dataclass
class SlotTime:
    """Each call of ``optimize`` counts from its beginning to the end of its last trial."""

    ends: dict[Period, float] = dataclasses.field(default_factory=dict)
    used: dict[Period, float] = dataclasses.field(default_factory=dict)
    """Slot-seconds, without those of `cut_off`."""
    cut_off: list[Stretch] = dataclasses.field(default_factory=list)
    """Those whose job was killed. They count up to the last moment at which it was known to run."""

    def add(self, stretches: Iterable[Stretch]) -> None:
        for stretch in stretches:
            period, end = stretch.period, stretch.end or stretch.start
            self.ends[period] = max(end, self.ends.get(period, end))
            self.used[period] = self.used.get(period, 0.0) + stretch.slot_seconds
            if stretch.end is None:
                self.cut_off.append(stretch)

    def copy(self) -> SlotTime:
        return SlotTime(dict(self.ends), dict(self.used), list(self.cut_off))

    def end_of(self, stretch: Stretch) -> float:
        return stretch.end or self.ends[stretch.period]

    def share(self, periods: Iterable[Period] | None = None) -> float | None:
        """It is that of all periods by default, and None if they have had no trial."""
        chosen = self.ends.keys() if periods is None else self.ends.keys() & periods
        used, whole = self._seconds(dict.fromkeys(chosen, 1.0))
        return min(1.0, used / whole) if whole > 0 else None

    def hours(self) -> Hours:
        """GPU hours if every job's slots were GPUs. A slot on a shared GPU counts as its part."""
        are_gpus = bool(self.ends) and all(period.gpus for period in self.ends)
        weights = {each: each.gpus / each.slots if are_gpus else 1.0 for each in self.ends}
        used, whole = self._seconds(weights)
        return Hours(used / 3600, whole / 3600, "GPU" if are_gpus else "slot")

    def _seconds(self, weights: Mapping[Period, float]) -> tuple[float, float]:
        """The slot-seconds in trials and in jobs, of these periods."""
        used = sum(weight * self.used[period] for period, weight in weights.items())
        for stretch in self.cut_off:
            seconds = len(stretch.slots) * (self.end_of(stretch) - stretch.start)
            used += weights.get(stretch.period, 0.0) * seconds
        whole = sum(
            weight * period.slots * (self.ends[period] - period.began)
            for period, weight in weights.items()
        )
        return used, whole
