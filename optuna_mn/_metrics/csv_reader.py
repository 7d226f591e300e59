"""Finding metrics in CSV or TSV, as it arrives."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator

from optuna_mn._metrics import (
    LONGEST_KEPT,
    MOST_KEYS,
    Found,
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

LONGEST_ROW = 4 << 20
_DELIMITERS = ",\t;|"
_OPENING = 1 << 16
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+(?:[eE][-+]?\d+)?%?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


class CsvReader:
    """The header is the first row that has a metric's name in a cell, so a title may precede it."""

    def __init__(self, watch: Watch) -> None:
        csv.field_size_limit(2 * LONGEST_ROW)
        self._watch = watch
        self._decoder = decoder()
        self._unfinished = ""
        self._opening = ""
        """The start of the file, whose names are listed if no header is found."""
        self._delimiter = ""
        self._header: list[str] = []
        self._columns: list[tuple[int, int]] = []
        """For each metric in the header, its place in the list of metrics and its column."""
        self._step_column: int | None = None
        self._step: int | None = None

    def feed(self, data: bytes) -> list[Found]:
        # Empty rows mean nothing, so each kind of line end can be made the same one.
        text = self._decoder.decode(data).replace("\r", "\n")
        self._opening += text[: _OPENING - len(self._opening)]
        whole, end, rest = (self._unfinished + text).rpartition("\n")
        found, unfinished = self._read([f"{line}\n" for line in whole.split("\n")] if end else [])
        self._unfinished = unfinished + rest
        if len(self._unfinished) > LONGEST_ROW:
            raise UnreadableError(
                f"a row is longer than the limit of {LONGEST_ROW >> 20} MiB. Is a quote left open?"
            )
        return found

    def finish(self) -> list[Found]:
        last, self._unfinished = self._unfinished, ""
        found, unfinished = self._read([last], may_be_cut=True)
        if unfinished.strip():
            what = "a quote is never closed"
            found.append(unclear("quote", what, [unfinished], "Nothing after it is read."))
        return found

    def names(self) -> list[str]:
        lines = [line for line in self._opening.split("\n") if line.strip()][:3]
        rows = [max(_splits(line).values(), key=len) for line in lines]
        cells = self._header or max(rows, key=len, default=[])
        return [cell for cell in cells if cell and in_cell(cell) is None][:MOST_KEYS]

    def _read(self, lines: list[str], *, may_be_cut: bool = False) -> tuple[list[Found], str]:
        """What the lines hold, and those of them that end inside a quoted cell."""
        start = 0 if self._delimiter else self._find_header(lines)
        found: list[Found] = []
        # The reader takes the added line into a row only if that row is still open.
        rows = csv.reader(
            [*lines[start:], "\n"], delimiter=self._delimiter or ",", skipinitialspace=True
        )
        first = start
        try:
            for cells in rows:
                end = first + rows.line_num
                text = "".join(lines[start:end])
                if end > len(lines):
                    return found, text
                if cells and not (may_be_cut and len(cells) < len(self._header)):
                    found += self._read_row(cells, text)
                start = end
        except csv.Error as error:
            raise UnreadableError(f"it is not CSV in UTF-8: {error}.") from None
        return found, ""

    def _find_header(self, lines: list[str]) -> int:
        """Choose the delimiter, and return the header's place, or else the number of lines."""
        for place, line in enumerate(lines):
            if any(str(name) in line for name in self._watch.metrics):
                splits = _splits(line)
                if fitting := [each for each in splits if self._has_a_metric(splits[each])]:
                    self._delimiter = max(fitting, key=lambda each: len(splits[each]))
                    return place
        return len(lines)

    def _has_a_metric(self, names: list[str]) -> bool:
        return any(name in names for name in self._watch.metrics)

    def _read_row(self, cells: list[str], text: str) -> Iterator[Found]:
        if self._is_header(cells, text):
            yield from self._take_header(_names(cells), text)
            return
        if len(cells) > len(self._header) and "".join(cells[len(self._header) :]).strip():
            what = f"a row has more cells than the header's {len(self._header)}"
            advice = "Such rows are not read. Is there a decimal comma, or a column with no name?"
            yield unclear("long row", what, [text], advice)
            return
        if self._step_column is not None and self._step_column < len(cells):
            step = to_step(in_cell(cells[self._step_column]))
            self._step = self._step if step is None else step
        if (self._watch.only or "") in text:
            yield from self._read_metrics(cells, text)

    def _is_header(self, cells: list[str], text: str) -> bool:
        """A program that resumes may write its header again, and with other columns."""
        if not self._header:
            return True
        if not any(str(name) in text for name in self._watch.metrics):
            return False
        return self._has_a_metric(_names(cells)) and all(in_cell(each) is None for each in cells)

    def _take_header(self, names: list[str], text: str) -> Iterator[Found]:
        while names and not names[-1]:
            names.pop()
        wanted = [*map(str, self._watch.metrics), str(self._watch.step or "")]
        *columns, step = [names.index(each) if each and each in names else None for each in wanted]
        self._header, self._step_column = names, step
        self._columns = [(index, each) for index, each in enumerate(columns) if each is not None]
        for name in filter(None, wanted):
            if names.count(name) > 1:
                what = f"several columns are named {name!r}"
                yield unclear("columns", what, [text], "The first is used. Rename the others.")

    def _read_metrics(self, cells: list[str], text: str) -> Iterator[Found]:
        for index, column in self._columns:
            cell = cells[column].strip() if column < len(cells) else ""
            is_unclear = _THOUSANDS.fullmatch(cell)
            if _DECIMAL_COMMA.fullmatch(cell) and (self._delimiter == ";" or not is_unclear):
                cell = cell.replace(",", ".")
            if (value := in_cell(cell)) is None:
                yield from not_a_number(cell, text)
                continue
            if is_unclear:
                what = f"the comma in {is_unclear[0]} may mark decimals or thousands"
                yield unclear(
                    "comma", what, [text], f"It is read as {value:g}. Write it with none."
                )
            if len(cells) < len(self._header):
                what = f"a row has fewer cells than the header's {len(self._header)}"
                advice = f"The missing ones are taken to be the last, so {value:g} is used."
                yield unclear("short row", what, [text], advice)
            kind = "row " + ("" if self._watch.only else kind_of(text))
            yield Reading(index, value, self._step, text[:LONGEST_KEPT].strip(), kind)


def _names(cells: list[str]) -> list[str]:
    """NumPy starts a header with a hash sign."""
    return [
        cell.strip() if place else cell.lstrip("# ").strip() for place, cell in enumerate(cells)
    ]


def _splits(line: str) -> dict[str, list[str]]:
    """The line's names under each delimiter."""
    line = line.replace("\0", "\ufffd")  # Python 3.10's reader refuses these.
    readers = {
        each: csv.reader([line], delimiter=each, skipinitialspace=True) for each in _DELIMITERS
    }
    return {each: _names(next(reader, [])) for each, reader in readers.items()}
