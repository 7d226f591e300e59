"""Finding metrics in JSON, as it arrives.

One reader serves a single object, a list of them and JSON Lines, since programs give all of these
the ending ``.json``.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from optuna_mn._metrics import (
    LONGEST_KEPT,
    MOST_KEYS,
    Found,
    Metric,
    Reading,
    UnreadableError,
    Watch,
    decoder,
    kind_of,
    not_a_number,
    to_step,
    unclear,
)
from optuna_mn._metrics.numbers import in_cell

LONGEST_OBJECT = 32 << 20
_SMALL = 1 << 16
# An outer list is never parsed whole, so it may have any length, and need not be closed yet.
_BETWEEN_OBJECTS = re.compile(r"[\s,\[\]]*")
_PARSER = json.JSONDecoder()

Path = tuple[str, ...]


class JsonReader:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._decoder = decoder()
        self._unfinished = ""
        self._tried = 0
        """How long the unfinished object was when it was last parsed."""
        self._is_skipping = False
        """After a mistake, reading goes on at the next line that starts with a brace."""
        self._names: dict[str, None] = {}
        self._step: int | None = None

    def feed(self, data: bytes) -> list[Found]:
        text = self._decoder.decode(data).replace("\r", "\n")
        self._unfinished += text
        size, found = len(self._unfinished), []
        # A large object is not parsed again for each piece of it.
        may_have_ended = text.rstrip().endswith(("}", "]"))
        if may_have_ended or self._tried < _SMALL or size > min(2 * self._tried, LONGEST_OBJECT):
            found = self._read(is_last=False)
        if len(self._unfinished) > LONGEST_OBJECT:
            raise UnreadableError(
                f"an object is larger than the limit of {LONGEST_OBJECT >> 20} MiB. Have the "
                "program write a list of objects, or one on each line."
            )
        return found

    def finish(self) -> list[Found]:
        found, self._is_skipping = self._read(is_last=True), False
        return found

    def names(self) -> list[str]:
        return list(self._names)

    def _read(self, *, is_last: bool) -> list[Found]:
        text, start = self._unfinished, 0
        found: list[Found] = []
        while start < len(text):
            if self._is_skipping:
                if (resumed := text.find("\n{", start)) < 0:
                    start = len(text) - (not is_last)
                    break
                start, self._is_skipping = resumed, False
            between = _BETWEEN_OBJECTS.match(text, start)
            if between and (start := between.end()) == len(text):
                break
            try:
                record, start = _PARSER.raw_decode(text, start)
                found += self._search(record, (), None)
            except json.JSONDecodeError as error:
                if not is_last and "\n" not in text[error.pos :].lstrip():
                    break
                line = text[start : start + LONGEST_KEPT].partition("\n")[0]
                what = f"the JSON that starts with this line is broken ({error.msg})"
                found.append(unclear("json", what, [line], "It is not read."))
                self._is_skipping = True
            except (RecursionError, ValueError) as error:
                raise UnreadableError(f"Python cannot parse it: {error}.") from None
        self._unfinished = text[start:]
        self._tried = len(self._unfinished)
        return found

    def _search(self, node: Any, path: Path, outer_step: Any) -> Iterator[Found]:
        if isinstance(node, list):
            for item in node:
                if isinstance(item, dict | list):
                    yield from self._search(item, path, outer_step)
        if not isinstance(node, dict):
            return
        step = self._step_in(node, path)
        step = outer_step if step is None else step
        if (number := to_step(_number(step))) is not None:
            self._step = number
        for key, child in node.items():
            inner = (*path, key.strip())
            if len(self._names) < MOST_KEYS and _numbers_in(
                child[:1] if isinstance(child, list) else child
            ):
                self._names[".".join(inner)] = None
            for index, metric in enumerate(self._watch.metrics):
                if _is_named(inner, metric):
                    yield from self._read_values(index, child, _describe(node, inner), step)
            if isinstance(child, dict | list):
                yield from self._search(child, inner, step)

    def _step_in(self, node: dict[str, Any], path: Path) -> Any:
        """The object's own step, or else one in an object within it."""
        if not self._watch.step:
            return None
        for key, child in node.items():
            if _is_named((*path, key.strip()), self._watch.step):
                return child
        inner = ((each, (*path, key)) for key, each in node.items() if isinstance(each, dict))
        return next((step for each in inner if (step := self._step_in(*each)) is not None), None)

    def _read_values(self, index: int, child: Any, line: str, step: Any) -> Iterator[Found]:
        """A list holds a value for each step, as in Keras's history."""
        only = self._watch.only
        # The file's own spaces are gone by now.
        if only and only.replace(" ", "") not in line.replace(" ", ""):
            return
        kind = "object " + kind_of(line.partition("{")[0] if only else line)
        if isinstance(child, str) and in_cell(child) is None:
            yield from not_a_number(child, line)
        for place, value in _numbers_in(child):
            own = self._step
            if isinstance(child, list) and isinstance(step, list):
                own = to_step(_number(step[place])) if len(step) == len(child) else None
            yield Reading(index, value, own, line[:LONGEST_KEPT], kind)


def _is_named(path: Path, name: Metric) -> bool:
    """A name is a key, or the last keys of a path, joined by dots or slashes."""
    if not str(name).endswith(path[-1]):
        return False
    return any(name == joint.join(path[n:]) for n in range(len(path)) for joint in "./")


def _number(value: Any) -> float | None:
    return None if isinstance(value, dict | list) or value is None else in_cell(str(value))


def _numbers_in(child: Any) -> list[tuple[int, float]]:
    items = child if isinstance(child, list) else [child]
    numbers = (_number("null" if item is None else item) for item in items)
    return [(place, number) for place, number in enumerate(numbers) if number is not None]


def _describe(node: dict[str, Any], path: Path) -> str:
    """The metric's path, and the plain values beside it."""
    plain = {key: each for key, each in node.items() if not isinstance(each, dict | list)}
    return f"{'.'.join(path)} in {json.dumps(plain, ensure_ascii=False)}"
