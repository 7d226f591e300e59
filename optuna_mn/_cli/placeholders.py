"""A command line with placeholders, such as ``--lr {lr~loguniform(1e-5,1e-1)}``."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Sequence

from optuna.trial import BaseTrial

from optuna_mn._cli.distributions import HOW, KINDS, Choice, Range, make_distribution, split_items

BUILT_IN = ("trial", "ranks", "checkpoint_dir")


_NAME = r"[^\W\d][\w./-]*"
_KIND = "|".join(KINDS)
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
                raise _mistake(argument, f"a placeholder is malformed. {HOW}")
            if name := match["name"]:
                try:
                    items, position = split_items(argument, position)
                    self._define(name, make_distribution(match["kind"], items))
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
