"""Reading hosts and their slots from a mapping, from text, or from a host file."""

from __future__ import annotations

import collections
import os
import re
from collections.abc import Iterable, Iterator, Mapping

from optuna_mn import _host_names
from optuna_mn._options import check_number

_LONGEST_FILE = 50_000_000
# These are the spellings of MPICH, of Open MPI and DeepSpeed, and of a plain table.
_LINE = re.compile(
    r"(?P<names>(?:\[[^\]]*\]|[^\s:,[])+)"
    r"(?:(?:\s*:|\s)\s*(?:slots\s*=\s*)?(?P<slots>0*[1-9]\d*))?"
    r"(?:\s+max[-_]slots\s*=\s*\d+)?",
    re.ASCII | re.IGNORECASE,
)


def read(hosts: object) -> dict[str, int]:
    """The argument `hosts`, in any of its forms."""
    if isinstance(hosts, Mapping) and hosts:
        return _each_once(hosts.items())
    if not isinstance(hosts, str | os.PathLike):
        raise TypeError(
            "`hosts` must give each host's slots, as in {'node1': 8, 'node2': 8} or "
            f"'node[1-2]:8', or be the path of a host file, not {hosts!r}."
        )
    path = os.path.expanduser(hosts)
    if isinstance(hosts, os.PathLike) or os.path.exists(path):
        return of_file(path)
    return _each_once(_items_of_text(hosts))


def of_file(path: str) -> dict[str, int]:
    return of_lines(lines_of(path), f"the host file {path}")


def of_lines(lines: Iterable[tuple[int, str]], source: str) -> dict[str, int]:
    """A name alone is one slot, and the slots of a name that is repeated add up."""
    slots: collections.Counter[str] = collections.Counter()
    for number, line in lines:
        match = _LINE.fullmatch(line)
        try:
            if match is None:
                raise ValueError(f"{line[:80]!r} is not a host and its slots.")
            for name in _host_names.expand(match["names"]):
                slots[name] += int(match["slots"] or 1)
            _host_names.check_count(len(slots), match["names"])
        except ValueError as error:
            raise ValueError(
                f"Line {number} of {source}: {error} Write one host on each line, as "
                "in `node1:8` or `node1 slots=8`."
            ) from None
    return dict(slots)


def lines_of(path: str) -> list[tuple[int, str]]:
    """A host file's lines with their numbers, less comments and empty lines."""
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            text = file.read(_LONGEST_FILE + 1)
    except OSError as error:
        raise type(error)(f"The host file {path} cannot be read: {error.strerror}.") from None
    if len(text) > _LONGEST_FILE:
        raise ValueError(f"The host file {path} is past the limit of {_LONGEST_FILE:,} characters.")
    bare = (line.partition("#")[0].strip() for line in text.split("\n"))
    if lines := [(number, line) for number, line in enumerate(bare, 1) if line]:
        return lines
    raise ValueError(f"The host file {path} names no host.")


def _items_of_text(text: str) -> Iterator[tuple[str, int]]:
    for item in _host_names.split(re.sub(r"\s*:\s*", ":", text)) or [text]:
        names, _, slots = item.rpartition(":")
        if not (names and slots.isdecimal()):
            raise ValueError(
                f"{item!r} in `hosts` is neither a file that exists nor a host with its slots, as "
                "in node1:8,node2:8 or node[01-04]:8."
            )
        yield names, int(slots)


def _each_once(items: Iterable[tuple[object, int]]) -> dict[str, int]:
    slots: dict[str, int] = {}
    for names, count in items:
        if not (isinstance(names, str) and (expanded := _host_names.expand(names))):
            raise ValueError(f"{names!r} in `hosts` is not a host's name or IPv4 address.")
        check_number(f"hosts[{names!r}]", count, whole=True, above_zero=True, optional=False)
        for name in expanded:
            if name in slots:
                raise ValueError(f"{name} is in `hosts` twice. Each item must name a new host.")
            slots[name] = int(count)
        _host_names.check_count(len(slots), names)
    return slots
