"""Finding metrics in text, as it arrives."""

from __future__ import annotations

import bisect
import codecs
import collections
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from optuna_mn._cluster.command.reading import Metric, Reading
from optuna_mn._cluster.command.reading.numbers import NUMBER, TIME, VALUE, to_number

# A line that outgrows this is read in parts, which overlap by the longest match that is expected.
_LONG_LINE = 1 << 16
_OVERLAP = 1 << 10
_RECENT_BYTES = 1 << 16
_TAIL_LINES, _TAIL_CHARACTERS = 20, 3000
_EXCERPT = 100

_TERMINAL_CODES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\a\x1b\r\n]*(?:\a|\x1b\\)|\(B)")
_LINE_END = re.compile(r"(\r?\r?\n|\r)")
_PROGRESS_BAR = re.compile(r"%\||━|\dit/s|\ds/it|\[=*>\.*\]")

_ADJOINING = r"[\w/.-]"
_QUOTE = r"""(?:\\?["'])?"""
_SEPARATOR = rf"{_QUOTE} (?: \s*[=:|│]\s* | \s+ | (?=\*{{3}}) )"
_WRAPPER = r"(?: (?: (?:\w+\.)? (?:[tT]ensor|[aA]rray|float\d*|int\d*|variable) ) \( )?"
# A progress bar's own count may follow any text, so it is nobody's value.
_LATER_VALUE = rf"{_QUOTE} {VALUE} (?! \s*%\s*\| | it\b )"
# As in "AP 50: 0.38", where the name is not AP.
_LAST_WORD_OF_NAME = rf"\s+ (?!{TIME}) \d+[\w-]* {_QUOTE} \s*[=:]\s* {_LATER_VALUE}"


def _after_name(number: str) -> str:
    return rf"""
        {_SEPARATOR} {_WRAPPER} (?P<bracket>\[\s*)? {_QUOTE}
        (?P<number>{number})
        (?(bracket) (?=\s*[\]/]) )                  # [0.3] and [3/10], but not a longer list.
    """


def _rest_of_longer_name(name: str) -> str:
    """What may follow `name` in another name, and looks like its number."""
    if not name[-1].isdigit():
        return _LAST_WORD_OF_NAME
    # A name that ends in a number may go on as a range, as mAP_0.5:0.95 and AP50:95 do.
    like_its_end = r"\d*\.\d+" if re.search(r"\.\d+$", name) else r"\d+"
    return rf"{_LAST_WORD_OF_NAME} | (?::{like_its_end})+ {_SEPARATOR} {_WRAPPER} {_LATER_VALUE}"


_ANY_NAME = re.compile(
    rf"(?<!{_ADJOINING}) (?P<name>[^\W\d][\w/.@-]{{0,80}}) {_after_name(NUMBER)}", re.VERBOSE
)


class _Found(NamedTuple):
    start: int
    end: int
    value: float


class _Finder:
    """Finds the values of one name or pattern."""

    def __init__(self, metric: Metric, *, is_step: bool = False) -> None:
        self._name = metric if isinstance(metric, str) else ""
        self._group: str | int = "number" if isinstance(metric, str) else 1
        if isinstance(metric, str):
            name = re.escape(metric)
            value = f"(?!{_rest_of_longer_name(metric)}) {_after_name(VALUE)}"
            # The name comes first, so that the engine can skip to it.
            alone = rf"{name} (?<!{_ADJOINING}{name}) (?!{_ADJOINING})"
            metric = re.compile(alone + (_after_name(NUMBER) if is_step else value), re.VERBOSE)
        self._pattern = metric

    def may_be_in(self, text: str) -> bool:
        return self._name in text

    def find(self, line: str, start: int, stop: int) -> list[_Found]:
        """The values whose match begins between `start` and `stop`."""
        found = []
        for match in self._pattern.finditer(line, start):
            if match.start() >= stop:
                break
            text = match[self._group] or ""
            is_banner = text.startswith("*") and line.lstrip().startswith("**")
            if not is_banner and (value := to_number(text)) is not None:
                found.append(_Found(*match.span(), value))
        return found


