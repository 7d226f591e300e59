"""The share of slot time that was spent in trials, for the log, the status view and the plot."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from optuna_mn._search.usage.placements import Period, Stretch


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
        used = sum(self.used[period] for period in chosen) + sum(
            len(stretch.slots) * (self.end_of(stretch) - stretch.start)
            for stretch in self.cut_off
            if stretch.period in chosen
        )
        whole = sum(period.slots * (self.ends[period] - period.began) for period in chosen)
        return min(1.0, used / whole) if whole > 0 else None
