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
    Notice,
    Reading,
    Source,
    UnreadableError,
    Watch,
    advice,
    decoder,
    not_a_number,
    to_step,
    with_lines,
)
from optuna_mn._metrics.kinds import SplitColumn
from optuna_mn._metrics.numbers import in_cell
from optuna_mn._metrics.units import Quantity

LONGEST_OBJECT = 32 << 20
_SMALL = 1 << 16
# An outer list is never parsed whole, so it may have any length, and need not be closed yet.
_BETWEEN_OBJECTS = re.compile(r"[\s,\[\]]*")
_COUNTER = re.compile(r"(?i)(?:epoch|step|iter|iteration|round)?[ _-]?\d+")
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
        self._split = SplitColumn()
        self._wanted = list(map(str, watch.wanted))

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
                found += self._read_record(record)
            except json.JSONDecodeError as error:
                if not is_last and "\n" not in text[error.pos :].lstrip():
                    break
                line = text[start : start + LONGEST_KEPT].partition("\n")[0]
                what = f"the JSON that starts with this line is broken ({error.msg})"
                has_a_name = any(name.rpartition(".")[2] in line for name in self._wanted)
                found.append(
                    Notice(
                        "json",
                        with_lines(
                            what, [line], "It is not read. Have the program write valid JSON."
                        ),
                        has_a_name,
                    )
                )
                self._is_skipping = True
            except (RecursionError, ValueError) as error:
                raise UnreadableError(f"Python cannot parse it: {error}.") from None
        self._unfinished = text[start:]
        self._tried = len(self._unfinished)
        return found

    def _read_record(self, record: Any) -> list[Found]:
        """A key that has the very name outranks those within other keys."""
        found = list(self._search(record, (), None))
        exact = {each.metric for each, is_exact in found if is_exact and isinstance(each, Reading)}
        return [
            each
            for each, is_exact in found
            if is_exact or not (isinstance(each, Reading) and each.metric in exact)
        ]

    def _search(self, node: Any, path: Path, outer_step: Any) -> Iterator[tuple[Found, bool]]:
        if isinstance(node, list):
            for item in node:
                if isinstance(item, dict | list):
                    yield from self._search(item, path, outer_step)
        if not isinstance(node, dict):
            return
        step = self._step_in(node, path)
        step = outer_step if step is None else step
        if (number := _to_step(step)) is not None:
            self._step = number
        for key, child in node.items():
            inner = (*path, key.strip())
            is_new = len(self._names) < MOST_KEYS and ".".join(inner) not in self._names
            if is_new and _numbers_in(child[:1] if isinstance(child, list) else child):
                self._names[".".join(inner)] = None
            for index, metric in enumerate(self._wanted):
                if metric.endswith(inner[-1]) and _is_named(inner, metric):
                    is_exact = metric in (".".join(inner), "/".join(inner))
                    for found in self._read_values(index, child, node, inner, step):
                        yield found, is_exact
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

    def _read_values(
        self, index: int, child: Any, node: dict[str, Any], path: Path, step: Any
    ) -> Iterator[Found]:
        """A list holds a value for each step, as in Keras's history."""
        watch, line = self._watch, _describe(node, path)
        # The file's own spaces are gone by now.
        is_chosen = not watch.only or watch.only.replace(" ", "") in line.replace(" ", "")
        if not is_chosen and index < len(watch.metrics):
            return
        if isinstance(child, str) and in_cell(child) is None:
            yield from not_a_number(child, line)
        split = self._split.kind_of(each for each in node.values() if isinstance(each, str))
        # The keys of an object may count its epochs.
        keys = ["*" if _COUNTER.fullmatch(key) else key for key in path[:-1]] + [path[-1]]
        whole = "." * (len(path) == 1) + ".".join(path)
        reading = Reading(
            index,
            0.0,
            self._step,
            line[:LONGEST_KEPT],
            f"{'.'.join(keys)} {split}",
            source=Source.PLAIN if is_chosen else Source.UNCHOSEN,
            selectors=(advice.renaming(watch, index, whole),),
        )
        for place, (value, unit, is_scaled) in _numbers_in(child):
            own = self._step
            if isinstance(child, list) and isinstance(step, list):
                own = _to_step(step[place]) if len(step) == len(child) else None
            yield reading._replace(value=value, step=own, unit=unit, is_scaled=is_scaled)


def _is_named(path: Path, name: Metric) -> bool:
    """A name is a key, or the last keys of a path, joined by dots or slashes.

    After a dot, it is the whole path.
    """
    if not str(name).endswith(path[-1]):
        return False
    endings = (joint.join(path[n:]) for n in range(len(path)) for joint in "./")
    return str(name) in endings or name == "." + ".".join(path)


def _number(value: Any) -> Quantity | None:
    return None if isinstance(value, dict | list) or value is None else in_cell(str(value))


def _to_step(value: Any) -> int | None:
    quantity = _number(value)
    return to_step(quantity and quantity.value)


def _numbers_in(child: Any) -> list[tuple[int, Quantity]]:
    items = child if isinstance(child, list) else [child]
    numbers = (_number("null" if item is None else item) for item in items)
    return [(place, number) for place, number in enumerate(numbers) if number is not None]


def _describe(node: dict[str, Any], path: Path) -> str:
    """The metric's path, and the plain values beside it."""
    plain = {key: each for key, each in node.items() if not isinstance(each, dict | list)}
    return f"{'.'.join(path)} in {json.dumps(plain, ensure_ascii=False)}"
