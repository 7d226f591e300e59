"""What a placeholder looks like, and where one stands."""

from __future__ import annotations

import dataclasses
import re

from optuna_mn._cli.run.distributions import KINDS

BUILT_IN = ("trial", "ranks", "checkpoint_dir", "seed")
"""A parameter may be named seed too, and then takes its place."""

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
