"""What a study remembers of how its trials print each metric: the kind of line, and the unit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import optuna
from optuna.trial import TrialState

from optuna_mn._attributes import LINES_ATTR, PLACEMENT_ATTR
from optuna_mn._compat import optuna as internals
from optuna_mn._metrics import Reading, Settled, Watch, advice, quote, units, with_lines
from optuna_mn._passwords import scrub


class MetricLines:
    """Make it before the search's first trial starts."""

    def __init__(self, study: optuna.Study) -> None:
        self._study = study
        if LINES_ATTR not in self._attrs():
            finished = study.get_trials(False, (TrialState.COMPLETE, TrialState.PRUNED))
            has_run = any(PLACEMENT_ATTR in trial.system_attrs for trial in finished)
            self._store({"ignored_units": has_run, "metrics": {}})

    def settled(self, watch: Watch) -> dict[int, Settled]:
        entries = enumerate(self._entries(watch))
        return {n: Settled(x["kind"], not x.get("varies")) for n, x in entries if "kind" in x}

    def problem(self, watch: Watch, values: Sequence[Reading | None]) -> str | None:
        """Why these values cannot be compared with those of the study's finished trials."""
        for index, (entry, reading) in enumerate(zip(self._entries(watch), values, strict=True)):
            is_scaled = reading and reading.is_scaled and index < len(watch.metrics)
            if reading and is_scaled and self._attrs()[LINES_ATTR]["ignored_units"]:
                return _read_otherwise(watch, reading)
            if reading and "unit" in entry:
                number, value, unit, is_scaled = entry["unit"]
                line = f"(trial {number} had {value!r} {unit}".rstrip() + ")"
                earlier = Reading(index, value, None, line, unit=unit, is_scaled=is_scaled)
                if units.differ(earlier, reading):
                    return advice.on_units(watch, earlier, reading)
        return None

    def note(
        self,
        watch: Watch,
        trial: int,
        values: Sequence[Reading | None],
        kinds: Sequence[str | None],
    ) -> None:
        """The trial has finished with these values. A pruned one has no `kinds`."""
        before = self._entries(watch)
        after = [dict(entry) for entry in before]
        for entry, reading in zip(after, values, strict=False):
            if reading and units.is_telling(reading):
                entry.setdefault("unit", [trial, reading.value, reading.unit, reading.is_scaled])
        for entry, kind in zip(after, kinds, strict=False):
            if kind is not None and entry.setdefault("kind", scrub(kind)) != kind:
                entry["varies"] = True
        if after != before:
            stored = self._attrs()[LINES_ATTR]
            metrics = stored["metrics"] | dict(zip(_keys(watch), after, strict=True))
            self._store(stored | {"metrics": metrics})

    def _entries(self, watch: Watch) -> list[dict[str, Any]]:
        metrics = self._attrs()[LINES_ATTR]["metrics"]
        return [metrics.get(key, {}) for key in _keys(watch)]

    def _attrs(self) -> dict[str, Any]:
        storage = internals.storage_of(self._study)
        return storage.get_study_system_attrs(internals.study_id(self._study))

    def _store(self, value: dict[str, Any]) -> None:
        storage = internals.storage_of(self._study)
        storage.set_study_system_attr(internals.study_id(self._study), LINES_ATTR, value)


def _keys(watch: Watch) -> list[str]:
    names = (each if isinstance(each, str) else each.pattern for each in watch.wanted)
    return [f"{name} ({watch.only})" if watch.only else name for name in names]


def _read_otherwise(watch: Watch, reading: Reading) -> str:
    what = (
        f"{quote(watch.metrics[reading.metric])} is a time, which is read in seconds, but an "
        "earlier release has stored this study's values in the unit that was printed"
    )
    fix = "Start a new study with --study-name, and name this one in --learn-from."
    return with_lines(what, [advice.excerpt(reading)], fix)
