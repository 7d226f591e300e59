"""Checksums of an objective, and of what it uses from the script.

They come from what is in memory, and not from the script's text. So a raised budget, a comment or a
change to what follows the search leaves them as they are, and a changed argument does not.
"""

from __future__ import annotations

import argparse
import dataclasses
import datetime
import dis
import functools
import itertools
import os
import re
import sys
import types
import uuid
from collections.abc import Collection, Iterator, Mapping
from pathlib import PurePath
from typing import Any

from optuna_mn._passwords import hide_secrets_in
from optuna_mn._search.code.files import BUDGET_WORDS, Parts, checksum, is_the_users

IN_SCRIPT = "__main__:"
"""It starts the name of each of these parts. Alone, it stands for the objective itself."""

# These keep the work small beside a data set that the script holds.
_MOST_VALUES = 20_000
_MOST_DEPTH = 12
_MOST_ENTRIES = 1000
_ITEMS_SAMPLED = 32
_LONGEST_SETTING = 4000
_BUDGET_NAME = re.compile(rf"(?i).*({BUDGET_WORDS})")
_MAY_BE_BUDGET_NAME = re.compile(r"(?i).*(budget|total)")
_NEW_IN_EACH_RUN = (datetime.date, uuid.UUID, type(os.environ))
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF")


def parts_of(objective: object, budget: Collection[float] = ()) -> Parts:
    """`budget` holds the search's limits, which a variable such as ``args.total`` may hold too."""
    return _Walk(budget).parts_of(objective)


