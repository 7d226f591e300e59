"""The unit beside a number. A time is read in seconds, and any other unit is only noted."""

from __future__ import annotations

import decimal
import functools
import re
from typing import NamedTuple

from optuna_mn._metrics import Reading

SECONDS = {
    r"h|hrs?|hours?": "3600",
    r"m|mins?|minutes?": "60",
    r"s|secs?|seconds?": "1",
    r"ms|msecs?|milliseconds?": "1e-3",
    r"[uµμ]s|usecs?|microseconds?": "1e-6",
    r"ns|nsecs?|nanoseconds?": "1e-9",
}
_MULTIPLES = ("%", "k", "K", "M", "G", "T", "B")
_OF_TIME = "|".join(SECONDS)
_KNOWN = rf"""
    {_OF_TIME} | (?i: seconds? | secs? | minutes? | hours? | days? | bytes ) | [dkKMGTB]
    | [nuµμmckKMGTP]?i? (?: [BbgmJVW] | bps | bits? | Hz | Wh | eV | Pa | cal | (?i:flops?|ops) )
"""
# After a space, most words are remarks or other metrics' names, so only known units count there.
_AFTER_NUMBER = re.compile(
    rf"""
    (?: \ ? (?P<percent>%)
      | (?P<space>\ )? (?P<unit> [^\W\d_]+/[^\W\d_]+ | {_KNOWN} | (?(space)(?!)|[^\W\d_]{{1,4}}) )
        (?![\w/'-]) (?P<number> \s*[=:]\s*\S | \s+[-+]?\.?\d )? )
    """,
    re.VERBOSE,
)


class Quantity(NamedTuple):
    value: float
    unit: str = ""
    is_scaled: bool = False


def after_number(value: float, line: str, end: int) -> tuple[Quantity, int]:
    """The quantity whose number ends at `end`, and where its unit ends."""
    if not (match := _AFTER_NUMBER.match(line, end)):
        return Quantity(value), end
    if match["percent"]:
        return Quantity(value, "%"), match.end()
    unit = match["unit"]
    if match["space"] and match["number"]:
        # As in "loss 0.5 min 0.3", it may be the next number's name.
        return Quantity(value, "" if "/" in unit else unit), end
    return with_unit(value, unit, is_spaced=bool(match["space"])), match.end("unit")


def with_unit(value: float, unit: str, *, is_spaced: bool) -> Quantity:
    head, slash, per = unit.partition("/")
    # Metres are written "5 m" and "5m/s", and minutes "5m".
    if (head == "m" and (is_spaced or per)) or not (seconds := _seconds_in(head)):
        return Quantity(value, unit)
    return Quantity(float(decimal.Decimal(repr(value)) * seconds), f"s{slash}{per}", seconds != 1)


@functools.lru_cache(64)
def _seconds_in(unit: str) -> decimal.Decimal | None:
    unit = unit.lower() if len(unit) > 2 else unit
    fitting = (each for names, each in SECONDS.items() if re.fullmatch(names, unit))
    return next(map(decimal.Decimal, fitting), None)


def is_telling(reading: Reading) -> bool:
    """Zero, infinity and ``nan`` are the same in every unit, and are often printed with none."""
    return 0 < abs(reading.value) < float("inf")


def differ(one: Reading, other: Reading) -> bool:
    """Whether the two numbers cannot be compared, as 950 MB and 1.2 GB, or 950 and 1.2k."""
    if one.unit == other.unit or not (is_telling(one) and is_telling(other)):
        return False
    if one.unit and other.unit:
        return True
    return one.is_scaled or other.is_scaled or (one.unit or other.unit) in _MULTIPLES
