"""Finding the numbers of one name or pattern in a line. The patterns here are for `re.VERBOSE`."""

from __future__ import annotations

import re
from typing import NamedTuple

from optuna_mn._metrics import Ambiguity, Metric, not_a_number, units
from optuna_mn._metrics.numbers import NUMBER, TIME, VALUE, WRAPPER, in_cell, to_quantity
from optuna_mn._metrics.units import Quantity

ADJOINING = r"[\w/.-]"
_QUOTE = r"""(?:\\?["'])?"""
_SEPARATOR = rf"{_QUOTE} (?: \s*[=:|│]\s* | \s+ | (?=\*{{3}}) )"
# A progress bar's own count may follow any text, so it is nobody's value.
_LATER_VALUE = rf"{_QUOTE} {VALUE} (?! \s*%\s*\| | it\b )"
# As in "AP 50: 0.38" and "AP .75: 0.38", where the name is not AP.
_LAST_WORD_OF_NAME = rf"\s+ (?!{TIME}) \.?\d[\w.-]* {_QUOTE} \s*[=:]\s* {_LATER_VALUE}"
# As in "loss=0.25-200.ckpt" and "runs/loss=0.25/model.pt".
_REST_OF_PATH = re.compile(r"[\w=+./-]*\.[a-z]\w+(?![\w=])")
_FRESH = r"(?![\w%/:-] | \s+[^\W\d][\w/]*\b(?!\s*[=:]|\s+[-+]?\.?\d) | \s+\w{3,9},?\s+\d{4}\b)"
# As in "21.0 (20.5)", "21.0 (avg 20.5)", "21/100" and "21.0 20.5", but not "21.0 (+0.5)",
# "21.0 (epoch 3)", "21.0 3 times" or "21.0 3 May 2027".
_NEXT_NUMBER = re.compile(
    rf"""
      \s* \( \s* (?: (?i:avg|ave|average|mean|smoothed|global) [.:=]? \s* )? (?!\+)
      (?P<bracketed>{NUMBER}) %? \s* \)
    | (?: \ ?/\ ? | \s+ ) (?!\+) (?P<bare>{NUMBER}) (?: %(?!\s*\|) | {_FRESH} )
    """,
    re.VERBOSE,
)
_NEXT_CELL = re.compile(rf"\s*[|│]\s* (?P<bare>{NUMBER}) (?=\s*[|│])", re.VERBOSE)
_MOST_NEXT_NUMBERS = 8


def _after_name(number: str) -> str:
    return rf"""
        (?P<separator>{_SEPARATOR}) {WRAPPER} (?P<bracket>\[\s*)? {_QUOTE}
        (?P<number>{number})
        (?(bracket) (?=\s*[\]/]) )                  # [0.3] and [3/10], but not a longer list.
    """


def _like_its_end(name: str) -> str:
    """A name that ends in a number may go on as a range, as mAP_0.5:0.95 and AP50:95 do."""
    if not name[-1].isdigit():
        return "(?!)"
    return r"\d*\.\d+" if re.search(r"\.\d+$", name) else r"\d+"


ANY_NAME = re.compile(
    rf"(?<!{ADJOINING}) (?P<name>[^\W\d][\w/.@-]{{0,80}}) {_after_name(NUMBER)}", re.VERBOSE
)


class Match(NamedTuple):
    start: int
    """Where its name starts."""
    number: int
    end: int
    quantity: Quantity
    separator: str = ""


class Finder:
    def __init__(self, metric: Metric, *, is_step: bool = False) -> None:
        self.name = metric if isinstance(metric, str) else ""
        """It is empty for a pattern."""
        self._is_step = is_step
        if isinstance(metric, str):
            name, end = re.escape(metric), _like_its_end(metric)
            # The name comes first, so that the engine can skip to it.
            alone = rf"{name} (?<!{ADJOINING}{name}) (?!{ADJOINING})"
            longer = rf"{_LAST_WORD_OF_NAME} | (?::{end})+ {_SEPARATOR} {WRAPPER} {_LATER_VALUE}"
            rest = _after_name(NUMBER) if is_step else f"(?!{longer}) {_after_name(VALUE)}"
            metric = re.compile(alone + rest, re.VERBOSE)
            comma = rf"{alone} {_SEPARATOR} {_QUOTE} (-?\d+,\d+) (?!,?\d)"
            self._with_comma, self._range_end = re.compile(comma, re.VERBOSE), re.compile(end)
        self._pattern = metric

    def find(self, line: str, start: int, stop: int) -> list[Match]:
        """The values whose match begins between `start` and `stop`."""
        found = []
        for match in self._pattern.finditer(line, start):
            if match.start() >= stop:
                break
            if each := self._named(match) if self.name else _captured(match):
                found.append(each)
        return found

    def may_end_a_range(self, number: str) -> bool:
        """Whether this number, after the name and a colon, may be the end of a longer name."""
        start = re.search(r"\d*\.\d+$|\d\d+$", self.name)
        if not (start and self._range_end.fullmatch(number)):
            return False
        return float(start[0]) < float(number) <= (1 if "." in number else 100)

    def decimal_comma(self, line: str) -> list[Ambiguity]:
        match = self.name and self._with_comma.search(line)
        return not_a_number(match[1], line[match.start() :]) if match else []

    def _named(self, match: re.Match[str]) -> Match | None:
        line, (number, end) = match.string, match.span("number")
        quantity = to_quantity(match["number"])
        if self._is_step:
            return Match(match.start(), number, end, quantity)
        is_banner = line[number] == "*" and line.lstrip().startswith("**")
        if is_banner or _REST_OF_PATH.match(line, end):
            return None
        if not quantity.unit:
            quantity, end = units.after_number(quantity.value, line, end)
        return Match(match.start(), number, end, quantity, match["separator"])


def _captured(match: re.Match[str]) -> Match | None:
    text = (match[1] or "").rstrip(",")
    quantity = in_cell(text) or in_cell(text := text.removesuffix("."))
    return quantity and Match(match.start(), match.start(1), match.start(1) + len(text), quantity)


def next_numbers(line: str, first: Match) -> list[Match]:
    """The further numbers that stand beside a name's first one, with no name of their own."""
    is_in_a_cell = "|" in first.separator or "│" in first.separator
    pattern, end = _NEXT_CELL if is_in_a_cell else _NEXT_NUMBER, first.end
    found: list[Match] = []
    while len(found) < _MOST_NEXT_NUMBERS and (match := pattern.match(line, end)):
        group, end = str(match.lastgroup), match.end()
        value = to_quantity(match[group]).value
        # A number with a minus sign beside one with none is its change.
        if value < 0 <= first.quantity.value:
            break
        found.append(Match(first.start, *match.span(group), Quantity(value, first.quantity.unit)))
    return found