class _Walk:
    def __init__(self, budget: Collection[float]) -> None:
        self._budget = budget
        self._globals: list[tuple[str, object]] = []
        """Those of the script that have been met, and have yet to be described."""
        self._path: list[int] = []
        self._values_left = 0
        script = getattr(sys.modules["__main__"], "__file__", None)
        self._project = os.path.dirname(os.path.abspath(script)) if script else os.getcwd()

    def parts_of(self, objective: object) -> Parts:
        parts: Parts = {}
        self._globals.append(("", objective))
        while self._globals:
            name, value = self._globals.pop()
            if IN_SCRIPT + name not in parts and not self._is_budget(name, value):
                self._values_left = _MOST_VALUES
                parts[IN_SCRIPT + name] = checksum(ascii(self._named(name, value)).encode())
        return parts

    def _is_budget(self, name: str, value: object) -> bool:
        if not (value is None or isinstance(value, int | float)):
            return False
        is_a_limit = value in self._budget and _MAY_BE_BUDGET_NAME.match(name)
        return bool(is_a_limit or _BUDGET_NAME.match(name))

    def _named(self, name: str, value: object) -> object:
        """A password is left out, since a short one could be guessed from its checksum."""
        if not isinstance(value, str | PurePath):
            return name, self._describe(value)
        text = f"{name}={value}".replace(self._project + os.sep, "")
        return hide_secrets_in([text]) if len(text) <= _LONGEST_SETTING else text

    def _entries(self, entries: Mapping[Any, object]) -> object:
        if len(entries) > _MOST_ENTRIES:
            return len(entries)
        named = (
            (k if isinstance(k, str) else ascii(self._describe(k)), v) for k, v in entries.items()
        )
        in_order = sorted(named, key=lambda entry: entry[0])
        return [self._named(*entry) for entry in in_order if not self._is_budget(*entry)]

    def _describe(self, value: Any) -> object:
        """Plain data that is the same in every process for an equal value."""
        self._values_left -= 1
        if id(value) in self._path or len(self._path) > _MOST_DEPTH or self._values_left < 0:
            return None
        self._path.append(id(value))
        try:
            return self._describe_by_type(value)
        except Exception:
            # The user's objects may raise anything when they are looked at.
            return _name_of(type(value))
        finally:
            self._path.pop()

    def _describe_by_type(self, value: Any) -> object:
        match value:
            case bytes() | bytearray():
                return len(value), value[:: max(1, len(value) // _MOST_VALUES)]
            case str() | PurePath():
                return self._named("", value)
            case list() | tuple():
                step = max(1, len(value) // _ITEMS_SAMPLED)
                return len(value), list(map(self._describe, value[::step]))
            case set() | frozenset():
                return self._entries(dict.fromkeys(value))
            case dict():
                return self._entries(value)
            case types.ModuleType():
                return value.__name__
            case types.CodeType():
                return value.co_code, value.co_names, list(map(self._describe, value.co_consts))
            case types.FunctionType():
                return self._function(value)
            case types.MethodType():
                return self._describe(value.__func__), self._describe(value.__self__)
            case functools.partial():
                return self._describe((value.func, value.args, value.keywords))
            case property():
                return self._describe(value.fget)
            case functools.cached_property():
                return self._describe(value.func)
            case type():
                return self._class(value)
        return self._instance(value)

    def _function(self, function: types.FunctionType) -> object:
        """A module's own function is covered by its file, apart from what it has been given."""
        code, is_of_script = function.__code__, function.__globals__.get("__name__") == "__main__"
        if not is_the_users(code.co_filename):
            return _name_of(function), self._describe(vars(function).get("__wrapped__"))
        closure = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        given: dict[str, object] = {}
        for is_global, name, attribute in _uses(code):
            if is_global and is_of_script and name in function.__globals__:
                self._globals.append(_narrowed(name, function.__globals__[name], attribute))
            elif not is_global and name in closure and closure[name] != types.CellType():
                given.update([_narrowed(name, closure[name].cell_contents, attribute)])
        if not (is_of_script or "<" in function.__qualname__):
            return _name_of(function), self._entries(given)
        defaults = self._describe((function.__defaults__, function.__kwdefaults__))
        return self._describe(code), self._entries(given), defaults

    def _class(self, kind: type) -> object:
        if kind.__module__ != "__main__":
            return _name_of(kind)
        members = {k: v for k, v in vars(kind).items() if callable(v) or not k.startswith("__")}
        return self._describe(kind.__bases__), self._entries(members)

    def _instance(self, value: Any) -> object:
        kind = type(value)
        if kind.__module__.startswith("omegaconf."):
            # Resolving it would take in `${now:...}`.
            return self._describe(sys.modules["omegaconf"].OmegaConf.to_container(value))
        if isinstance(value, staticmethod | classmethod) or hasattr(kind, "cache_info"):
            return self._describe(value.__wrapped__)
        if dataclasses.is_dataclass(value):
            fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
            return self._class(kind), self._entries(fields)
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        is_own = kind.__module__ == "__main__" or (file and is_the_users(file))
        if is_own or isinstance(value, argparse.Namespace | types.SimpleNamespace):
            return self._class(kind), self._entries(getattr(value, "__dict__", {}))
        # An array shows its first and last numbers. An address is new in each run.
        text = "" if isinstance(value, _NEW_IN_EACH_RUN) else repr(value)
        shape = str(getattr(value, "shape", ""))
        return (
            _name_of(kind),
            shape,
            self._named("", "" if re.search("0x[0-9a-f]{6}", text) else text),
        )


def _uses(code: types.CodeType) -> Iterator[tuple[bool, str, str | None]]:
    """Whether each outside variable is a global, its name, and the attribute that is read of it."""
    steps = (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for step, following in itertools.pairwise(steps):
        if step.opname in _LOADS:
            attribute = following.argval if following.opname == "LOAD_ATTR" else None
            yield "DEREF" not in step.opname, step.argval, attribute
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _uses(inner)


def _narrowed(name: str, value: object, attribute: str | None) -> tuple[str, object]:
    """Of an object such as the script's arguments, only the attributes that are read count."""
    is_settings = isinstance(value, argparse.Namespace | types.SimpleNamespace) or (
        dataclasses.is_dataclass(value) and not isinstance(value, type)
    )
    if attribute and is_settings and attribute in getattr(value, "__dict__", {}):
        return f"{name}.{attribute}", vars(value)[attribute]
    return name, value


def _name_of(definition: Any) -> str:
    return f"{definition.__module__}.{definition.__qualname__}"
