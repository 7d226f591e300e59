"""The values that a parameter may take, such as ``loguniform(1e-5,1e-1)``.

Each kind's `suggest` gives what the program gets. Its `parse` gives the parameter that a text
stands for, as the study stores it, or raises `KeyError` if that is none of its values.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import Any

from optuna.trial import BaseTrial

from optuna_mn._cluster.command.arguments import to_text

KINDS = ("uniform", "loguniform", "int", "logint", "choice", "args")
_TOKEN = re.compile(r"""(?<![^\s,(\[{:])(?:"[^"]*"|'[^']*')|.""", re.DOTALL)
HOW = (
    "Write {name~uniform(a,b)}, {name~loguniform(a,b)}, {name~int(a,b)}, {name~logint(a,b)}, "
    "{name~choice(a,b,c)}, {name~args(a b,c d)} or {name~flag(--option)}, in single quotes."
)
_TRUTHS = {"true": True, "yes": True, "on": True, "1": True}
_TRUTHS |= {"false": False, "no": False, "off": False, "0": False}


@dataclasses.dataclass(frozen=True)
class Range:
    kind: str
    low: float
    high: float
    step: float | None = None

    def __str__(self) -> str:
        numbers = (each for each in (self.low, self.high, self.step) if each is not None)
        return f"{self.kind}({', '.join(map(str, numbers))})"

    @property
    def fixed_part(self) -> str:
        """What Optuna does not let change within a study."""
        return f"{self.kind}(...)"

    def suggest(self, trial: BaseTrial, name: str) -> float:
        log = self.kind.startswith("log")
        if self.kind.endswith("int"):
            low, high, step = int(self.low), int(self.high), int(self.step or 1)
            return trial.suggest_int(name, low, high, step=step, log=log)
        value = trial.suggest_float(name, self.low, self.high, step=self.step, log=log)
        on_step = self._on_step(value)
        return value if on_step is None else float(on_step)

    def parse(self, text: str) -> float:
        number = _number(text)
        if number is None or not self.low <= number <= self.high:
            raise KeyError(text)
        if (number := self._on_step(number)) is None:
            raise KeyError(text)
        return int(number) if self.kind.endswith("int") else float(number)

    def _on_step(self, value: float) -> float | None:
        """`value` as it would be typed, since three steps of 0.1 are 0.30000000000000004."""
        if not (step := self.step or (1 if self.kind.endswith("int") else None)):
            return value
        count = round((exact(value) - exact(self.low)) / exact(step))
        nearest = _after_steps(self.low, step, count)
        return nearest if abs(nearest - value) <= 1e-9 * step else None


@dataclasses.dataclass(frozen=True)
class Choice:
    texts: tuple[str, ...]

    def __str__(self) -> str:
        return f"choice({', '.join(self.texts)})"

    @property
    def fixed_part(self) -> str:
        return str(self)

    @property
    def _values(self) -> Sequence[Any]:
        """The study holds numbers as numbers, and the program gets each choice as it was typed."""
        numbers = [_number(text) for text in self.texts]
        return numbers if None not in numbers and len(set(numbers)) == len(numbers) else self.texts

    def suggest(self, trial: BaseTrial, name: str) -> str:
        return self.texts[self._values.index(trial.suggest_categorical(name, self._values))]

    def parse(self, text: str) -> Any:
        for each in self._values:
            if each in (text, _number(text)):
                return each
        raise KeyError(text)


class Arguments(Choice):
    """A choice whose text is split into arguments, as a shell would split it."""

    def __str__(self) -> str:
        return f"args({', '.join(self.texts)})"


@dataclasses.dataclass(frozen=True)
class Flag:
    text: str

    def __str__(self) -> str:
        return f"flag({self.text})"

    @property
    def fixed_part(self) -> str:
        return str(self)

    def suggest(self, trial: BaseTrial, name: str) -> str:
        return self.text if trial.suggest_categorical(name, [False, True]) else ""

    def parse(self, text: str) -> bool:
        return _TRUTHS[text.lower()]


@dataclasses.dataclass(frozen=True)
class Values:
    """The choices of a sweep file. Each has a type of JSON's, where a line's are text."""

    values: tuple[Any, ...]

    @classmethod
    def of(cls, values: Iterable[Any]) -> Values:
        """Each one once, and in order, since Optuna does not let a study's order change."""
        by_text = {_as_json(each): each for each in values}
        order = sorted(by_text, key=lambda text: (_number(text) is None, _number(text), text))
        return cls(tuple(map(by_text.get, order)))

    def __str__(self) -> str:
        return f"choice({', '.join(map(_as_json, self.values))})"

    @property
    def fixed_part(self) -> str:
        return str(self)

    @property
    def texts(self) -> list[str]:
        return list(map(as_text, self.values))

    @functools.cached_property
    def _stored(self) -> list[Any]:
        """Optuna holds no list and no nan, and takes 1, 1.0 and true for one choice."""
        stored = [
            _as_json(each) if isinstance(each, list | dict) or each != each else each
            for each in self.values
        ]
        return stored if len(set(stored)) == len(stored) else list(map(_as_json, self.values))

    def suggest(self, trial: BaseTrial, name: str) -> Any:
        return self.values[self._stored.index(trial.suggest_categorical(name, self._stored))]

    def parse(self, text: str) -> Any:
        if text in (texts := self.texts):
            return self._stored[texts.index(text)]
        for value, stored in zip(self.values, self._stored, strict=True):
            if _is_spelt(value, text):
                return stored
        raise KeyError(text)


class Constant(Values):
    """A single value that is passed on. It is no parameter of the study."""

    def __str__(self) -> str:
        return as_text(self.values[0])

    def suggest(self, trial: BaseTrial, name: str) -> Any:
        return self.values[0]


Distribution = Range | Choice | Flag | Values


def as_text(value: object) -> str:
    return repr(value) if isinstance(value, list | dict) else to_text(value)


def in_brackets(value: object, quote_key: Callable[[str], str], quote: Callable[[str], str]) -> str:
    """As in JSON, but with floats that YAML reads too, and with these ways to write text."""
    inner = functools.partial(in_brackets, quote_key=quote_key, quote=quote)
    if isinstance(value, list):
        return f"[{', '.join(map(inner, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{quote_key(k)}: {inner(v)}' for k, v in value.items())}}}"
    if isinstance(value, str):
        return quote(value)
    return to_text(value) if isinstance(value, float) else json.dumps(value)


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _is_spelt(value: object, text: str) -> bool:
    if isinstance(value, bool):
        return _TRUTHS.get(text.lower()) is value
    if isinstance(value, list | dict):
        return len({re.sub(r"""[\s'"]""", "", each) for each in (text, _as_json(value))}) == 1
    return text.lower() in ("none", "null") if value is None else value == _number(text)


def split_items(text: str, start: int) -> tuple[list[str], int]:
    """Read ``a,b)}`` from `start`: the items, and its end. Quotes and brackets hold commas."""
    items, depth = [""], 0
    for token in _TOKEN.finditer(text, start):
        piece = token[0]
        if depth == 0 and piece == ")":
            if closing := re.compile(r"\s*\}").match(text, token.end()):
                return items, closing.end()
            break
        depth += (piece in ("(", "[", "{")) - (piece in (")", "]", "}"))
        if depth == 0 and piece == ",":
            items.append("")
        else:
            items[-1] += piece
    raise ValueError(f"a placeholder does not end in ')}}'. {HOW}")


def one_argument(kind: str, items: list[str]) -> str:
    """What stands in ``flag(...)`` or ``resumed(...)``, commas included."""
    if not (text := _unquoted(",".join(items).strip())):
        raise ValueError(f"{kind} takes the argument that it stands for, as in {kind}(--option).")
    return text


def make_distribution(typed: str, items: list[str]) -> Distribution:
    kind = re.sub("[-_]", "", typed.lower())
    if kind == "flag":
        return Flag(one_argument(kind, items))
    items = [item.strip() for item in items]
    if kind not in KINDS:
        raise ValueError(f"there is no distribution named {typed}. {HOW}")
    if kind == "args":
        return _arguments(items)
    if kind != "choice":
        return _range(kind, items)
    if "" in items:
        raise ValueError('a choice is missing. Write choice(a,b,c), and "" for empty text.')
    texts = tuple(map(_unquoted, items))
    if len(set(texts)) < len(texts):
        raise ValueError("a choice is listed twice. List each one once.")
    return Choice(texts)


def _arguments(items: list[str]) -> Arguments:
    try:
        lists = [shlex.split(item) if _unquoted(item) else [] for item in items]
    except ValueError:
        raise ValueError("a quote in args is not closed. Write it as in a shell.") from None
    if len(set(map(tuple, lists))) < len(lists):
        raise ValueError("a choice is listed twice. List each one once.")
    return Arguments(tuple(map(shlex.join, lists)))


def meant_choices(items: list[str]) -> list[str]:
    """The choices that a single item lists in another spelling, unless it is in quotes."""
    item = items[0].strip()
    if len(items) > 1 or _unquoted(item) != item:
        return []
    inner = item[1:-1] if item[0] + item[-1] in ("[]", "()", "{}") else item
    meant = re.split(r"[\s,;|]+", inner.strip())
    return meant if len(meant) > 1 else []


def _range(kind: str, items: list[str]) -> Range:
    items[2:] = [re.sub(r"^step\s*=", "", item) for item in items[2:]]
    numbers = [number for item in items if (number := _number(item)) is not None]
    takes_step = not kind.startswith("log")
    if len(numbers) != len(items) or not 2 <= len(items) <= 2 + takes_step:
        steps = f", or {kind}(low,high,step)" if takes_step else ", with no step"
        raise ValueError(f"{kind} takes two finite numbers. Write {kind}(low,high){steps}.")
    if kind.endswith("int"):
        if any(number != int(number) for number in numbers):
            raise ValueError(f"{kind} takes whole numbers. For others, use uniform or loguniform.")
        numbers = [int(number) for number in numbers]
    low, high, *steps_given = numbers
    if low > high:
        raise ValueError(
            f"low is above high. Write {kind}({','.join([*items[1::-1], *items[2:]])})."
        )
    if kind.startswith("log") and low <= 0:
        plain = kind.removeprefix("log")
        raise ValueError(f"{items[0]} has no logarithm. Start {kind} above 0, or use {plain}.")
    if not steps_given:
        return Range(kind, low, high)
    [step] = steps_given
    count = (exact(high) - exact(low)) // exact(step) if step > 0 else 0
    if not 1 <= count <= 10**15:
        raise ValueError(f"the step, {step}, must fit between low and high, 1 to 1e15 times.")
    return Range(kind, low, _after_steps(low, step, count), step)


def _after_steps(low: float, step: float, count: int) -> float:
    if isinstance(low, int) and isinstance(step, int):
        return low + count * step
    return float(exact(low) + count * exact(step))


def exact(number: float) -> Fraction:
    """The number as it was typed."""
    return Fraction(str(number))


def _unquoted(item: str) -> str:
    return re.sub(r"""(?s)\A(["'])(.*)\1\Z""", r"\2", item)


def _number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    if not math.isfinite(number):
        return None
    return int(text) if re.fullmatch(r"[-+]?\d+", text) else number
