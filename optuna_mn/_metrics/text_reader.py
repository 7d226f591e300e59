"""Finding metrics in text, as it arrives."""

from __future__ import annotations

import bisect
import collections
import re
from collections.abc import Iterator
from typing import NamedTuple

from optuna_mn._metrics import (
    STEP_AFTER_VALUE,
    Found,
    Metric,
    Reading,
    Unclear,
    Watch,
    decoder,
    kind_of,
    not_a_number,
    quote,
    to_step,
    unclear,
)
from optuna_mn._metrics.numbers import NUMBER, TIME, VALUE, WRAPPER, to_number

# A line that outgrows this is read in parts, which overlap by the longest match that is expected.
_LONG_LINE = 1 << 16
_OVERLAP = 1 << 10
_RECENT_BYTES = 1 << 16
_TAIL_LINES, _TAIL_CHARACTERS = 20, 3000
_EXCERPT = 100
_MOST_NAMES = 40

_TERMINAL_CODES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\a\x1b\r\n]*(?:\a|\x1b\\)|\(B)")
_LINE_END = re.compile(r"(\r?\r?\n|\r)")
_PROGRESS_BAR = re.compile(r"%\||━|\dit/s|\ds/it|\[=*>\.*\]")

_ADJOINING = r"[\w/.-]"
_QUOTE = r"""(?:\\?["'])?"""
_SEPARATOR = rf"{_QUOTE} (?: \s*[=:|│]\s* | \s+ | (?=\*{{3}}) )"
# A progress bar's own count may follow any text, so it is nobody's value.
_LATER_VALUE = rf"{_QUOTE} {VALUE} (?! \s*%\s*\| | it\b )"
# As in "AP 50: 0.38", where the name is not AP.
_LAST_WORD_OF_NAME = rf"\s+ (?!{TIME}) \d[\w-]* {_QUOTE} \s*[=:]\s* {_LATER_VALUE}"


def _after_name(number: str) -> str:
    return rf"""
        {_SEPARATOR} {WRAPPER} (?P<bracket>\[\s*)? {_QUOTE}
        (?P<number>{number})
        (?(bracket) (?=\s*[\]/]) )                  # [0.3] and [3/10], but not a longer list.
    """


def _rest_of_longer_name(name: str) -> str:
    """What may follow `name` in another name, and looks like its number."""
    if not name[-1].isdigit():
        return _LAST_WORD_OF_NAME
    # A name that ends in a number may go on as a range, as mAP_0.5:0.95 and AP50:95 do.
    like_its_end = r"\d*\.\d+" if re.search(r"\.\d+$", name) else r"\d+"
    return rf"{_LAST_WORD_OF_NAME} | (?::{like_its_end})+ {_SEPARATOR} {WRAPPER} {_LATER_VALUE}"


# As in "21.0 (20.5)", "21.0 (avg 20.5)", "21.0 20.5" and "21/100".
_SECOND_NUMBER = re.compile(
    rf"%? (?: \s* \( \s* (?:[a-z]+:?\s*)? {NUMBER} %? \s* \) | (?:/|\s+) {NUMBER} (?![\w%/:-]) )",
    re.VERBOSE,
)
_ANY_NAME = re.compile(
    rf"(?<!{_ADJOINING}) (?P<name>[^\W\d][\w/.@-]{{0,80}}) {_after_name(NUMBER)}", re.VERBOSE
)


class _Match(NamedTuple):
    start: int
    end: int
    value: float


