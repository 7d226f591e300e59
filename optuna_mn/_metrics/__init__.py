"""Reading a command's metrics. This runs in a supervisor, so it imports little.

A reader turns bytes into `Found` items. A `Curve` turns those into reports and a value, or into the
message with which the search stops.
"""

from __future__ import annotations

import codecs
import dataclasses
import enum
import functools
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

Metric = str | re.Pattern[str]

MOST_REPORTS = 10_000
MOST_KEYS = 200
"""How many of a file's names are listed when the metric is not among them."""
LONGEST_KEPT = 1000
"""How much of a line, a row or an object is kept to be shown."""
CHUNK = 1 << 18
"""How much of a file is read before the supervisor turns to its other work."""
STEP_AFTER_VALUE = (
    "If the program prints each step after its value, every value gets the step before its own. "
    "Leave --step out then, or read a --metric-file."
)
_LONGEST_SHOWN = 250


class Settled(NamedTuple):
    """The kind of line that a study's first complete trial was read from."""

    kind: str
    is_sure_to_come: bool = True
    """Whether every complete trial has printed it, so that a trial should wait for it."""


@dataclasses.dataclass(frozen=True)
class Watch:
    """What to look for in one trial."""

    metrics: tuple[Metric, ...]
    step: Metric | None = None
    only: str | None = None
    file: str | None = None
    """The absolute path of the metric file, if the output is not to be read. It may hold ``*``."""
    typed_file: str | None = None
    """That path as the user has typed it, with its placeholders."""
    records: tuple[str, ...] = ()
    directions: tuple[str, ...] = ("minimize",)
    value: str = "last"
    """Which value is the trial's, as in ``--value``."""
    parameters: frozenset[str] = frozenset()
    """The words in the values of the trial's parameters, in lower case."""
    settled: Mapping[int, Settled] = dataclasses.field(default_factory=dict)
    """By the place in `wanted`."""
    may_count: bool = True
    """Whether values that have no step may be reported, with their count for a step."""
    earlier: Mapping[int, float] = dataclasses.field(default_factory=dict)
    """The values that the trial's earlier attempts have printed, by step."""
    is_trained: bool = False
    """Whether those attempts got so far that this one may have nothing left to print."""

    @functools.cached_property
    def wanted(self) -> tuple[Metric, ...]:
        return self.metrics + self.records


class Source(enum.Enum):
    PLAIN = enum.auto()
    LAST_DRAWING = enum.auto()
    """A progress bar that has ended, and that has not shown the metric before."""
    REDRAWN = enum.auto()
    """A progress bar, or any other line that is drawn over."""
    SUMMARY = enum.auto()
    """A logger's closing summary, which rounds."""
    UNCHOSEN = enum.auto()
    """A line that ``--only`` leaves out. It can still be the only one with a recorded metric."""


class Reading(NamedTuple):
    metric: int
    """Its place in `Watch.wanted`."""
    value: float
    step: int | None
    line: str
    """The text around it."""
    kind: str = ""
    """It differs between lines that may mean different things, such as training and validation."""
    unit: str = ""
    is_scaled: bool = False
    """Whether it was converted to seconds from one other unit of time."""
    span: tuple[int, int, int] | None = None
    """In printed text: where in `line` its name starts, and where its number starts and ends."""
    source: Source = Source.PLAIN
    selectors: tuple[str, ...] = ()
    """In a file: the options that select its file, its key or its column."""


class Notice(NamedTuple):
    """A warning. A search gives one for each topic."""

    topic: str
    text: str
    hides_a_value: bool = False
    """Whether it is about a broken row, which may have held the metric."""


class Ambiguity(NamedTuple):
    """Why the search must stop."""

    text: str


Found = Reading | Notice | Ambiguity


class UnreadableError(ValueError):
    """A metric file is past a limit, or cannot be read at all."""


def decoder() -> codecs.IncrementalDecoder:
    return codecs.getincrementaldecoder("utf-8-sig")("replace")


def with_lines(what: str, lines: list[str], advice: str) -> str:
    return "\n".join([f"{what}:", *(f"  {shown(line)}" for line in lines), advice])


def not_a_number(cell: str, line: str) -> list[Ambiguity]:
    """Other text is no report, but text with digits was probably meant for one."""
    what = f"{shown(cell, 40)!r} is not read as a number"
    advice = "Have the program write it plainly, as in 1234.5."
    return [Ambiguity(with_lines(what, [line], advice))] if re.search(r"\d", cell) else []


def shown(line: str, longest: int | None = _LONGEST_SHOWN) -> str:
    """A program's text, cut short and with nothing in it that a terminal would obey."""
    text = "".join(c if c.isprintable() else " " for c in line.strip()[:longest])
    return text + "..." * (len(line.strip()) > len(text))


def to_step(number: float | None) -> int | None:
    return int(number) if number is not None and 0 <= number < math.inf else None


def quote(metric: Metric) -> str:
    return repr(metric) if isinstance(metric, str) else f"the pattern {metric.pattern!r}"
