"""The ways in which programs spell a number. The patterns here are for `re.VERBOSE`."""

from __future__ import annotations

import math
import re

NUMBER = r"""
    [-+]?
    (?: (?: [1-9]\d{0,2} (?:,\d{3})+ (?:\.\d+)?     # 12,345.6
          | \d?\.\d+ [-+][1-3]\d\d (?!\w)           # Fortran drops the E before three digits.
          | (?: \d+\.\d* | \.\d+ | \d+(?!,\d) )     # A decimal comma must not read as a whole part.
            (?: [eEdD][-+]?\d+ )?                   # Fortran writes D.
        ) (?!\.?\d)
      | (?i: nan | inf(?:inity)? ) (?!\w)
    )
"""

_UNITS = {
    r"d|days?": 86400,
    r"h|hrs?|hours?": 3600,
    r"m|mins?|minutes?": 60,
    r"s|secs?|seconds?": 1,
    r"ms": 0.001,
}


def _amount(unit: str) -> str:
    return rf"\d+(?:\.\d+)? \ ? (?:{unit}) (?![^\W\d]|/)"


_ANY_AMOUNT = _amount("|".join(_UNITS))
_AMOUNTS_IN_ORDER = "".join(rf"(?: [ :]? {_amount(unit)} )?" for unit in _UNITS)
_CLOCK = r"""
    (?: \d+ (?: [-:] | \ days?,\ ) (?=\d+:\d+:\d) )?
    \d+ (?: :\d\d?:\d\d? | :[0-5]\d ) (?:\.\d+)? (?![.:]?\d)
"""
TIME = rf"{_CLOCK} | (?= {_ANY_AMOUNT} [ :]? {_ANY_AMOUNT} ) {_AMOUNTS_IN_ORDER} (?<=[a-z])"
# Fortran fills a field with asterisks when its number does not fit.
_NO_NUMBER = r"(?:null|None) (?!\w) | \*{2,}"

VALUE = rf"(?: {TIME} | {NUMBER} | {_NO_NUMBER} )"
"""What a metric may be. A step is only ever a `NUMBER`."""

WRAPPER = r"(?: (?: (?:\w+\.)? (?:[tT]ensor|[aA]rray|float\d*|int\d*|variable) ) \( )?"

_CELL = re.compile(
    rf"""
    {WRAPPER} \[? (?P<value>{VALUE}) \]?
    (?: (?:,\ .*)? \)                               # The end of tensor(0.3, device='cuda:0').
      | \s* (?: % | [^\W\d]+ (?:/\w+)? ) )?         # A unit.
    """,
    re.VERBOSE,
)
_SPELLINGS = re.compile(rf"(?P<time>{TIME}) | (?P<number>{NUMBER}) | {_NO_NUMBER}", re.VERBOSE)
_HALF_AN_EXPONENT = re.compile(r"(?<=\d)(?=[-+])")


def to_number(text: str) -> float | None:
    """The number that `text` spells, if it is a `VALUE`."""
    text = text.strip()
    if not (match := _SPELLINGS.fullmatch(text)):
        return None
    if match["number"]:
        return float(_HALF_AN_EXPONENT.sub("e", text.replace(",", "").lower().replace("d", "e")))
    return seconds_in(text) if match["time"] else math.nan


def in_cell(text: str) -> float | None:
    """The number that a cell of a table or a value in JSON holds, with at most a unit beside it."""
    try:
        return float(text)
    except ValueError:
        match = _CELL.fullmatch(text.strip())
        return to_number(match["value"]) if match else None


def seconds_in(text: str) -> float | None:
    """The length of a time such as ``0:12:31``, ``1m21.5s`` or ``2 h``, if `text` is one."""
    if re.fullmatch(_CLOCK, text, re.VERBOSE):
        parts = zip(re.findall(r"[\d.]+", text)[::-1], (1, 60, 3600, 86400), strict=False)
        return sum(float(number) * seconds for number, seconds in parts)
    if not re.fullmatch(rf"(?: [ :]? {_ANY_AMOUNT} )+", text, re.VERBOSE):
        return None
    return sum(
        float(number) * seconds
        for number, typed in re.findall(r"([\d.]+) ?([a-z]+)", text)
        for unit, seconds in _UNITS.items()
        if re.fullmatch(unit, typed)
    )
