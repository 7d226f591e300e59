"""A command line with placeholders, such as ``--lr {lr~loguniform(1e-5,1e-1)}``."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence

from optuna.trial import BaseTrial

from optuna_mn._cli.run import distributions, inactive, macros
from optuna_mn._cli.run.distributions import (
    HOW,
    Arguments,
    Choice,
    Distribution,
    Flag,
    Values,
    as_text,
    in_brackets,
)
from optuna_mn._cli.run.slips import Slips
from optuna_mn._cli.run.space import SearchSpace
from optuna_mn._cli.run.syntax import (
    BUILT_IN,
    FOLDER,
    INPUTS,
    PLACEHOLDER,
    RESUMED,
    IfResumed,
    Macro,
    Part,
    Slot,
    Source,
    Variable,
    names_in,
)
from optuna_mn._cluster.command.arguments import to_text

_JSON_FILE = Macro("args_json_file")
_NUMBER_FORMAT = re.compile(r"(?:.?[<>=^])?[-+]?#?\d{0,3}[dxXob]?")
_EXPONENT = re.compile(r"[-+]?[\d.]+[eE][-+]?\d+")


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
        swept: The parameters of a sweep file. With them, the arguments may hold its macros.
    """

    def __init__(
        self,
        arguments: Sequence[str],
        size: str = "1",
        paths: Mapping[str, str] | None = None,
        files: Mapping[str, str] | None = None,
        swept: SearchSpace | None = None,
    ) -> None:
        self.space = SearchSpace() if swept is None else swept
        self._slips = Slips(self.space)
        self.warnings = self._slips.warnings
        """What is passed on as it was typed, though the user probably meant something else."""
        self._parsed: list[tuple[Source, list[Part]]] = []
        self._has_macros = swept is not None
        self._size = [part for part in self._parse_option(size) if part != ""]
        self._arguments = list(map(self._parse_argument, arguments))
        self._paths = {key: self._parse_option(text) for key, text in (paths or {}).items()}
        self._files = {key: self._parse_file(key, text) for key, text in (files or {}).items()}
        self._slips.check_names()
        self._check_lists()
        self._check_built_in()
        if not all(text.isdecimal() and int(text) for text in self._possible_sizes()):
            raise ValueError(
                f"{Source(size).at(0)}, --ranks-per-trial needs whole numbers above 0, as in 4 or "
                "'{gpus~choice(1,2,4)}'."
            )

    @property
    def fixed_size(self) -> int | None:
        return int(self._size[0]) if isinstance(self._size[0], str) else None

    @property
    def smallest_size(self) -> int:
        return min(map(int, self._possible_sizes()))

    @property
    def needs_a_folder(self) -> bool:
        return self.uses(FOLDER) or [_JSON_FILE] in self._arguments

    @property
    def variables(self) -> list[str]:
        return [p.name for parts in self._arguments for p in parts if isinstance(p, Variable)]

    def size(self, trial: BaseTrial) -> int:
        [part] = self._size
        if isinstance(part, Slot):
            return int(self.space[part.name].suggest(trial, part.name))
        return int(str(part))

    def uses(self, name: str, *, in_files: bool = True) -> bool:
        texts = [
            *self._arguments,
            *self._paths.values(),
            *(self._files.values() if in_files else ()),
        ]
        return any(name in names_in(parts) for parts in texts)

    def passes(self, name: str) -> bool:
        """Whether the parameter makes any difference to what is run."""
        has_a_macro = any(isinstance(parts[0], Macro) for parts in self._arguments)
        return has_a_macro or self.uses(name) or name in names_in(self._size)

    def varies(self, path: str) -> bool:
        return any(names_in(self._paths.get(path, [])))

    def fill(self, trial: BaseTrial, built_in: Callable[[str], object]) -> Filled:
        """`built_in` gives the value of `RESUMED`, of `INPUTS`, or of a name in `BUILT_IN`."""
        values = self.space.suggest(trial)
        absent, declared = self.space.keys() - values.keys(), self.space.declared
        used = [name for name in (*BUILT_IN, RESUMED) if self.uses(name) and name not in self.space]
        values |= {name: built_in(name) for name in used}

        def text_of(part: Part) -> str:
            if isinstance(part, IfResumed):
                return "".join(map(text_of, part.parts)) if values[RESUMED] else ""
            if isinstance(part, Slot):
                value = values.get(part.name, f"{{{part.name}}}")
                return format(value, part.format) if part.format else as_text(value)
            if isinstance(part, Variable):
                return os.environ.get(part.name, str(part))
            return "" if isinstance(part, Macro) else part

        def in_file(path: str, part: Part) -> str:
            if isinstance(part, Slot) and part.name in values and not part.format:
                return _in_file(path.lower(), values[part.name])
            return text_of(part)

        arguments = []
        for parts in inactive.kept_arguments(self._arguments, absent):
            text = "".join(map(text_of, parts))
            if parts == [_JSON_FILE]:
                arguments.append(f"{built_in(INPUTS)}/{macros.JSON_FILE}")
            elif isinstance(parts[0], Macro):
                arguments += macros.arguments_of(parts[0].name, values, declared)
            elif any(map(self._is_a_list, parts)):
                arguments += shlex.split(text)
            elif text or not any(map(self._is_optional, parts)):
                arguments.append(text)
        files = {
            path: "".join(in_file(path, part) for part in inactive.kept_lines(path, parts, absent))
            for path, parts in self._files.items()
        }
        if [_JSON_FILE] in self._arguments:
            files[macros.JSON_FILE] = macros.as_json(values, declared)
        return Filled(arguments, _joined(self._paths, text_of), files)

    def without_ranges(self) -> Filled:
        """The same for two templates whose trials can share a study."""
        defined = self.space.keys() - self.space.declared.keys()

        def text_of(part: Part) -> str:
            if isinstance(part, IfResumed):
                return f"{{resumed({''.join(map(text_of, part.parts))})}}"
            if isinstance(part, Slot) and part.name in defined:
                return f"{{{part.name}~{self.space[part.name].fixed_part}}}"
            if isinstance(part, Slot):
                return f"{{{part.name}{':' * bool(part.format)}{part.format}}}"
            return f"${{{part.name}}}" if isinstance(part, Macro) else str(part)

        arguments = ["".join(map(text_of, parts)) for parts in self._arguments]
        return Filled(arguments, _joined(self._paths, text_of), _joined(self._files, text_of))

    def _is_a_list(self, part: Part) -> bool:
        return isinstance(part, Slot) and isinstance(self.space.get(part.name), Arguments)

    def _is_optional(self, part: Part) -> bool:
        is_flag = isinstance(part, Slot) and isinstance(self.space.get(part.name), Flag)
        return is_flag or isinstance(part, IfResumed)

    def _possible_sizes(self) -> Sequence[str]:
        match self._size:
            case [str(text)]:
                return [text]
            case [Slot(name)]:
                match self.space.get(name):
                    case Choice(texts=texts) | Values(texts=texts):
                        return texts
                    case distributions.Range(kind, low) if kind.endswith("int"):
                        return [str(low)]
        return [""]

    def _parse_option(self, text: str) -> list[Part]:
        inactive.check_option(Source(text), parts := self._parse(Source(text)), self.space)
        return parts

    def _parse_argument(self, text: str) -> list[Part]:
        if not self._has_macros:
            return self._parse(Source(text))
        parts = macros.parse(text, lambda text: self._parse(Source(text)))
        inactive.check_argument(Source(text), parts, self.space)
        return parts

    def _parse_file(self, path: str, text: str) -> list[Part]:
        source = Source(text, path)
        inactive.check_file(source, parts := self._parse(source), self.space)
        return parts

    def _parse(self, source: Source) -> list[Part]:
        parts: list[Part] = []
        position = 0
        while match := PLACEHOLDER.search(source.text, position):
            parts.append(source.text[position : match.start()])
            try:
                part, position = self._parse_one(source, match)
            except ValueError as error:
                raise ValueError(f"{source.at(match.start())}, {error}") from None
            parts.append(part)
        parts.append(source.text[position:])
        self._parsed.append((source, parts))
        return parts

    def _parse_one(self, source: Source, match: re.Match[str]) -> tuple[Part, int]:
        """The placeholder that starts with `match`, and where it ends."""
        if match["name"] or match["resumed"]:
            items, end = distributions.split_items(source.text, match.end())
            if match["resumed"]:
                text = distributions.one_argument("resumed", items)
                self._slips.check_one_argument(source, match, text)
                return IfResumed(self._parse(Source(text))), end
            self._define(match["name"], distributions.make_distribution(match["kind"], items))
            self._slips.check_spelling(source, match, items, end)
            return Slot(match["name"]), end
        if match["malformed"]:
            # A file may be a program, in which {int(x)} is no mistake.
            if source.file is None or "~" in match[0]:
                raise ValueError(f"a placeholder is malformed. {HOW}")
            self._slips.warn(
                source, match, f"{match[0]}...)}} is no placeholder, and stays as typed. {HOW}"
            )
        elif match["formatted"] == "trial" and _NUMBER_FORMAT.fullmatch(match["format"]):
            return Slot("trial", match["format"]), match.end()
        elif match["use"] or match["formatted"] or match["sum"]:
            self._slips.mention(source, match)
        return Slot(match["use"]) if match["use"] else match[0], match.end()

    def _define(self, name: str, distribution: Distribution) -> None:
        if name in BUILT_IN and name != "seed":
            raise ValueError(f"{{{name}}} is built in. Give the parameter another name.")
        if (first := self.space.setdefault(name, distribution)) != distribution:
            raise ValueError(
                f"{name} is {distribution}, but it was already {first}. Write {{{name}}} to use "
                "the same value again, or choose another name."
            )

    def _check_built_in(self) -> None:
        for name in BUILT_IN:
            if name != "seed" and name in self.space.declared and self.uses(name):
                raise ValueError(
                    f"{self.space.declared[name].place} has the name of the built-in {{{name}}}, "
                    "which the command uses. Rename the parameter."
                )

    def _check_lists(self) -> None:
        for source, parts in self._parsed:
            is_whole = len(parts) == 3 and parts[::2] == ["", ""] and self._is_a_list(parts[1])
            if is_whole and any(parts is each for each in self._arguments):
                continue
            for name in names_in(parts):
                if self._is_a_list(Slot(name)):
                    raise ValueError(
                        f"{source.at(source.text.find(name))}, {name} gives several arguments, so "
                        f"it must be a whole argument, as in --layers '{{{name}~args(64 64,32)}}'. "
                        "Inside other text, use choice."
                    )


def _in_file(path: str, value: object) -> str:
    """The value as this kind of file spells it."""
    is_yaml = path.endswith((".yaml", ".yml"))
    if isinstance(value, str):
        # PyYAML takes a choice that was typed as 1e-5 for text.
        is_a_number = is_yaml and _EXPONENT.fullmatch(value) and value.count(".") < 2
        return to_text(float(value)) if is_a_number else value
    if is_yaml or path.endswith((".json", ".toml")):
        return in_brackets(value, json.dumps, json.dumps)
    return as_text(value)


def _joined(texts: Mapping[str, list[Part]], text_of: Callable[[Part], str]) -> dict[str, str]:
    return {key: "".join(map(text_of, parts)) for key, parts in texts.items()}
