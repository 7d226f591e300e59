"""What a placeholder looks like, where one stands, and the parts that a text is parsed into."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Sequence

from optuna_mn._cli.run.distributions import KINDS

FOLDER = "checkpoint_dir"
BUILT_IN = ("trial", "ranks", FOLDER, "seed")
"""A parameter may be named seed too, and then takes its place."""

RESUMED = "resumed()"
"""The name under which a template asks whether its trial resumes. No parameter can have it."""

INPUTS = "inputs()"
"""Likewise, the name under which it asks for the folder of the files that it fills."""

_NAME = r"[^\W\d][\w./-]*"
_TERM = r"[\s(]* -?[\w.]+ (?:\(\s*[\w.]+)? [\s)]*"
_KIND = "|".join(KINDS)
PLACEHOLDER = re.compile(
    rf"""
      \{{\{{ {_NAME} \}}\}} | \$\{{ {_NAME} \}}             # Another program's: stays as typed.
    | \{{ (?P<use>{_NAME}) \}}
    | \{{ \s* (?P<name>{_NAME}) \s*~\s* (?P<kind>[\w-]+) \s* \(
    | \{{ \s* (?P<resumed>resumed) \s* \(
    | (?<![${{]) \{{ (?P<formatted>{_NAME}) : (?P<format>[^\s{{}}()~]+) \}}
    | (?<![${{]) \{{ (?P<sum> {_TERM} (?: (?:\*\*|//|[-+*/%^]) {_TERM} )+ ) \}}
    | (?P<malformed> (?<!\$)\{{ \s* [\w./-]* \s* ~(?!/)
                   | \{{ (?: \s*{_NAME}\s*[:=] )? \s* (?:{_KIND}) \(
                   | ~ (?:{_KIND}) \( )
    """,
    re.VERBOSE,
)


@dataclasses.dataclass(frozen=True)
class Source:
    """An argument, or the text of a file."""

    text: str
    file: str | None = None

    def at(self, position: int) -> str:
        if self.file is None:
            return f"In the argument '{self.text}'"
        line = self.text.count("\n", 0, position) + 1
        return f"In line {line} of {self.file}"


@dataclasses.dataclass(frozen=True)
class Slot:
    """The place of a value."""

    name: str
    format: str = ""


@dataclasses.dataclass(frozen=True)
class IfResumed:
    parts: Sequence[Part]


@dataclasses.dataclass(frozen=True)
class Macro:
    """It passes all the parameters of a sweep file."""

    name: str


@dataclasses.dataclass(frozen=True)
class Variable:
    """The place of an environment variable's value."""

    name: str

    def __str__(self) -> str:
        return f"${{envvar:{self.name}}}"


class Verbatim(str):
    """An argument from a sweep file, whose braces are its program's own."""


Part = str | Slot | IfResumed | Macro | Variable


def names_in(parts: Sequence[Part]) -> Iterator[str]:
    for part in parts:
        if isinstance(part, IfResumed):
            yield RESUMED
            yield from names_in(part.parts)
        elif isinstance(part, Slot):
            yield part.name
