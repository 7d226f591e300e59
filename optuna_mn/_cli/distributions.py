"""The values that a placeholder may take, such as ``loguniform(1e-5,1e-1)``."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any

from optuna.trial import BaseTrial

from optuna_mn._cluster.command.arguments import to_text

KINDS = ("uniform", "loguniform", "int", "logint", "choice")
_TOKEN = re.compile(r"""(?<![^\s,(\[{:])(?:"[^"]*"|'[^']*')|.""", re.DOTALL)
HOW = (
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


def split_items(argument: str, start: int) -> tuple[list[str], int]:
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
    raise ValueError(f"a placeholder does not end in ')}}'. {HOW}")


def make_distribution(kind: str, items: list[str]) -> Range | Choice:
    if kind not in KINDS:
        raise ValueError(f"there is no distribution named {kind}. {HOW}")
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
