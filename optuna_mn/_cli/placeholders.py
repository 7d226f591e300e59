"""A command line with placeholders, such as ``--lr {lr~loguniform(1e-5,1e-1)}``."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from optuna.trial import BaseTrial

from optuna_mn._cluster.command.arguments import to_text

BUILT_IN = ("trial", "ranks", "checkpoint_dir")
_KINDS = ("uniform", "loguniform", "int", "logint", "choice")

_NAME = r"[^\W\d][\w./-]*"
_KIND = "|".join(_KINDS)
_PLACEHOLDER = re.compile(
    rf"""
      \{{\{{ {_NAME} \}}\}} | \$\{{ {_NAME} \}}             # Another program's: stays as typed.
    | \{{ (?P<use>{_NAME}) \}}
    | \{{ \s* (?P<name>{_NAME}) \s*~\s* (?P<kind>\w+) \s* \(
    | (?P<malformed> (?<!\$)\{{ \s* [\w./-]* \s* ~(?!/)
                   | \{{ (?: \s*{_NAME}\s*[:=] )? \s* (?:{_KIND}) \(
                   | ~ (?:{_KIND}) \( )
    """,
    re.VERBOSE,
)
_TOKEN = re.compile(r"""(?<![^\s,(\[{:])(?:"[^"]*"|'[^']*')|.""", re.DOTALL)
_HOW = (
    "Write {name~uniform(a,b)}, {name~loguniform(a,b)}, {name~int(a,b)}, {name~logint(a,b)} or "
    "{name~choice(a,b,c)}, in single quotes."
)


@dataclasses.dataclass(frozen=True)
class Range:
    kind: str
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.kind}({self.low}, {self.high})"

    @property
    def fixed_part(self) -> str:
        """What Optuna does not let change within a study."""
        return f"{self.kind}(...)"

    def suggest(self, trial: BaseTrial, name: str) -> str:
        log = self.kind.startswith("log")
        if self.kind.endswith("int"):
            return str(trial.suggest_int(name, int(self.low), int(self.high), log=log))
        return to_text(trial.suggest_float(name, self.low, self.high, log=log))


@dataclasses.dataclass(frozen=True)
class Choice:
    texts: tuple[str, ...]

    def __str__(self) -> str:
        return f"choice({', '.join(self.texts)})"

    @property
    def fixed_part(self) -> str:
        return str(self)

    def suggest(self, trial: BaseTrial, name: str) -> str:
        """The study holds numbers as numbers, and the program gets each choice as it was typed."""
        numbers = [_number(text) for text in self.texts]
        are_numbers = None not in numbers and len(set(numbers)) == len(numbers)
        choices: Sequence[Any] = numbers if are_numbers else self.texts
        return self.texts[choices.index(trial.suggest_categorical(name, choices))]


@dataclasses.dataclass(frozen=True)
class _Slot:
    """The place of a value in an argument."""

    name: str


class Template:
    """Arguments with placeholders. A mistake in them raises `ValueError`, quoting the argument."""

    def __init__(self, arguments: Sequence[str], size: str = "1") -> None:
        """`size` is the number of a trial's ranks, or one placeholder for it."""
        self.space: dict[str, Range | Choice] = {}
        self._size = [part for part in self._parse(size) if part != ""]
        self._arguments = [self._parse(argument) for argument in arguments]
        for argument, parts in zip(arguments, self._arguments, strict=True):
            for part in parts:
                if isinstance(part, _Slot) and part.name not in (*self.space, *BUILT_IN):
                    raise _mistake(argument, _undefined(part.name, self.space))
        if not all(text.isdecimal() and int(text) for text in self._possible_sizes()):
            example = "4 or '{gpus~choice(1,2,4)}'"
            raise _mistake(size, f"--ranks-per-trial needs whole numbers above 0, as in {example}.")

    @property
    def fixed_size(self) -> int | None:
        return int(self._size[0]) if isinstance(self._size[0], str) else None

    @property
    def smallest_size(self) -> int:
        return min(map(int, self._possible_sizes()))

    def size(self, trial: BaseTrial) -> int:
        [part] = self._size
        return int(
            part if isinstance(part, str) else self.space[part.name].suggest(trial, part.name)
        )

    def uses(self, name: str) -> bool:
        return any(_Slot(name) in parts for parts in self._arguments)

    def fill(self, trial: BaseTrial, built_in: Callable[[str], object]) -> list[str]:
        """The arguments for `trial`. `built_in` gives the value of a name in `BUILT_IN`."""
        values = {name: each.suggest(trial, name) for name, each in self.space.items()}
        return self._join(
            values | {name: str(built_in(name)) for name in BUILT_IN if self.uses(name)}
        )

    def without_ranges(self) -> list[str]:
        """The same for two templates whose trials can share a study."""
        texts = {name: f"{{{name}~{each.fixed_part}}}" for name, each in self.space.items()}
        return self._join(texts | {name: f"{{{name}}}" for name in BUILT_IN})

    def _possible_sizes(self) -> Sequence[str]:
        match self._size:
            case [str(text)]:
                return [text]
            case [_Slot(name)] if name in self.space:
                each = self.space[name]
                if isinstance(each, Choice):
                    return each.texts
                return [str(each.low) if each.kind.endswith("int") else each.kind]
        return [""]

    def _join(self, values: dict[str, str]) -> list[str]:
        return [
            "".join(values[part.name] if isinstance(part, _Slot) else part for part in parts)
            for parts in self._arguments
        ]

    def _parse(self, argument: str) -> list[str | _Slot]:
        parts: list[str | _Slot] = []
        position = 0
        while match := _PLACEHOLDER.search(argument, position):
            parts.append(argument[position : match.start()])
            position = match.end()
            if match["malformed"]:
                raise _mistake(argument, f"a placeholder is malformed. {_HOW}")
            if name := match["name"]:
                try:
                    items, position = _split_items(argument, position)
                    self._define(name, _distribution(match["kind"], items))
                except ValueError as error:
                    raise _mistake(argument, str(error)) from None
            name = name or match["use"]
            parts.append(_Slot(name) if name else match[0])
        return [*parts, argument[position:]]

    def _define(self, name: str, distribution: Range | Choice) -> None:
        if name in BUILT_IN:
            raise ValueError(f"{{{name}}} is built in. Give the parameter another name.")
        if (first := self.space.setdefault(name, distribution)) != distribution:
            raise ValueError(
                f"{name} is {distribution}, but it was already {first}. Write {{{name}}} to use "
                "the same value again, or choose another name."
            )


def _mistake(argument: str, problem: str) -> ValueError:
    return ValueError(f"In the argument '{argument}', {problem}")


def _undefined(name: str, space: dict[str, Range | Choice]) -> str:
    known = ", ".join(f"{{{each}}}" for each in (*space, *BUILT_IN))
    return (
        f"nothing defines {{{name}}}. Use one of {known}, or define it: {{{name}~uniform(0,1)}}. "
        f"If it is a Python format for your program, write {{{name}:}}, which stays as typed."
    )


def _split_items(argument: str, start: int) -> tuple[list[str], int]:
    """Read ``a,b)}`` from `start`: the items, and its end. Quotes and brackets hold commas."""
    items, depth = [""], 0
    for token in _TOKEN.finditer(argument, start):
        text = token[0]
        if depth == 0 and text == ")":
            if closing := re.compile(r"\s*\}").match(argument, token.end()):
                return [item.strip() for item in items], closing.end()
            break
        depth += (text in ("(", "[", "{")) - (text in (")", "]", "}"))
        if depth == 0 and text == ",":
            items.append("")
        else:
            items[-1] += text
    raise ValueError(f"a placeholder does not end in ')}}'. {_HOW}")


def _distribution(kind: str, items: list[str]) -> Range | Choice:
    if kind not in _KINDS:
        raise ValueError(f"there is no distribution named {kind}. {_HOW}")
    if kind == "choice":
        if "" in items:
            raise ValueError('a choice is missing. Write choice(a,b,c), and "" for empty text.')
        texts = tuple(re.sub(r"""(?s)\A(["'])(.*)\1\Z""", r"\2", item) for item in items)
        if len(set(texts)) < len(texts):
            raise ValueError("a choice is listed twice. List each one once.")
        return Choice(texts)
    bounds = [number for item in items if (number := _number(item)) is not None]
    if len(items) != 2 or len(bounds) != 2:
        raise ValueError(f"{kind} takes two finite numbers. Write {kind}(low,high).")
    if kind.endswith("int"):
        if any(bound != int(bound) for bound in bounds):
            raise ValueError(f"{kind} takes whole numbers. For others, use uniform or loguniform.")
        bounds = [int(bound) for bound in bounds]
    low, high = bounds
    if low > high:
        raise ValueError(f"low is above high. Write {kind}({items[1]},{items[0]}).")
    if kind.startswith("log") and low <= 0:
        plain = kind.removeprefix("log")
        raise ValueError(f"{items[0]} has no logarithm. Start {kind} above 0, or use {plain}.")
    return Range(kind, low, high)


def _number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    if not math.isfinite(number):
        return None
    return int(text) if re.fullmatch(r"[-+]?\d+", text) else number
