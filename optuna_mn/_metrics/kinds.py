"""Telling apart lines that may mean different things, such as training and validation.

A number's kind is the words that lead up to it on its line. Whatever comes and goes between lines
of one kind is left out: numbers, dates, paths, remarks and the values of parameters.
"""

from __future__ import annotations

import calendar
import functools
import re
from collections.abc import Iterable

SPLITS = frozenset(
    re.findall(
        r"\w+",
        "train training val valid validation validate validating dev eval evaluation test testing "
        "holdout ema swa teacher student",
    )
)
"""The words that say which data or which copy of a model was measured. They are never a remark."""
_AROUND_A_SPLIT = frozenset(("on", "the", "set", "data", "split", "mode", "phase", "model"))
_DATES = (*calendar.month_name, *calendar.month_abbr, *calendar.day_name, *calendar.day_abbr)
_PASSING = frozenset(
    re.findall(
        r"\w+",
        f"{' '.join(_DATES).lower()} sept am pm nan inf infinity none null true false "
        "lr learning_rate debug info warn warning "
        "ns us ms s sec secs second seconds min mins minute minutes "
        "h hour hours day days kb mb gb kib mib gib",
    )
)
_ZEROS = str.maketrans("123456789", "0" * 9)
_TOKEN = re.compile(r"[\w./\\-]+")
# As in "optimizer=adam" and "ckpt=best.pt", but not "epoch=3" or "grad=nan".
_SETTING = re.compile(r"""(?<![\w./-])[\w./-]+=["']?(?!nan\b|inf\b)((?:[^\W\d]|\.*/)[\w./-]*)""")
_GOOD_NEWS = r"\b(?:best|improv|sav|record)"
_REMARK = re.compile(
    rf"\([^()]*\) | \[ [^\[\]0]* {_GOOD_NEWS} [^\[\]]* \] | \b[a-z][a-z\ ]{{0,40}}!", re.VERBOSE
)
_CLAUSE_END = re.compile(r"[,;|()\[\]]|\s\s| - ")


def kind_of(before: str, after: str, parameters: frozenset[str]) -> str:
    """`before` is the text up to the metric's name, and `after` is what follows its number."""
    return _kind_of(before.translate(_ZEROS), after.translate(_ZEROS), parameters)


def words_in(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"[^\W\d]+", text.lower()))


def is_label(token: str, parameters: frozenset[str]) -> bool:
    """Whether this word stands on every line of its kind."""
    word = token.lower().strip(".-")
    if word in SPLITS:
        return True
    is_plain = re.fullmatch(r"[^\W\d]+(?:-[^\W\d]+)*", word) is not None
    return is_plain and word not in _PASSING and not words_in(word) <= parameters


def leading_split(word: str) -> str | None:
    """That of "valid_0" or "val/acc", but not of a file such as "test.txt"."""
    first = re.split(r"[\d_/-]", word.lower())[0]
    return first if first in SPLITS and "." not in word else None


def splits_in(kind: str) -> frozenset[str]:
    return words_in(kind) & SPLITS


def name_other_splits(kind: str, other: str) -> bool:
    return bool((own := splits_in(kind)) and (theirs := splits_in(other)) and own != theirs)


@functools.lru_cache(256)
def _kind_of(before: str, after: str, parameters: frozenset[str]) -> str:
    before = before.lower()
    words = {word for remark in _REMARK.findall(before) for word in _named_splits(remark)}
    words.update(_named_splits(after.lower()))
    words.update(SPLITS.intersection(_SETTING.findall(f"{before} {after.lower()}")))
    for token in _TOKEN.findall(_SETTING.sub(" ", _REMARK.sub(" ", before))):
        word = token.strip(".-")
        if is_label(word, parameters):
            words.add(word)
        elif split := leading_split(word):
            words.add(split)
    return " ".join(sorted(words))


def _named_splits(text: str) -> list[str]:
    """Those that a clause names and says nothing more of, as "(test)" and "on the test set" do."""
    clauses = (set(re.findall(r"[\w/]+", clause)) for clause in _CLAUSE_END.split(text))
    named = (words - _AROUND_A_SPLIT for words in clauses)
    return [word for words in named if words <= SPLITS for word in words]


class SplitColumn:
    """The columns and keys of a file make no kinds, but a cell that says "train" or "val" does."""

    _SPELLINGS = SPLITS | {spelt for each in SPLITS for spelt in (each.title(), each.upper())}

    def __init__(self) -> None:
        self._kind = ""

    def kind_of(self, cells: Iterable[str]) -> str:
        """A row that names no split is like the one before it."""
        if named := self._SPELLINGS.intersection(cells):
            self._kind = " ".join(sorted(named)).lower()
        return self._kind
