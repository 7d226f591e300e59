"""Reading a table that a program prints among other text, by the names in its header."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from optuna_mn._metrics.finder import Match
from optuna_mn._metrics.numbers import in_cell

_BARS, _TABS, _COMMAS = map(re.compile, (r"[^|│┃]+", r"[^\t]+", r"[^,]+"))
_PHRASES, _WORDS = re.compile(r"\S+(?: \S+)*"), re.compile(r"\S+")
# The ways to find the cells of a header, and those of its rows.
_SPLITS = (
    (_BARS, _BARS),
    (_TABS, _TABS),
    (_PHRASES, _PHRASES),
    (_PHRASES, _WORDS),
    (_WORDS, _WORDS),
    (_COMMAS, _COMMAS),
)
_NUMERIC = re.compile(r"\s*[-+]?(?:\.?\d|(?i:nan|inf)\b)")
_ALIGNED = re.compile(r"[|│┃\t]|\S  +\S")
_HAS_NUMBER = re.compile(r"(?<!\w)\d")
_TEXT = re.compile(r"\w")
_LONGEST_HEADER = 2000


class _Layout(NamedTuple):
    cell: re.Pattern[str]
    width: int
    columns: dict[int, int]
    """The column of each name that the header has, by that name's place."""
    is_aligned: bool

    def split(self, line: str) -> list[re.Match[str]] | None:
        """The cells of `line`, if it is a row. A remark may follow them."""
        cells = _cells(self.cell, line)
        cells, remark = cells[: self.width], cells[self.width :]
        filled = [cell[0] for cell in cells if not cell[0].isspace()]
        numbers = sum(1 for cell in filled if _NUMERIC.match(cell))
        # Under a line that may be a sentence, only a line of nothing but numbers is a row.
        is_numeric = 2 * numbers > len(filled) if self.is_aligned else numbers == self.width
        is_row = len(cells) == self.width and not any(_NUMERIC.match(each[0]) for each in remark)
        return cells if is_row and is_numeric else None


class PrintedTable:
    """A header is a line with no number that a row follows. Other lines may come between rows."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._layout: _Layout | None = None
        self._line_before = ""
        """The last line, if it may be a header."""
        self._lines_since_row = 0

    @property
    def is_open(self) -> bool:
        return bool(self._layout or self._line_before)

    def read(self, line: str) -> dict[int, Match] | None:
        """If `line` is a row, its number for each name that has one, by that name's place."""
        if not _TEXT.search(line):
            self._lines_since_row += 1
            return None
        header, self._line_before = self._line_before, ""
        layouts = self._layouts(header) if header and _HAS_NUMBER.search(line) else ()
        layout = next((each for each in layouts if each.split(line)), None)
        # A sentence between two rows may have as many words as they have cells.
        if layout and (layout.columns or layout.is_aligned or self._lines_since_row > 1):
            self._layout = layout if layout.columns else None
        if not (self._layout and (cells := self._layout.split(line))):
            matters = self._layout or any(name and name in line for name in self._names)
            self._line_before = line if matters and len(line) < _LONGEST_HEADER else ""
            self._lines_since_row += 1
            return None
        self._lines_since_row = 0
        found = ((place, cells[column]) for place, column in self._layout.columns.items())
        return {place: match for place, cell in found if (match := _number_in(cell))}

    def _layouts(self, header: str) -> Iterator[_Layout]:
        is_aligned = _ALIGNED.search(header) is not None
        for text in dict.fromkeys((header, header.lstrip("# "))):
            for of_header, of_rows in _SPLITS:
                cells = [cell[0].strip() for cell in _cells(of_header, text)]
                if len(cells) > 1 and not any(map(in_cell, cells)):
                    names = enumerate(self._names)
                    columns = {n: cells.index(name) for n, name in names if name and name in cells}
                    yield _Layout(of_rows, len(cells), columns, is_aligned)


def _cells(cell: re.Pattern[str], line: str) -> list[re.Match[str]]:
    return list(cell.finditer(line, len(line) - len(line.lstrip()), len(line.rstrip())))


def _number_in(cell: re.Match[str]) -> Match | None:
    text = cell[0].strip()
    start = cell.start() + cell[0].find(text)
    # A count such as 3/10 is read as 3.
    quantity = in_cell(text) or in_cell(text := re.sub(r"/\d+$", "", text))
    return quantity and Match(start, start, start + len(text), quantity)