class _Finder:
    """Finds the values of one name or pattern."""

    def __init__(self, metric: Metric, *, is_step: bool = False) -> None:
        self._name = metric if isinstance(metric, str) else ""
        self._group: str | int = "number" if isinstance(metric, str) else 1
        self._with_comma: re.Pattern[str] | None = None
        if isinstance(metric, str):
            name = re.escape(metric)
            value = f"(?!{_rest_of_longer_name(metric)}) {_after_name(VALUE)}"
            # The name comes first, so that the engine can skip to it.
            alone = rf"{name} (?<!{_ADJOINING}{name}) (?!{_ADJOINING})"
            metric = re.compile(alone + (_after_name(NUMBER) if is_step else value), re.VERBOSE)
            self._with_comma = re.compile(rf"{alone} {_SEPARATOR} {_QUOTE} (-?\d+,\d+)", re.VERBOSE)
        self._pattern = metric

    def decimal_comma(self, line: str) -> list[Unclear]:
        match = self._with_comma and self._with_comma.search(line)
        return not_a_number(match[1], line[match.start() :]) if match else []

    def may_be_in(self, text: str) -> bool:
        return self._name in text

    def find(self, line: str, start: int, stop: int) -> list[_Match]:
        """The values whose match begins between `start` and `stop`."""
        found = []
        for match in self._pattern.finditer(line, start):
            if match.start() >= stop:
                break
            text = match[self._group] or ""
            is_banner = text.startswith("*") and line.lstrip().startswith("**")
            if not is_banner and (value := to_number(text)) is not None:
                found.append(_Match(*match.span(), value))
        return found


