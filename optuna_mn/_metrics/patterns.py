"""Writing the ``--pattern`` that selects one of several readings."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence

from optuna_mn._metrics import Reading, Watch, kinds
from optuna_mn._metrics.finder import Finder
from optuna_mn._metrics.text_reader import IN_A_COLUMN

GROUP = r"([-+.,\w]+)"
"""It takes any spelling of a number, with a unit that adjoins it, and stops at anything else."""
_OTHER_GROUPS = (r"([-+.\w]+)", r"([-+.,\d]+)", r"([-+.\d]+)", r"([-:.\d]+)")
_TIME_IN_WORDS = r"([\d.]+ ?[^\W\d]+(?:[ :]?[\d.]+ ?(?:[hms]|min|sec|ms)\b)*)"
_ANY_WORD = r"[-+.\w]+"
_PIECE = re.compile(
    r"(?P<space>\s+)|(?P<apostrophe>'s\b)|(?P<word>\+?[\w.-]+(?:(?<=\d[eE])\+\d+)?)|[━╸╺█▏▎▍▌▋▊▉#]+|."
)
_MOST_STARTS = 40


def for_name(name: str) -> str:
    """It reads the name's first number on every line that has one."""
    return rf'(?<![\w/.-]){_escaped(name)}[\s=:|"\x27]+{GROUP}'


def selecting(watch: Watch, reading: Reading, others: Sequence[Reading]) -> str | None:
    """The shortest pattern that finds `reading` on its line, and none of `others` on theirs."""
    for pattern in _candidates(watch, reading):
        finder = Finder(re.compile(pattern))
        found = finder.find(reading.line, 0, len(reading.line))
        if len(found) == 1 and _is_at(found[0].number, reading):
            if repr(found[0].quantity.value) != repr(reading.value):
                continue
            elsewhere = (
                _is_at(match.number, other)
                for other in others
                for match in finder.find(other.line, 0, len(other.line))
            )
            if not any(elsewhere):
                return pattern
    return None


def _is_at(place: int, reading: Reading) -> bool:
    return reading.span is not None and reading.span[1] == place


def _candidates(watch: Watch, reading: Reading) -> Iterator[str]:
    if reading.span is None:
        return
    line, (start, number, end) = reading.line, reading.span
    has_words = reading.unit.startswith("s") and " " in line[number:end]
    groups = (_TIME_IN_WORDS,) * has_words + (GROUP, *_OTHER_GROUPS)
    if not reading.unit.startswith("s") or "/" in reading.unit:
        end = number + len(re.split(r"[\s%/]", line[number:end])[0])
    tail = _general(line[end:].rstrip(), watch) + r"\s*$"
    if reading.kind.startswith(IN_A_COLUMN):
        head = _general(line[:number].lstrip(), watch)
        yield from (rf"^\s*{head}{group}{tail}" for group in groups)
        return
    name = str(watch.wanted[reading.metric])
    label = _escaped(name) + _general(line[start + len(name) : number], watch)
    label += " *" * label.endswith(("(", "=", ":"))
    words = [match.start() for match in re.finditer(r"(?<!\S)\S", line[: start + 1])]
    heads = [r"(?<!\S)" + _general(line[each:start], watch) for each in words[::-1][:_MOST_STARTS]]
    # A head that starts with a number would also fit a line that has a word there.
    heads = [head for head in heads if not head.startswith(rf"(?<!\S){_ANY_WORD} ")]
    heads.append(r"^\s*" + _general(line[:start].lstrip(), watch))
    for ending, head, group in itertools.product(("", tail), heads, groups):
        yield head + label + group + ending


def _general(text: str, watch: Watch) -> str:
    """A pattern for `text` that also fits other numbers, dates and values of parameters."""

    def general(piece: re.Match[str]) -> str:
        if piece["space"]:
            return r"\s+" if piece[0].strip(" ") else " +"
        if piece["apostrophe"] or piece[0] == "'":
            # A quote would make the pattern hard to read in a shell's quotes.
            return piece[0].replace("'", ".")
        if piece["word"] and re.search(r"\w", piece[0]):
            is_label = kinds.is_label(piece[0], watch.parameters) or kinds.leading_split(piece[0])
            if not is_label and (counted := re.fullmatch(r"([^\W\d]{3,})\d+", piece[0])):
                return rf"{counted[1]}\d+"
            # A number may be padded to a width.
            padding = " *" * text.endswith(tuple("([=:"), 0, piece.start())
            return _escaped(piece[0]) if is_label else padding + _ANY_WORD
        return _escaped(piece[0]) if len(piece[0]) == 1 and piece[0].isprintable() else r"\S+"

    return _PIECE.sub(general, text)


def _escaped(text: str) -> str:
    """Python's own `re.escape` also escapes spaces and dashes, which makes it hard to read."""
    return re.sub(r"[\\.^$*+?()\[\]{}|]", r"\\\g<0>", text)
