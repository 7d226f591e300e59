"""A command line with placeholders, such as ``--lr {lr~loguniform(1e-5,1e-1)}``."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from optuna.trial import BaseTrial

from optuna_mn._cli.run import distributions
from optuna_mn._cli.run.distributions import HOW, KINDS, Choice, Distribution, Flag

BUILT_IN = ("trial", "ranks", "checkpoint_dir")
RESUMED = "resumed()"
"""The name under which a template asks whether its trial resumes. No parameter can have it."""

_NAME = r"[^\W\d][\w./-]*"
_KIND = "|".join(KINDS)
_PLACEHOLDER = re.compile(
    rf"""
      \{{\{{ {_NAME} \}}\}} | \$\{{ {_NAME} \}}             # Another program's: stays as typed.
    | \{{ (?P<use>{_NAME}) \}}
    | \{{ \s* (?P<name>{_NAME}) \s*~\s* (?P<kind>[\w-]+) \s* \(
    | \{{ \s* (?P<resumed>resumed) \s* \(
    | (?<![${{]) \{{ (?P<formatted>{_NAME}) : (?P<format>[^\s{{}}()~]+) \}}
    | (?P<malformed> (?<!\$)\{{ \s* [\w./-]* \s* ~(?!/)
                   | \{{ (?: \s*{_NAME}\s*[:=] )? \s* (?:{_KIND}) \(
                   | ~ (?:{_KIND}) \( )
    """,
    re.VERBOSE,
)
_NUMBER_FORMAT = re.compile(r"(?:.?[<>=^])?[-+]?#?\d{0,3}[dxXob]?")
_MOST_WARNINGS = 20


@dataclasses.dataclass(frozen=True)
class _Slot:
    """The place of a value."""

    name: str
    format: str = ""


@dataclasses.dataclass(frozen=True)
class _IfResumed:
    parts: Sequence[_Part]


_Part = str | _Slot | _IfResumed


@dataclasses.dataclass(frozen=True)
class _Source:
    """An argument, or the text of a file."""

    text: str
    file: str | None = None

    def at(self, position: int) -> str:
        if self.file is None:
            return f"In the argument '{self.text}'"
        line = self.text.count("\n", 0, position) + 1
        return f"In line {line} of {self.file}"


@dataclasses.dataclass(frozen=True)
class Filled:
    arguments: list[str]
    paths: dict[str, str]
    files: dict[str, str]


class Template:
    """A mistake in it raises `ValueError`, which says where it is.

    Args:
        size: The number of a trial's ranks, or one placeholder for it.
        paths: The values of other options that may hold placeholders.
        files: The text of each file that is to be filled in.
    """

    def __init__(
        self,
        arguments: Sequence[str],
        size: str = "1",
        paths: Mapping[str, str] | None = None,
        files: Mapping[str, str] | None = None,
    ) -> None:
        self.space: dict[str, Distribution] = {}
        self.warnings: list[str] = []
        """What is passed on as it was typed, though the user probably meant something else."""
        self._mentions: dict[str, tuple[_Source, re.Match[str]]] = {}
        """Where each name in braces is first used, in an argument if it is in any."""
        self._size = [part for part in self._parse(_Source(size)) if part != ""]
        self._arguments = [self._parse(_Source(argument)) for argument in arguments]
        self._paths = {key: self._parse(_Source(text)) for key, text in (paths or {}).items()}
        self._files = {key: self._parse(_Source(text, key)) for key, text in (files or {}).items()}
        self._check_mentions()
        if not all(text.isdecimal() and int(text) for text in self._possible_sizes()):
            raise ValueError(
                f"{_Source(size).at(0)}, --ranks-per-trial needs whole numbers above 0, as in 4 or "
                "'{gpus~choice(1,2,4)}'."
            )

    @property
    def fixed_size(self) -> int | None:
        return int(self._size[0]) if isinstance(self._size[0], str) else None

    @property
    def smallest_size(self) -> int:
        return min(map(int, self._possible_sizes()))

    def size(self, trial: BaseTrial) -> int:
        [part] = self._size
        if isinstance(part, _Slot):
            return int(self.space[part.name].suggest(trial, part.name))
        return int(str(part))

    def uses(self, name: str, *, in_files: bool = True) -> bool:
        texts = [
            *self._arguments,
            *self._paths.values(),
            *(self._files.values() if in_files else ()),
        ]
        return any(name in _names_in(parts) for parts in texts)

    def varies(self, path: str) -> bool:
        return any(_names_in(self._paths.get(path, [])))

    def fill(self, trial: BaseTrial, built_in: Callable[[str], object]) -> Filled:
        """`built_in` gives the value of `RESUMED`, or of a name in `BUILT_IN`."""
        values: dict[str, object] = {n: each.suggest(trial, n) for n, each in self.space.items()}
        values |= {name: built_in(name) for name in (*BUILT_IN, RESUMED) if self.uses(name)}

        def text_of(part: _Part) -> str:
            if isinstance(part, _IfResumed):
                return "".join(map(text_of, part.parts)) if values[RESUMED] else ""
            if isinstance(part, _Slot):
                return format(values.get(part.name, f"{{{part.name}}}"), part.format)
            return part

        return self._join(text_of)

    def without_ranges(self) -> Filled:
        """The same for two templates whose trials can share a study."""

        def text_of(part: _Part) -> str:
            if isinstance(part, _IfResumed):
                return f"{{resumed({''.join(map(text_of, part.parts))})}}"
            if isinstance(part, _Slot) and part.name in self.space:
                return f"{{{part.name}~{self.space[part.name].fixed_part}}}"
            if isinstance(part, _Slot):
                return f"{{{part.name}{':' * bool(part.format)}{part.format}}}"
            return part

        return self._join(text_of)

    def _join(self, text_of: Callable[[_Part], str]) -> Filled:
        texts = ["".join(map(text_of, parts)) for parts in self._arguments]
        pairs = zip(texts, self._arguments, strict=True)
        return Filled(
            [text for text, parts in pairs if text or not any(map(self._is_optional, parts))],
            {key: "".join(map(text_of, parts)) for key, parts in self._paths.items()},
            {key: "".join(map(text_of, parts)) for key, parts in self._files.items()},
        )

    def _is_optional(self, part: _Part) -> bool:
        is_flag = isinstance(part, _Slot) and isinstance(self.space.get(part.name), Flag)
        return is_flag or isinstance(part, _IfResumed)

    def _possible_sizes(self) -> Sequence[str]:
        match self._size:
            case [str(text)]:
                return [text]
            case [_Slot(name)]:
                match self.space.get(name):
                    case Choice(texts):
                        return texts
                    case distributions.Range(kind, low) if kind.endswith("int"):
                        return [str(low)]
        return [""]

    def _parse(self, source: _Source) -> list[_Part]:
        parts: list[_Part] = []
        position = 0
        while match := _PLACEHOLDER.search(source.text, position):
            parts.append(source.text[position : match.start()])
            try:
                part, position = self._parse_one(source, match)
            except ValueError as error:
                raise ValueError(f"{source.at(match.start())}, {error}") from None
            parts.append(part)
        return [*parts, source.text[position:]]

    def _parse_one(self, source: _Source, match: re.Match[str]) -> tuple[_Part, int]:
        """The placeholder that starts with `match`, and where it ends."""
        if match["name"] or match["resumed"]:
            items, end = distributions.split_items(source.text, match.end())
            if match["resumed"]:
                text = distributions.one_argument("resumed", items)
                self._check_one_argument(source, match, text)
                return _IfResumed(self._parse(_Source(text))), end
            self._define(match["name"], distributions.make_distribution(match["kind"], items))
            self._check_spelling(source, match, items, end)
            return _Slot(match["name"]), end
        if match["malformed"]:
            # A file may be a program, in which {int(x)} is no mistake.
            if source.file is None or "~" in match[0]:
                raise ValueError(f"a placeholder is malformed. {HOW}")
            self._warn(
                source, match, f"{match[0]}...)}} is no placeholder, and stays as typed. {HOW}"
            )
        elif match["formatted"] == "trial" and _NUMBER_FORMAT.fullmatch(match["format"]):
            return _Slot("trial", match["format"]), match.end()
        elif match["use"] or match["formatted"]:
            self._mentions.setdefault(match[0], (source, match))
        return _Slot(match["use"]) if match["use"] else match[0], match.end()

    def _define(self, name: str, distribution: Distribution) -> None:
        if name in BUILT_IN:
            raise ValueError(f"{{{name}}} is built in. Give the parameter another name.")
        if (first := self.space.setdefault(name, distribution)) != distribution:
            raise ValueError(
                f"{name} is {distribution}, but it was already {first}. Write {{{name}}} to use "
                "the same value again, or choose another name."
            )

    def _check_mentions(self) -> None:
        known = (*self.space, *BUILT_IN)
        listed = ", ".join(f"{{{each}}}" for each in known)
        for typed, (source, match) in self._mentions.items():
            if (name := match["formatted"]) in known:
                advice = "Only {trial} takes a format, such as {trial:03d}."
                self._warn(source, match, f"{typed} stays as typed. Write {{{name}}}. {advice}")
            elif (name := match["use"]) and name not in known and source.file:
                self._warn(source, match, f"{typed} stays as typed, since it is none of {listed}.")
            elif name and name not in known:
                raise ValueError(
                    f"{source.at(0)}, nothing defines {typed}. Use one of {listed}, or define it: "
                    f"{{{name}~uniform(0,1)}}. If it is a Python format for your program, write "
                    f"{{{name}:}}, which stays as typed."
                )

    def _check_spelling(
        self, source: _Source, match: re.Match[str], items: list[str], end: int
    ) -> None:
        name = match["name"]
        match self.space[name]:
            case Flag(text):
                texts: Sequence[str] = [text]
                self._check_one_argument(source, match, text)
            case Choice(texts):
                if meant := distributions.meant_choices(items):
                    right = f"{{{name}~choice({','.join(meant)})}}"
                    self._warn(
                        source, match, f"{name} has only one choice. For several, write {right}."
                    )
                if "" in texts and (match.start(), end) == (0, len(source.text)):
                    right = f"{{{name}~flag({max(texts) or '--option'})}}"
                    problem = "the empty choice is passed as an empty argument"
                    self._warn(
                        source, match, f"{problem}. To leave the argument out, write {right}."
                    )
            case _:
                return
        inside = (each for text in texts for each in _PLACEHOLDER.finditer(text))
        if any(each["use"] or each["name"] or each["formatted"] == "trial" for each in inside):
            advice = f"Write it beside the other, as in {{{name}~choice(a,b)}}-{{trial}}."
            self._warn(source, match, f"a placeholder inside another stays as typed. {advice}")

    def _check_one_argument(self, source: _Source, match: re.Match[str], text: str) -> None:
        is_whole = source.file is None and match.start() == 0
        if is_whole and (words := re.match(r"(-[\w-]+) +(.*)", text)):
            advice = f"Write {words[1]}={words[2]}, or a placeholder for each word."
            self._warn(source, match, f"'{text}' is passed as one argument. {advice}")

    def _warn(self, source: _Source, match: re.Match[str], problem: str) -> None:
        if len(self.warnings) < _MOST_WARNINGS:
            self.warnings.append(f"{source.at(match.start())}, {problem}")


def _names_in(parts: Sequence[_Part]) -> Iterator[str]:
    for part in parts:
        if isinstance(part, _IfResumed):
            yield RESUMED
            yield from _names_in(part.parts)
        elif isinstance(part, _Slot):
            yield part.name
