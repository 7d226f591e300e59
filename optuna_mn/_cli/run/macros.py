"""The macros of a sweep file's command, such as ``${args}``."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from optuna_mn._cli.nesting import nested
from optuna_mn._cli.run.distributions import as_text, in_brackets
from optuna_mn._cli.run.space import Declaration
from optuna_mn._cli.run.syntax import FOLDER, Macro, Part, Slot, Variable, Verbatim
from optuna_mn._cli.usage import nearest

DEFAULT_COMMAND = ("${env}", "${interpreter}", "${program}", "${args}")
JSON_FILE = "optuna-mn-parameters.json"
"""The file of ``${args_json_file}``, in the trial's folder."""

_ENV = "/usr/bin/env"
_MACRO = re.compile(r"\$\{(\w+)\}")
_VARIABLE = re.compile(r"\$\{envvar:(\w+)\}")


def _for_hydra(value: Any) -> str:
    """Hydra takes None for text, and refuses a key in quotes."""
    if value is None or isinstance(value, list | dict):
        return in_brackets(value, str, lambda text: "'" + text.replace("'", "\\'") + "'")
    return as_text(value)


def _as_flag(name: str, value: Any) -> list[str]:
    return [f"--{name}"] * value if isinstance(value, bool) else [f"--{name}={as_text(value)}"]


_FOR_EACH: dict[str, Callable[[str, Any], list[str]]] = {
    "args": lambda name, value: [f"--{name}={as_text(value)}"],
    "args_no_equals": lambda name, value: [f"--{name}", as_text(value)],
    "args_no_boolean_flags": _as_flag,
    "args_no_hyphens": lambda name, value: [f"{name}={_for_hydra(value)}"],
    "args_append_hydra": lambda name, value: [f"+{name}={_for_hydra(value)}"],
    "args_override_hydra": lambda name, value: [f"++{name}={_for_hydra(value)}"],
}
_OF_PARAMETERS = (*_FOR_EACH, "args_json", "args_json_file")


def expanded(word: str, program: str | None) -> str:
    """The word, unless it is a macro that is the same in every trial. A wrong macro is refused."""
    fixed = {"env": _ENV, "interpreter": "python", "program": program}
    if not (macro := _MACRO.fullmatch(word)):
        # Inside other text, ${env} may be Hydra's or a shell's.
        if inner := next((m[0] for m in _MACRO.finditer(word) if m[1] in _OF_PARAMETERS), None):
            raise ValueError(f"has {inner} inside other text. Make it an argument of its own.")
        return word
    if macro[1] in _OF_PARAMETERS:
        return word
    if macro[1] not in fixed:
        known = [f"${{{name}}}" for name in (*fixed, *_OF_PARAMETERS, "envvar:NAME")]
        raise ValueError(f"has the unknown macro {word}. {nearest(word, known)}")
    if (text := fixed[macro[1]]) is None:
        raise ValueError("has ${program}, but the sweep file has no program. Add one.")
    return Verbatim(text)


def without_env(words: Sequence[str]) -> list[str]:
    """A leading env that sets nothing only hides the program from the checks of a command."""
    is_idle = len(words) > 1 and words[0] == _ENV and not re.match("-|.*=", words[1])
    return list(words[is_idle:])


def parse(word: str, parse_placeholders: Callable[[str], list[Part]]) -> list[Part]:
    if (macro := _MACRO.fullmatch(word)) and macro[1] in _OF_PARAMETERS:
        return [Macro(macro[1])]
    if isinstance(word, Verbatim):
        parts = _split(word, re.compile(rf"(?<![${{])\{{({FOLDER})\}}"), Slot)
    else:
        parts = parse_placeholders(word)
    # It stays the same list, by which the template knows a whole argument.
    parts[:] = [
        piece
        for part in parts
        for piece in (_split(part, _VARIABLE, Variable) if isinstance(part, str) else [part])
    ]
    return parts


def _split(text: str, pattern: re.Pattern[str], kind: Callable[[str], Part]) -> list[Part]:
    return [kind(each) if index % 2 else each for index, each in enumerate(pattern.split(text))]


def arguments_of(
    macro: str, values: Mapping[str, Any], declared: Mapping[str, Declaration]
) -> list[str]:
    """The sweep file's active parameters, in the order of their names."""
    if macro not in _FOR_EACH:
        return [as_json(values, declared)]
    names = sorted(declared.keys() & values.keys())
    return [word for name in names for word in _FOR_EACH[macro](name, values[name])]


def as_json(values: Mapping[str, Any], declared: Mapping[str, Declaration]) -> str:
    by_path = {declared[name].path: values[name] for name in declared.keys() & values.keys()}
    return json.dumps(nested(by_path), sort_keys=True)