class TextReader:
    """Give it the output in pieces of any size. Its memory is bounded, however long a line is."""

    def __init__(self, metrics: Sequence[Metric], step: Metric | None = None) -> None:
        self._metrics = [_Finder(metric) for metric in metrics]
        self._steps = [] if step is None else [_Finder(step, is_step=True)]
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""
        self._read_up_to = 0
        """How much of the unfinished line has been read already."""
        self._step: int | None = None
        self._on_bar: dict[int, str] = {}
        """For each metric, what a progress bar last showed."""
        self._overwrites = False
        """Whether the next line is drawn over a plain line that held a metric."""
        self._recent: collections.deque[bytes] = collections.deque()
        self._recent_size = 0

    def feed(self, data: bytes) -> list[Reading]:
        self._remember(data)
        text = _without_codes(self._unfinished + self._decoder.decode(data))
        # A carriage return at the very end may yet turn out to be half of a line's end.
        settled = len(text) - (2 if text.endswith("\r\r") else text.endswith("\r"))
        cut = max(text.rfind("\n", 0, settled), text.rfind("\r", 0, settled)) + 1
        self._unfinished = text[cut:]
        readings = self._read_lines(text[:cut]) if cut else []
        if len(self._unfinished) > _LONG_LINE:
            readings += self._read_part_of_long_line()
        return readings

    def finish(self) -> list[Reading]:
        """Read what is left when the output has ended."""
        text, self._unfinished = self._unfinished, ""
        return self._read_lines(text if text.endswith("\r") else text + "\n")

    def tail(self) -> str:
        """The end of the output as a terminal would show it, with what was drawn over left out."""
        lines = (line.rstrip().rpartition("\r")[2] for line in self._recent_text().split("\n"))
        return "\n".join(list(filter(None, lines))[-_TAIL_LINES:])[-_TAIL_CHARACTERS:]

    def names(self) -> list[str]:
        """The names that had a number beside them lately, the most frequent first."""
        lines = self._recent_text().splitlines()
        found = (match["name"] for line in lines for match in _ANY_NAME.finditer(line))
        return [name for name, _ in collections.Counter(found).most_common()]

    def _remember(self, data: bytes) -> None:
        self._recent.append(data)
        self._recent_size += len(data)
        while self._recent_size - len(self._recent[0]) >= _RECENT_BYTES:
            self._recent_size -= len(self._recent.popleft())

    def _recent_text(self) -> str:
        return _without_codes(b"".join(self._recent)[-_RECENT_BYTES:].decode(errors="replace"))

    def _may_hold_a_name(self, text: str) -> bool:
        return any(finder.may_be_in(text) for finder in self._metrics + self._steps)

    def _read_lines(self, text: str) -> list[Reading]:
        start, self._read_up_to = self._read_up_to, 0
        if not self._may_hold_a_name(text):
            self._overwrites = False
            return []
        readings = []
        parts = _LINE_END.split(text)
        for line, end in zip(parts[::2], parts[1::2], strict=False):
            readings += self._read_line(line, start, len(line), end == "\r")
            start = 0
        return readings

    def _read_part_of_long_line(self) -> list[Reading]:
        line, stop = self._unfinished, len(self._unfinished) - _OVERLAP
        readings = self._read_line(line, self._read_up_to, stop, False)
        # A little of what was read stays, to show what adjoins the next name.
        self._unfinished, self._read_up_to = line[stop - _EXCERPT :], _EXCERPT
        return readings

    def _read_line(self, line: str, start: int, stop: int, is_overwritten: bool) -> list[Reading]:
        steps = [found for finder in self._steps for found in finder.find(line, start, stop)]
        steps = [found for found in steps if 0 <= found.value < math.inf]
        values = [finder.find(line, start, stop) for finder in self._metrics]
        is_bar = any(values) and _PROGRESS_BAR.search(line) is not None
        is_redrawn = is_bar or is_overwritten or self._overwrites
        self._overwrites = any(values) and is_overwritten and not is_bar
        readings = []
        for metric, matches in enumerate(values):
            if matches and is_redrawn:
                shown = repr([found.value for found in matches])
                if self._on_bar.get(metric) == shown:
                    continue
                self._on_bar[metric] = shown
            for found in matches:
                around = line[max(0, found.start - _EXCERPT) : found.end + _EXCERPT].strip()
                readings.append(Reading(metric, found.value, self._step_of(found, steps), around))
        if steps:
            self._step = int(steps[-1].value)
        return readings

    def _step_of(self, value: _Found, steps: list[_Found]) -> int | None:
        """The step before it on its line, or else after it, or else on an earlier line."""
        if not steps:
            return self._step
        return int(steps[max(0, bisect.bisect(steps, value) - 1)].value)


def _without_codes(text: str) -> str:
    return _TERMINAL_CODES.sub("", text) if "\x1b" in text else text
