"""Deciding which readings are reports, what the value is, and what the user should be told."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from optuna_mn._metrics import (
    MOST_REPORTS,
    STEP_AFTER_VALUE,
    Ambiguity,
    Found,
    Reading,
    Settled,
    Watch,
    advice,
    quote,
    shown,
    with_lines,
)
from optuna_mn._metrics.running_value import RunningValue
from optuna_mn._metrics.series import Series


class Value(NamedTuple):
    """A reading that counts."""

    reading: Reading
    step: int | None
    """The step at which it is reported, if it is."""
    running: float
    """What is reported: the trial's value so far."""


class Curve:
    """Its memory is bounded, however many readings it is given."""

    def __init__(self, watch: Watch) -> None:
        self.values: list[Reading | None] = [None] * len(watch.wanted)
        """For each metric, the reading that gives its value so far, with that value."""
        self.warnings: dict[str, str] = {}
        """The first one of each topic."""
        self._watch = watch
        self._series = [Series() for _ in watch.wanted]
        self.settle(watch.settled)
        self._running: RunningValue | None = None
        self._reported: dict[int, Reading] = {}
        self._without_step: Reading | None = None
        self._ambiguity: str | None = None
        self._broken_row: str | None = None
        """The warning about a row that may have held a later value than any that was read."""

    @property
    def lacks_a_name(self) -> bool:
        return None in self.values or (self._without_step is not None and not self._reported)

    @property
    def kinds(self) -> list[str | None]:
        return [series.kind for series in self._series]

    def settle(self, kinds: Mapping[int, Settled]) -> None:
        for index, kind in kinds.items():
            self._series[index].settled = kind

    def add(self, items: Iterable[Found]) -> list[Value]:
        values = []
        for found in items:
            if isinstance(found, Reading):
                if self._series[found.metric].accepts(found):
                    values.append(self._take(found))
            elif isinstance(found, Ambiguity):
                self._ambiguity = self._ambiguity or found.text
            else:
                self.warnings.setdefault(found.topic, found.text)
                self._broken_row = found.text if found.hides_a_value else self._broken_row
        return values

    def finish(self) -> list[Value]:
        """Nothing more will come."""
        if self._watch.is_trained and not self.values[0]:
            return []
        values = self.add([reading for series in self._series for reading in series.release()])
        self._ambiguity = self._ambiguity or self._broken_row
        return values

    def ambiguity(self) -> str | None:
        """Why the search must stop, if it must."""
        for series in self._series:
            if series.is_ambiguous:
                return advice.on_kinds(self._watch, list(series.examples.values()), series.redrawn)
            if series.two_units:
                return advice.on_units(self._watch, *series.two_units)
        return self._ambiguity

    def only_rounded(self) -> Reading | None:
        """After `finish`: a reading of a metric that the program has only shown rounded."""
        if self._watch.is_trained and not self.values[0]:
            return None
        return next(filter(None, (series.only_rounded for series in self._series)), None)

    def warn_of_missing(self, names: list[str]) -> None:
        """`names` are those that had a number."""
        watch, count = self._watch, len(self._watch.metrics)
        if None in self.values[:count]:
            return
        start = f"the program {'wrote' if watch.file else 'printed'} no"
        listed = shown(", ".join(names), None)
        fix = f"Check the spelling against the names that were found: {listed}."
        if watch.step and self._without_step and not self._reported:
            self.warnings["no step"] = (
                f"{start} step {quote(watch.step)} beside or before its metric, so there was no "
                f"report and nothing could be pruned. {fix}"
            )
        for name, value in zip(watch.records, self.values[count:], strict=True):
            if value is None:
                self.warnings[f"no {name}"] = f"{start} {name!r}, so that is not recorded. {fix}"

    def _take(self, reading: Reading) -> Value:
        if reading.metric or len(self._watch.metrics) > 1:
            self.values[reading.metric], self._broken_row = reading, None
            return Value(reading, None, reading.value)
        running = self._running = self._running or self._resume(reading.step)
        if running.rule == "last":
            self._broken_row = None
        is_again = reading.step in self._reported
        step = self._report(reading)
        if not (is_again and running.rule == "mean") and running.add(reading.value):
            is_own = running.rule != "mean"
            self.values[0] = reading if is_own else reading._replace(value=running.value)
        elif self.values[0] is None:
            self.values[0] = inherited(running.value)
        return Value(reading, step, running.value)

    def _resume(self, first: int | None) -> RunningValue:
        """A retry does not print again what came before its first step."""
        earlier = sorted(self._watch.earlier.items())
        return RunningValue(
            self._watch, (v for step, v in earlier if first is None or step < first)
        )

    def _report(self, reading: Reading) -> int | None:
        step = reading.step
        if step is None and self._watch.step:
            self._without_step = self._without_step or reading
            return None
        if step is None:
            step = len(self._reported) if self._watch.may_count else None
        elif self._without_step and not self._reported:
            what = "a value comes before any step, so it is not reported"
            self._warn("order", what, [self._without_step.line], STEP_AFTER_VALUE)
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
            fix = (
                "Only a step's first value is reported. To report each one, name a finer --step, "
                "or leave it out to count them."
            )
            self._warn("dropped", what, [kept.line, reading.line], fix)

    def _warn(self, topic: str, what: str, lines: list[str], fix: str) -> None:
        self.warnings.setdefault(topic, with_lines(what, lines, fix))


def inherited(value: float) -> Reading:
    return Reading(0, value, None, "(an earlier attempt printed it)")
