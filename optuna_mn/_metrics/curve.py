"""Deciding which readings are reports, which one is the value, and what the user should be told."""

from __future__ import annotations

from optuna_mn._metrics import (
    MOST_REPORTS,
    STEP_AFTER_VALUE,
    Found,
    Reading,
    Unclear,
    Watch,
    quote,
    shown,
    unclear,
)


class Curve:
    """Its memory is bounded, however many readings it is given."""

    def __init__(self, watch: Watch) -> None:
        self.values: list[Reading | None] = [None] * len(watch.metrics)
        """For each metric, the reading that is the trial's value so far."""
        self.warnings: dict[str, str] = {}
        """The first one of each topic."""
        self._watch = watch
        self._first: dict[int, Reading] = {}
        """For each metric."""
        self._reported: dict[int, Reading] = {}
        self._without_step: Reading | None = None

    @property
    def lacks_a_name(self) -> bool:
        return None in self.values or (self._without_step is not None and not self._reported)

    def add(self, found: Found) -> int | None:
        """Return the step at which it is reported, if it is."""
        if isinstance(found, Unclear):
            self._warn(found)
            return None
        earlier = self.values[found.metric]
        if earlier is None or self._watch.prefers(found.value, earlier.value):
            self.values[found.metric] = found
        self._check_kind(found)
        return self._report(found) if len(self.values) == 1 else None

    def finish(self, names: list[str]) -> None:
        """Nothing more will come. `names` are those that had a number."""
        if self._watch.step and self.lacks_a_name and None not in self.values:
            self.warnings["no step"] = (
                f"the program {'wrote' if self._watch.file else 'printed'} no step "
                f"{quote(self._watch.step)} beside or before its metric, so there was no report "
                "and nothing could be pruned. Check the spelling against the names that were "
                f"found: {shown(', '.join(names), None)}."
            )

    def _warn(self, warning: Unclear) -> None:
        self.warnings.setdefault(*warning)

    def _check_kind(self, reading: Reading) -> None:
        if not reading.kind or "kinds" in self.warnings:
            return
        first = self._first.setdefault(reading.metric, reading)
        if reading.kind != first.kind:
            what = f"{quote(self._watch.metrics[reading.metric])} is on lines of different kinds"
            advice = (
                "Both kinds are used, as if they were one. To choose, pass --only with text that "
                "only the right lines contain."
            )
            self._warn(unclear("kinds", what, [first.line, reading.line], advice))

    def _report(self, reading: Reading) -> int | None:
        step = reading.step
        if step is None and self._watch.step:
            self._without_step = self._without_step or reading
            return None
        if step is None:
            step = len(self._reported) if self._watch.may_count else None
        elif self._without_step and not self._reported:
            what = "a value comes before any step, so it is not reported"
            self._warn(unclear("order", what, [self._without_step.line], STEP_AFTER_VALUE))
        if step is None:
            return None
        if step in self._reported:
            self._drop(reading, step)
        elif len(self._reported) < MOST_REPORTS:
            self._reported[step] = reading
            return step
        elif "limit" not in self.warnings:
            self.warnings["limit"] = (
                f"the limit of {MOST_REPORTS} reports is reached, so nothing later can lead to "
                "pruning. Name a coarser --step, such as the epoch."
            )
        return None

    def _drop(self, reading: Reading, step: int) -> None:
        kept = self._reported[step]
        if "dropped" not in self.warnings and repr(kept.value) != repr(reading.value):
            what = f"two values have the step {step}, once that is rounded down"
            advice = (
                "Only a step's first value is reported. To report each one, name a finer --step, "
                "or leave it out to count them."
            )
            self._warn(unclear("dropped", what, [kept.line, reading.line], advice))