class TextReader:
    """Give it the output in pieces of any size. Its memory is bounded, however long a line is.

    With `redraws`, a carriage return starts a line again, as on a terminal. Otherwise it ends one.
    """

    def __init__(self, watch: Watch, *, redraws: bool = True) -> None:
        self._watch = watch
        self._redraws = redraws
        self._metrics = [_Finder(metric) for metric in watch.metrics]
        self._steps = [] if watch.step is None else [_Finder(watch.step, is_step=True)]
        self._decoder = decoder()
        self._unfinished = ""
        self._read_up_to = 0
        """How much of the unfinished line has been read already."""
        self._step: int | None = None
        self._with_earlier_step: Reading | None = None
        """The last reading, if its step was not on its own line."""
        self._on_bar: dict[int, str] = {}
        """For each metric, what a progress bar last showed."""
        self._overwrites = False
        """Whether the next line is drawn over a plain line that held a metric."""
        self._recent: collections.deque[bytes] = collections.deque()
        self._recent_size = 0

    def feed(self, data: bytes) -> list[Found]:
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

    def finish(self) -> list[Found]:
        """Read what is left when the output has ended."""
        text, self._unfinished = self._unfinished, ""
        found = self._read_lines(text if text.endswith("\r") else text + "\n")
        if (last := self._with_earlier_step) and last.step not in (None, self._step):
            what = f"the last value has the step {last.step}, but the step {self._step} follows it"
            found.append(unclear("order", what, [last.line], STEP_AFTER_VALUE))
        return found

    def tail(self) -> str:
        """The end of the output as a terminal would show it, with what was drawn over left out."""
        lines = (line.rstrip().rpartition("\r")[2] for line in self._recent_text().split("\n"))
        return "\n".join(list(filter(None, lines))[-_TAIL_LINES:])[-_TAIL_CHARACTERS:]

    def names(self) -> list[str]:
        """The names that had a number beside them lately, the most frequent first."""
        lines = self._recent_text().splitlines()
        found = (match["name"] for line in lines for match in _ANY_NAME.finditer(line))
        return [name for name, _ in collections.Counter(found).most_common(_MOST_NAMES)]

    def _remember(self, data: bytes) -> None:
        self._recent.append(data)
        self._recent_size += len(data)
        while self._recent_size - len(self._recent[0]) >= _RECENT_BYTES:
            self._recent_size -= len(self._recent.popleft())

    def _recent_text(self) -> str:
        return _without_codes(b"".join(self._recent)[-_RECENT_BYTES:].decode(errors="replace"))

    def _may_hold_a_name(self, text: str) -> bool:
        return any(finder.may_be_in(text) for finder in self._metrics + self._steps)

    def _read_lines(self, text: str) -> list[Found]:
        start, self._read_up_to = self._read_up_to, 0
        if not self._may_hold_a_name(text):
            self._overwrites = False
            return []
        readings: list[Found] = []
        parts = _LINE_END.split(text)
        for line, end in zip(parts[::2], parts[1::2], strict=False):
            readings += self._read_line(line, start, len(line), self._redraws and end == "\r")
            start = 0
        return readings

    def _read_part_of_long_line(self) -> list[Found]:
        line, stop = self._unfinished, len(self._unfinished) - _OVERLAP
        readings = self._read_line(line, self._read_up_to, stop, False)
        # A little of what was read stays, to show what adjoins the next name.
        self._unfinished, self._read_up_to = line[stop - _EXCERPT :], _EXCERPT
        return readings

    def _read_line(self, line: str, start: int, stop: int, is_overwritten: bool) -> list[Found]:
        steps = [match for finder in self._steps for match in finder.find(line, start, stop)]
        steps = [match for match in steps if to_step(match.value) is not None]
        is_chosen = (self._watch.only or "") in line
        values = [finder.find(line, start, stop) for finder in self._metrics] if is_chosen else []
        is_bar = any(values) and _PROGRESS_BAR.search(line) is not None
        is_redrawn = is_bar or is_overwritten or self._overwrites
        self._overwrites = any(values) and is_overwritten and not is_bar
        found: list[Found] = []
        for index, matches in enumerate(values):
            if not matches and stop == len(line) and not start:
                found += self._metrics[index].decimal_comma(line)
            if not matches or (is_redrawn and self._is_as_before(index, matches)):
                continue
            found += _warnings(self._watch.metrics[index], line, matches, is_bar)
            kind = "" if is_bar else self._kind(index, line, matches[0])
            for match in matches:
                step = self._step_of(match, steps)
                reading = Reading(index, match.value, step, _around(line, match), kind)
                self._with_earlier_step = None if steps else reading
                found.append(reading)
        if steps:
            self._step = int(steps[-1].value)
        return found

    def _is_as_before(self, index: int, matches: list[_Match]) -> bool:
        before = self._on_bar.get(index)
        self._on_bar[index] = repr([match.value for match in matches])
        return self._on_bar[index] == before

    def _kind(self, index: int, line: str, match: _Match) -> str:
        # Once the user has chosen the lines, a remark at the end of some is no cause for doubt.
        has_chosen = self._watch.only or not isinstance(self._watch.metrics[index], str)
        return kind_of(line[: match.end] if has_chosen else line)

    def _step_of(self, value: _Match, steps: list[_Match]) -> int | None:
        """The step before it on its line, or else after it, or else on an earlier line."""
        if not steps:
            return self._step
        return int(steps[max(0, bisect.bisect(steps, value) - 1)].value)


def _warnings(metric: Metric, line: str, matches: list[_Match], is_bar: bool) -> Iterator[Found]:
    first, last = matches[0], matches[-1]
    if is_bar:
        what = f"{quote(metric)} is read from a progress bar"
        advice = (
            "Each new value on the bar is used. A bar rounds, and may still show the value of "
            "the epoch before. For exact values, read the program's own --metric-file."
        )
        yield unclear("bar", what, [_around(line, first)], advice)
    has_second = isinstance(metric, str) and _SECOND_NUMBER.match(line, last.end)
    if len(matches) > 1 or has_second:
        used = f"Each is used, {last.value:g} last" if matches[1:] else f"{last.value:g} is used"
        what = f"a line gives more than one number for {quote(metric)}"
        advice = (
            f"{used}. To choose, pass a --pattern with a group around the right number, or "
            "read a --metric-file."
        )
        yield unclear("numbers", what, [_around(line, first)], advice)


def _around(line: str, match: _Match) -> str:
    if len(line) <= 2 * _EXCERPT:
        return line.strip()
    return line[max(0, match.start - _EXCERPT) : match.end + _EXCERPT].strip()


def _without_codes(text: str) -> str:
    return _TERMINAL_CODES.sub("", text) if "\x1b" in text else text
