"""The ways in which programs spell a number. The patterns here are for `re.VERBOSE`."""

from __future__ import annotations

import decimal
import math
import re

from optuna_mn._metrics import units
from optuna_mn._metrics.units import Quantity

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

_UNITS = {r"d|days?": "86400"} | units.SECONDS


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
      | (?P<space>\s*) (?P<unit> % | [^\W\d]+ (?:/\w+)? ) )?
    """,
    re.VERBOSE,
)
_SPELLINGS = re.compile(rf"(?P<time>{TIME}) | (?P<number>{NUMBER}) | {_NO_NUMBER}", re.VERBOSE)
_HALF_AN_EXPONENT = re.compile(r"(?<=\d)(?=[-+])")
_DIGITS = re.compile(r"[-+]?((?:\d{1,99}\.?\d{0,99}|\.\d{1,99})(?:[eEdD][-+]?\d{1,3})?)\D*")


def to_quantity(text: str) -> Quantity:
    """What `text` spells, which is a `VALUE`."""
    try:
        return Quantity(float(text))
    except ValueError:
        match = _SPELLINGS.fullmatch(text)
    if match and match["number"]:
        plain = text.replace(",", "").lower().replace("d", "e")
        return Quantity(float(plain if "e" in plain else _HALF_AN_EXPONENT.sub("e", plain)))
    seconds = seconds_in(text)
    return Quantity(math.nan) if seconds is None else Quantity(seconds, "s")


def in_cell(text: str) -> Quantity | None:
    """What a cell of a table or a value in JSON holds, if that is a number and at most a unit."""
    try:
        return Quantity(float(text))
    except ValueError:
        match = _CELL.fullmatch(text.strip())
    if not match:
        return None
    quantity = to_quantity(match["value"])
    if not match["unit"] or quantity.unit:
        return quantity
    return units.with_unit(quantity.value, match["unit"], is_spaced=bool(match["space"]))


def digits_in(text: str) -> decimal.DecimalTuple | None:
    """The digits that a number shows, unless it is a time in several units, or has none."""
    match = _DIGITS.fullmatch(text.replace(",", ""))
    return match and decimal.Decimal(match[1].lower().replace("d", "e")).as_tuple()


def seconds_in(text: str) -> float | None:
    """The length of a time such as ``0:12:31``, ``1m21.5s`` or ``2 h``, if `text` is one."""
    if re.fullmatch(_CLOCK, text, re.VERBOSE):
        parts = zip(re.findall(r"[\d.]+", text)[::-1], (1, 60, 3600, 86400), strict=False)
        return sum(float(number) * seconds for number, seconds in parts)
    if not re.fullmatch(rf"(?: [ :]? {_ANY_AMOUNT} )+", text, re.VERBOSE):
        return None
    amounts = (
        decimal.Decimal(number) * decimal.Decimal(seconds)
        for number, typed in re.findall(r"([\d.]+) ?([^\W\d]+)", text)
        for unit, seconds in _UNITS.items()
        if re.fullmatch(unit, typed)
    )
    return float(sum(amounts))
