"""A YAML or JSON file as entries that know their lines, so that a mistake can name its place."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

import yaml

from optuna_mn._cli.usage import nearest
from optuna_mn._log import printable

LARGEST = 1_000_000
_DEEPEST = 100
_TAG = "tag:yaml.org,2002:"
_SCALARS = ("null", "bool", "int", "float")
# YAML 1.1 reads 010 as eight, and 1:30 as ninety.
_MEANT_AS_TEXT = re.compile(r"[-+]?0[\d_]+|.*:.*")

# The one in C takes tabs wherever YAML and JSON allow them. A site may build PyYAML without it.
_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_SafeLoader):  # type: ignore[misc]
    """It also reads 1e-5 and -.5 as numbers."""


_Loader.add_implicit_resolver(
    f"{_TAG}float",
    re.compile(r"[-+]?(?:(?:\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+|\.\d+)\Z"),
    list("-+.0123456789"),
)


@dataclasses.dataclass(frozen=True)
class Entry:
    """Each method that reads it as one kind of value refuses the others."""

    file: str
    line: int
    path: tuple[str, ...]
    content: Any = None
    """A scalar, or a list or a dict of entries."""
    typed: str = ""
    """A scalar's own text."""

    @property
    def place(self) -> str:
        keys = printable(".".join(self.path)) or "the file"
        return f"In line {self.line} of {self.file}, {keys}"

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.place} {problem}")

    def mapping(self, known: Collection[str] | None = None) -> dict[str, Entry]:
        if not isinstance(self.content, dict):
            example = f", such as {next(iter(known))}:" if known else ""
            raise self._is_not(f"hold keys{example} each with a space after its colon")
        for key, entry in self.content.items():
            if known is not None and key not in known:
                raise entry.error(f"is an unknown key. {nearest(key, known)}")
        return self.content

    def required(self, key: str) -> Entry:
        if key not in self.mapping():
            raise self.error(f"lacks the key {key}. Add it.")
        return self.mapping()[key]

    def optional(self, key: str, default: float) -> Entry:
        return self.mapping().get(key) or dataclasses.replace(self, content=default)

    def items(self) -> list[Entry]:
        if not isinstance(self.content, list) or not self.content:
            raise self._is_not("be a list with something in it, as in [a, b]")
        return self.content

    def text(self) -> str:
        if isinstance(self.content, list | dict):
            raise self._is_not("be text. Put it in quotes if it has brackets or a colon")
        return self.typed

    def one_of(self, words: Collection[str]) -> str:
        if (word := self.text().lower()) not in words:
            raise self.error(f"cannot be {self.typed!r}. {nearest(word, words)}")
        return word

    def number(self, above: float = -math.inf) -> float:
        """It may be in quotes, as some programs write 1e-5."""
        with contextlib.suppress(ValueError, OverflowError):
            number: float = self.content
            if type(number) not in (int, float):
                number = (int if re.fullmatch(r"[-+]?\d+", self.typed) else float)(self.typed)
            if math.isfinite(number) and number > above:
                return number
        raise self._is_not("be a number" + f" above {above:g}" * (above > -math.inf))

    def whole(self, above: float = -math.inf) -> int:
        if (number := self.number(above)) != int(number):
            raise self._is_not("be a whole number")
        return int(number)

    def value(self) -> Any:
        """As a program gets it. 1e6 is an integer, which also serves where a float is read."""
        if isinstance(content := self.content, dict):
            return {key: content[key].value() for key in sorted(content)}
        if isinstance(content, list):
            return [each.value() for each in content]
        has_exponent = isinstance(content, float) and "e" in self.typed.lower()
        is_whole = has_exponent and content.is_integer() and 1 <= abs(content) < 2**53
        return int(content) if is_whole else content

    def _is_not(self, rule: str) -> ValueError:
        found = f"is {self.typed[:80]!r}, but " if self.typed else ""
        return self.error(f"{found}must {rule}.")


