"""A finalist's row, and the table that the rows make."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from optuna_mn._log import printable
from optuna_mn._passwords import scrub
from optuna_mn._search.confirm.intervals import Measurement

_DIGITS = 4
# A margin with more digits than this would claim a precision that a few runs do not have.
_DIGITS_OF_A_MARGIN = 2
_LONGEST_CAUSE = 240


@dataclasses.dataclass(frozen=True)
class ConfirmedRow(Measurement):
    """A finalist. Its `values`, `mean` and `interval` are those of its complete runs."""

    number: int
    params: dict[str, Any]
    search_value: float
    is_baseline: bool
    is_feasible: bool
    metrics: dict[str, Measurement]
    """The runs' numeric user attributes."""
    failures: dict[int, str]
    """The cause of each run that has failed, by its number in the study of the runs."""
    missing: int
    """How many runs a later call would still have to do."""
    checkpoint_dir: Path | None
    """The folder of its best run, which `keep_checkpoints` keeps."""
    clearly_worse: bool = False
    """Whether it is worse than the first row by more than the seeds explain."""


def as_text(rows: Sequence[ConfirmedRow]) -> str:
    cells = [list(map(printable, line)) for line in cells_of(rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
    return "\n".join([*lines, *map(printable, notes_on(rows))])


def cells_of(rows: Sequence[ConfirmedRow]) -> list[list[str]]:
    metrics = list(dict.fromkeys(name for row in rows for name in row.metrics))
    header = ["Trial", "In the search", "Confirmed", "Runs", *metrics, "Verdict", "Parameters"]
    lines = [
        [
            str(row.number)
            + " (baseline)" * row.is_baseline
            + " (infeasible)" * (not row.is_feasible),
            f"{row.search_value:.{_DIGITS}g}",
            _with_margin(row),
            _runs(row),
            *(_with_margin(row.metrics.get(name)) for name in metrics),
            _verdict(row, rows[0]),
            ", ".join(f"{name}={_short(value)}" for name, value in row.params.items()),
        ]
        for row in rows
    ]
    return [list(map(scrub, line)) for line in (header, *lines)]


def notes_on(rows: Sequence[ConfirmedRow]) -> list[str]:
    return list(map(scrub, _notes_on(rows)))


def _notes_on(rows: Sequence[ConfirmedRow]) -> Iterator[str]:
    if any(row.interval for row in rows):
        yield "Each figure is the mean over new seeds, with its 95% interval."
    if any(len(row.values) == 1 for row in rows):
        yield "A single run gives no interval."
    if fixed := [row for row in rows if len(row.values) > 1 and len(set(row.values)) == 1]:
        numbers = ", ".join(str(row.number) for row in fixed)
        yield (
            f"The seed was not used: all runs of trial(s) {numbers} gave one value, so there is no "
            "interval. Seed the training with `trial.seed`, or with {seed} in a command."
        )
    for row in filter(lambda row: row.failures, rows):
        run, cause = max(row.failures.items())
        yield (
            f"{len(row.failures)} run(s) of trial {row.number} failed, and are in no mean. "
            f"Run {run}: {cause[:_LONGEST_CAUSE]}"
        )
    if missing := sum(row.missing for row in rows):
        yield (
            f"{missing} run(s) are missing: they have not finished, or ran before a file was "
            "edited. Confirm again to run them."
        )


def _runs(row: ConfirmedRow) -> str:
    others = {"failed": len(row.failures), "missing": row.missing}
    return ", ".join([str(len(row.values)), *(f"{n} {kind}" for kind, n in others.items() if n)])


def _verdict(row: ConfirmedRow, first: ConfirmedRow) -> str:
    if row.clearly_worse:
        return "clearly worse"
    if row is first:
        return "first"
    if len(row.failures) > len(first.failures):
        return "fails more often"
    return "not clearly worse" if row.interval or (first.interval and row.values[1:]) else "-"


def _with_margin(measured: Measurement | None) -> str:
    """The mean has as many decimals as its margin."""
    if not (measured and measured.values):
        return "-"
    margin = measured.interval[1] - measured.mean if measured.interval else 0
    if not 0 < margin < math.inf:
        return f"{measured.mean:.{_DIGITS}g}"
    decimals = max(0, _DIGITS_OF_A_MARGIN - 1 - math.floor(math.log10(margin)))
    return f"{measured.mean:.{decimals}f} ± {margin:.{decimals}f}"


def _short(value: object) -> str:
    return f"{value:.{_DIGITS}g}" if isinstance(value, float) else str(value)
