"""Lists of host names with ranges, such as ``gpu[07-09,12],cpu3``."""

from __future__ import annotations

import itertools
import math
import re

MOST_HOSTS = 100_000
_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_SPAN = re.compile(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", re.ASCII)


def split(text: str) -> list[str]:
    """The items of a list, which commas or spaces divide except inside brackets."""
    return re.findall(r"(?:\[[^\]]*\]|[^,\s])+", text)


def expand(text: str) -> list[str]:
    """Every name in a list, in its order. A range keeps the zeros that its first number has."""
    names: list[str] = []
    for item in split(text):
        # Plain text and the insides of brackets take turns.
        parts = re.split(r"\[([^\]]*)\]", item)
        choices = [
            _numbers(part, item) if index % 2 else [part] for index, part in enumerate(parts)
        ]
        check_count(len(names) + math.prod(map(len, choices)), item)
        for name in map("".join, itertools.product(*choices)):
            if not _NAME.fullmatch(name):
                raise ValueError(f"{item!r} is not a host's name or IPv4 address.")
            names.append(name)
    return names


def check_count(count: int, item: str) -> None:
    if count > MOST_HOSTS:
        raise ValueError(f"{item!r} takes the list past the limit of {MOST_HOSTS:,} hosts.")


def _numbers(spans: str, item: str) -> list[str]:
    numbers: list[str] = []
    for span in spans.split(","):
        match = _SPAN.fullmatch(span)
        if match is None or int(match[1]) > (last := int(match[2] or match[1])):
            raise ValueError(
                f"[{spans}] in {item!r} must hold numbers or rising ranges, as in node[01-04,07]."
            )
        check_count(len(numbers) + last - int(match[1]) + 1, item)
        numbers += (str(number).zfill(len(match[1])) for number in range(int(match[1]), last + 1))
    return numbers
