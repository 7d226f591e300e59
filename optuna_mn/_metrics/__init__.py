"""Reading a command's metrics. This runs in a supervisor, so it imports little.

A reader turns bytes into `Found` items, and a `Curve` turns those into reports and a value.
"""

from __future__ import annotations

import codecs
import dataclasses
import math
import re
from typing import Literal, NamedTuple

Metric = str | re.Pattern[str]

MOST_REPORTS = 10_000
MOST_KEYS = 200
"""How many of a file's names are listed when the metric is not among them."""
LONGEST_KEPT = 1000
"""How much of a row or an object is kept to be shown."""
CHUNK = 1 << 18
"""How much of a file is read before the supervisor turns to its other work."""
STEP_AFTER_VALUE = (
    "If the program prints each step after its value, every value gets the step before its own. "
    "Leave --step out then, or read a --metric-file."
)
_LONGEST_SHOWN = 250
_WORD = re.compile(r"\b[^\W\d]+\b")
# These come and go between lines of one kind.
_PASSING_WORDS = frozenset(
    re.findall(
        r"\w+",
        "jan feb mar apr may jun jul aug sep oct nov dec mon tue wed thu fri sat sun am pm "
        "nan inf infinity none null",
    )
)


@dataclasses.dataclass(frozen=True)
class Watch:
    """What to look for."""

    metrics: tuple[Metric, ...]
    step: Metric | None = None
    only: str | None = None
    file: str | None = None
    """The absolute path of the metric file, if the output is not to be read. It may hold ``*``."""
    may_count: bool = True
    """Whether values that have no step may be reported, with their count for a step."""
    best: Literal["minimize", "maximize"] | None = None
    """The trial's value is the best one in this direction, and not the last."""

    def prefers(self, value: float, earlier: float) -> bool:
        """Whether `value` takes the place of `earlier` as the trial's value."""
        if self.best is None or math.isnan(earlier):
            return True
        return value < earlier if self.best == "minimize" else value > earlier


class Reading(NamedTuple):
    metric: int
    """Its place in the list of metrics."""
    value: float
    step: int | None
    line: str
    """The text around it."""
    kind: str = ""
    """It differs between lines that may mean different things, such as training and validation."""


class Unclear(NamedTuple):
    """A warning. A search gives one for each topic."""

    topic: str
    text: str


Found = Reading | Unclear


class UnreadableError(ValueError):
    """A metric file is past a limit, or cannot be read at all."""


def decoder() -> codecs.IncrementalDecoder:
    return codecs.getincrementaldecoder("utf-8-sig")("replace")


def unclear(topic: str, what: str, lines: list[str], advice: str) -> Unclear:
    return Unclear(topic, "\n".join([f"{what}:", *(f"  {shown(line)}" for line in lines), advice]))


def not_a_number(cell: str, line: str) -> list[Unclear]:
    """Other text is no report, but text with digits was probably meant for one."""
    what = f"{shown(cell, 40)!r} is not read as a number"
    advice = "Have the program write it plainly, as in 1234.5."
    return [unclear("spelling", what, [line], advice)] if re.search(r"\d", cell) else []


def shown(line: str, longest: int | None = _LONGEST_SHOWN) -> str:
    """A program's text, cut short and with nothing in it that a terminal would obey."""
    text = "".join(c if c.isprintable() else " " for c in line.strip()[:longest])
    return text + "..." * (len(line.strip()) > len(text))


def kind_of(line: str) -> str:
    """A line's words, without its numbers."""
    return " ".join(sorted(set(_WORD.findall(line.lower())) - _PASSING_WORDS))


def to_step(number: float | None) -> int | None:
    return int(number) if number is not None and 0 <= number < math.inf else None


def quote(metric: Metric) -> str:
    return repr(metric) if isinstance(metric, str) else f"the pattern {metric.pattern!r}"