def load(file: str, data: bytes) -> Entry:
    try:
        _check_size(file, data)
        # A line of --- may also end a file.
        nodes = [node for node in yaml.compose_all(data, _Loader) if node.tag != f"{_TAG}null"]
    except yaml.MarkedYAMLError as error:
        marks = (error.problem_mark, error.context_mark)
        line, start = (mark.line + 1 if mark else None for mark in marks)
        context = f", {error.context} from line {start}" if start and start != line else ""
        raise ValueError(
            f"In line {line} of {file}, the text is not YAML: {error.problem}{context}. Indent "
            "with spaces, put a space after each colon, and put text with other signs in quotes."
        ) from None
    except yaml.YAMLError:
        raise ValueError(f"{file} is not text in UTF-8. Save it as that.") from None
    if len(nodes) != 1:
        raise ValueError(f"{file} must hold one sweep, but holds {len(nodes)} YAML documents.")
    return _entry_of(nodes[0], Entry(file, _line_of(nodes[0]), ()), 0)


def _check_size(file: str, data: bytes) -> None:
    """It reads events, so that nothing is built until the file is known to be harmless."""
    size, of_anchor = 0, dict[str | None, int]()
    unclosed: list[tuple[str | None, int]] = []
    for event in yaml.parse(data, _Loader):
        added = 0
        if isinstance(event, yaml.AliasEvent):
            added = of_anchor.get(event.anchor, 0)
        elif isinstance(event, yaml.ScalarEvent):
            added = of_anchor[event.anchor] = len(event.value) + 1
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, size))
            # An alias inside its own anchor never ends.
            added, of_anchor[event.anchor] = 1, LARGEST + 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = unclosed.pop()
            of_anchor[anchor] = size - start
        size += added
        if size > LARGEST or len(unclosed) > _DEEPEST:
            raise _too_large(Entry(file, _line_of(event), ()))


def _too_large(entry: Entry) -> ValueError:
    return entry.error(
        "grows past the limit of 1 MB with its aliases written out, or of "
        f"{_DEEPEST} levels. Move its data to a file of its own."
    )


def _line_of(piece: Any) -> int:
    return int(piece.start_mark.line) + 1


def _entry_of(node: yaml.Node, entry: Entry, depth: int) -> Entry:
    """`entry` with the node's content."""
    kind = node.tag.removeprefix(_TAG)
    if depth > _DEEPEST:
        raise _too_large(dataclasses.replace(entry, path=entry.path[:3]))
    content: Any
    if isinstance(node, yaml.MappingNode) and kind == "map":
        content = _entries_in(node, entry, depth + 1)
    elif isinstance(node, yaml.SequenceNode) and kind == "seq":
        content = [
            _entry_of(each, Entry(entry.file, _line_of(each), entry.path), depth + 1)
            for each in node.value
        ]
    elif isinstance(node, yaml.ScalarNode) and kind in (*_SCALARS, "str", "timestamp", "value"):
        return Entry(entry.file, entry.line, entry.path, _scalar(node, kind, entry), node.value)
    else:
        raise entry.error(f"has the tag {kind!r}, which is not read. Write a plain value.")
    return Entry(entry.file, entry.line, entry.path, content)


def _scalar(node: yaml.ScalarNode, kind: str, entry: Entry) -> Any:
    if kind not in _SCALARS or _MEANT_AS_TEXT.fullmatch(node.value):
        return node.value
    try:
        value = _Loader.yaml_constructors[node.tag](yaml.constructor.SafeConstructor(), node)
        # Optuna compares choices as floats.
        float(value or 0)
    except (ValueError, LookupError, OverflowError):
        raise entry.error(f"cannot be read as {kind}. If it is text, put it in quotes.") from None
    return value


def _entries_in(node: yaml.MappingNode, outer: Entry, depth: int) -> Mapping[str, Entry]:
    """A key is text, also where YAML would read it as true or as a number."""
    own: dict[str, Entry] = {}
    merged: dict[str, Entry] = {}
    for key, value in node.value:
        here = Entry(outer.file, _line_of(key), outer.path)
        if key.tag == f"{_TAG}merge":
            source = _entry_of(value, here, depth)
            for each in source.items() if isinstance(source.content, list) else [source]:
                merged = each.mapping() | merged
        elif not isinstance(key, yaml.ScalarNode):
            raise here.error("has a key that is not text. If it has braces, put it in quotes.")
        else:
            entry = _entry_of(value, Entry(outer.file, here.line, (*outer.path, key.value)), depth)
            if (first := own.setdefault(key.value, entry)) is not entry:
                raise entry.error(f"is given twice, also in line {first.line}. Keep one.")
    return merged | own
