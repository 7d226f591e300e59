"""Leaving out of a command, and of its templates, the parameters whose conditions are not met."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence

from optuna_mn._cli.run.space import SearchSpace
from optuna_mn._cli.run.syntax import Part, Slot, Source, names_in

_OPTION = re.compile(r"--?[^\W\d][\w.-]*")


def check_argument(source: Source, parts: Sequence[Part], space: SearchSpace) -> None:
    has_spaces = any(isinstance(part, str) and re.search(r"\s", part) for part in parts)
    if (name := _first_conditional(parts, space)) and (has_spaces or _is_mixed(parts, space)):
        raise _refusal(
            source.at(0),
            name,
            space,
            f"Without it the whole argument is left out, so give it its own: --{name}={{{name}}}.",
        )


def check_file(source: Source, parts: Sequence[Part], space: SearchSpace) -> None:
    lines = _lines(parts) if _first_conditional(parts, space) else ()
    for number, line in enumerate(lines, 1):
        if (name := _first_conditional(line, space)) and _is_mixed(line, space):
            fix = "Without it the whole line is left out, so give it a line of its own."
            raise _refusal(f"In line {number} of {source.file}", name, space, fix)


def check_option(source: Source, parts: Sequence[Part], space: SearchSpace) -> None:
    if name := _first_conditional(parts, space):
        raise _refusal(source.at(0), name, space, "This option needs a value in every trial.")


def kept_arguments(
    arguments: Sequence[Sequence[Part]], absent: Collection[str]
) -> Iterator[Sequence[Part]]:
    """An option goes with its value, as in ``--momentum {momentum}``."""
    for parts, following in zip(arguments, [*arguments[1:], []], strict=False):
        match parts, following:
            case [str(text)], ["", Slot(name), ""] if name in absent and _OPTION.fullmatch(text):
                continue
        if not any(name in absent for name in names_in(parts)):
            yield parts


def kept_lines(path: str, parts: Sequence[Part], absent: Collection[str]) -> Sequence[Part]:
    if not any(name in absent for name in names_in(parts)):
        return parts
    kept: list[Part] = []
    for line in _lines(parts):
        if not any(name in absent for name in names_in(line)):
            kept += line
        elif kept and path.lower().endswith(".json") and "," not in str(line[-1]):
            # JSON allows no comma after an object's last entry.
            kept[-1] = re.sub(r",(?=\s*\Z)", "", str(kept[-1]))
    return kept


def _lines(parts: Sequence[Part]) -> list[list[Part]]:
    """Each one ends in text."""
    lines: list[list[Part]] = [[]]
    for part in parts:
        first, *others = re.split(r"(?<=\n)", part) if isinstance(part, str) else [part]
        lines[-1].append(first)
        lines += [[each] for each in others]
    return lines


def _first_conditional(parts: Sequence[Part], space: SearchSpace) -> str | None:
    return next((name for name in names_in(parts) if name in space.conditions), None)


def _is_mixed(parts: Sequence[Part], space: SearchSpace) -> bool:
    """Whether one of its placeholders may have a value while another has none."""
    first, *others = (space.conditions.get(name) for name in names_in(parts))
    return any(each != first for each in others)


def _refusal(place: str, name: str, space: SearchSpace, fix: str) -> ValueError:
    return ValueError(f"{place}, {name} has a value only when {space.condition_of(name)}. {fix}")
