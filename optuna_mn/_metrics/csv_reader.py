"""Finding metrics in CSV or TSV, as it arrives."""

from __future__ import annotations

import csv
import re
import shlex
from collections.abc import Iterator

from optuna_mn._metrics import (
    LONGEST_KEPT,
    MOST_KEYS,
    MOST_REPORTS,
    Ambiguity,
    Found,
    Notice,
    Reading,
    Source,
    UnreadableError,
    Watch,
    decoder,
    not_a_number,
    to_step,
    with_lines,
)
from optuna_mn._metrics.kinds import SplitColumn
from optuna_mn._metrics.numbers import in_cell

LONGEST_ROW = 4 << 20
_DELIMITERS = ",\t;|"
_OPENING = 1 << 16
# A row that starts with one of these, under rows that start with a number, sums those up.
_TOTALS = ("mean", "average", "avg", "median", "std", "min", "max", "sum", "total")
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+(?:[eE][-+]?\d+)?%?")
_DECIMAL_POINT = re.compile(r"[-+]?[\d,]*\.\d+(?:[eE][-+]?\d+)?%?")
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
        self._columns: list[tuple[int, int, bool]] = []
        """Each metric's place in `Watch.wanted`, its column, and whether it has several."""
        self._first_cell = ""
        self._split = SplitColumn()
        self._decimal_mark = ""
        """It is known once a cell has shown it."""
        self._undecided: list[tuple[list[str], str, int | None]] = []
        """The rows from the first with a number such as 1,234, while that mark is not known."""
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
            text = with_lines("a quote is never closed", [unfinished], "Nothing after it is read.")
            found.append(Ambiguity(text))
        if self._undecided:
            found.append(self._unknown_comma())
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
            self._take_header(_names(cells))
            return
        if len(cells) > len(self._header) and "".join(cells[len(self._header) :]).strip():
            what = f"a row has more cells than the header's {len(self._header)}"
            advice = "Such rows are not read. Is there a decimal comma, or a column with no name?"
            yield Notice("long row", with_lines(what, [text], advice), hides_a_value=True)
            return
        if self._first_cell[-1:].isdigit() and cells[0].strip().lower() in _TOTALS:
            return
        self._first_cell = cells[0].strip() or self._first_cell
        if self._step_column is not None and self._step_column < len(cells):
            quantity = in_cell(cells[self._step_column])
            step = to_step(quantity and quantity.value)
            self._step = self._step if step is None else step
        is_undecided = bool(self._undecided)
        if not self._decimal_mark and ("." in text or "," in "".join(cells)):
            self._decimal_mark = _decimal_mark_in(cells)
            is_undecided |= not self._decimal_mark and self._has_unknown_comma(cells)
        if not is_undecided:
            yield from self._read_metrics(cells, text, self._step)
            return
        self._undecided.append((cells, text, self._step))
        if self._decimal_mark:
            rows, self._undecided = self._undecided, []
            for row in rows:
                yield from self._read_metrics(*row)
        elif len(self._undecided) > MOST_REPORTS:
            yield self._unknown_comma()

    def _has_unknown_comma(self, cells: list[str]) -> bool:
        own = (cells[column] for _, column, _ in self._columns if column < len(cells))
        return any(_THOUSANDS.fullmatch(cell.strip()) for cell in own)

    def _unknown_comma(self) -> Ambiguity:
        (_, text, _), self._undecided = self._undecided[0], []
        what = "the comma in this number may mark decimals or thousands, and no other cell tells"
        return Ambiguity(with_lines(what, [text], "Have the program write it with none."))

    def _is_header(self, cells: list[str], text: str) -> bool:
        """A program that resumes may write its header again, and with other columns."""
        if not self._header:
            return True
        if not any(str(name) in text for name in self._watch.metrics):
            return False
        return self._has_a_metric(_names(cells)) and all(in_cell(each) is None for each in cells)

    def _take_header(self, names: list[str]) -> None:
        while names and not names[-1]:
            names.pop()
        step = str(self._watch.step or "")
        self._header = names
        self._step_column = names.index(step) if step and step in names else None
        self._columns = [
            (index, column, names.count(name) > 1)
            for index, wanted in enumerate(self._watch.wanted)
            for column, name in enumerate(names)
            if name == wanted
        ]

    def _read_metrics(self, cells: list[str], text: str, step: int | None) -> Iterator[Found]:
        source = Source.PLAIN if (self._watch.only or "") in text else Source.UNCHOSEN
        for index, column, has_twins in self._columns:
            cell = cells[column].strip() if column < len(cells) else ""
            if not cell or (source is Source.UNCHOSEN and index < len(self._watch.metrics)):
                continue
            if "," in cell and not (self._decimal_mark == "." and _THOUSANDS.fullmatch(cell)):
                cell = cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell
            if (quantity := in_cell(cell)) is None:
                yield from not_a_number(cell, text)
                continue
            if len(cells) < len(self._header):
                what = f"a row has fewer cells than the header's {len(self._header)}"
                advice = f"The missing ones are taken to be the last, so {cell} is used."
                yield Notice("short row", with_lines(what, [text], advice))
            kind = self._split.kind_of(cells)
            value, unit, is_scaled = quantity
            line = text[:LONGEST_KEPT].strip()
            reading = Reading(index, value, step, line, kind, unit, is_scaled, None, source)
            yield self._as_one_of_twins(reading, column) if has_twins else reading

    def _as_one_of_twins(self, reading: Reading, column: int) -> Reading:
        mark = "\\t" if self._delimiter == "\t" else self._delimiter
        pattern = f'^(?:[^{mark}]*[{mark}]){{{column}}}[ "]*([^{mark}"]+)'
        selectors = (f"add  --pattern {shlex.quote(pattern)}",) * (len(self._watch.wanted) == 1)
        return reading._replace(kind=f"{reading.kind} #{column}", selectors=selectors)


def _decimal_mark_in(cells: list[str]) -> str:
    for cell in map(str.strip, cells):
        if _DECIMAL_POINT.fullmatch(cell):
            return "."
        if _DECIMAL_COMMA.fullmatch(cell) and not _THOUSANDS.fullmatch(cell):
            return ","
    return ""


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
