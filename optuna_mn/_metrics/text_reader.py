"""Finding metrics in text, as it arrives."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator

from optuna_mn._metrics import LONGEST_KEPT, MOST_REPORTS, Found, Reading, Source, Watch
from optuna_mn._metrics.finder import ANY_NAME, Finder, Match, next_numbers
from optuna_mn._metrics.kinds import kind_of
from optuna_mn._metrics.printed_tables import PrintedTable
from optuna_mn._metrics.screen import Line, Screen
from optuna_mn._metrics.steps import Steps

IN_A_COLUMN = "column:"
"""The start of the kind of a table's row."""

# W&B ends a run with a summary that keeps five decimals. Nothing but this mark shows that.
SUMMARY = "wandb: "
_MOST_NAMES = 40
_LONGEST_REMARK = 80
_PROGRESS_BAR = re.compile(r"%\||━|\dit \[\d+:\d\d|\[=+>?\.*\]|\[>\.*\]")
_UNFINISHED_BAR = re.compile(r"(?<!\d)\d\d?%\|")
_RANK = re.compile(r"(?i)(?<![^\W_])rank[ _:=]*(\d{1,9})(?!\.?\d)")
_OPENING = re.compile(r"\D{3,}")

Placed = tuple[int, Reading]
"""A reading, and where on its line it starts."""


class TextReader:
    """Give it the output in pieces of any size.

    With `redraws`, a carriage return starts a line again, as on a terminal. Otherwise it ends one.
    """

    def __init__(self, watch: Watch, *, redraws: bool = True) -> None:
        self._screen = Screen(redraws=redraws)
        self._metrics = [_Metric(watch, index) for index in range(len(watch.wanted))]
        self._step_finder = None if watch.step is None else Finder(watch.step, is_step=True)
        self._steps = Steps()
        finders = [each.finder for each in self._metrics]
        self._names = [each.name for each in (*finders, self._step_finder) if each]
        """A pattern's is empty, and so is in any text."""
        self._table = PrintedTable(self._names)
        self._may_have_ranges = any(each.holds_ranges for each in self._metrics)

    def feed(self, data: bytes) -> list[Found]:
        found = self._read_lines(text) if (text := self._screen.feed(data)) else []
        if part := self._screen.part_of_long_line():
            found += self._read_line(part)
        return found

    def finish(self) -> list[Found]:
        """Read what is left when the output has ended."""
        found = self._read_lines(self._screen.finish()) + self._steps.finish()
        return found + [reading for metric in self._metrics for reading in metric.release()]

    def tail(self) -> str:
        return self._screen.tail()

    def names(self) -> list[str]:
        """The names that had a number beside them lately, the most frequent first."""
        lines = self._screen.recent_text().splitlines()
        found = (match["name"] for line in lines for match in ANY_NAME.finditer(line))
        return [name for name, _ in collections.Counter(found).most_common(_MOST_NAMES)]

    def _matters(self, text: str) -> bool:
        if any(map(text.__contains__, self._names)):
            return True
        return self._table.is_open or self._steps.is_above or bool(self._steps.waiting)

    def _read_lines(self, text: str) -> list[Found]:
        if not self._matters(text):
            self._screen.skip()
            return []
        found: list[Found] = []
        for line in self._screen.lines_in(text):
            if self._matters(line.text):
                for part in self._of_each_rank(line):
                    found += self._read_line(part)
        return found

    def _of_each_rank(self, line: Line) -> list[Line]:
        """Ranks that share a terminal may each print their line before any of them ends it."""
        text, name = line.text, self._names[0] if self._names else ""
        opening = name and text.count(name) > 1 and not line.start and _OPENING.match(text)
        if opening and text.count(opening[0]) > 1:
            parts = re.split(rf"(?<=[\d%)\]}}])(?={re.escape(opening[0])})", text)
            return [Line(part, 0, len(part), line.is_overwritten) for part in parts]
        return [line]

    def _read_line(self, line: Line) -> list[Found]:
        text, start, stop, _ = line
        found: list[Found] = []
        placed: list[Placed] = []
        has_a_name = False
        for metric in self._metrics:
            if matches := metric.finder.find(text, start, stop):
                has_a_name = True
                placed += metric.in_text(line, matches, is_live=self._screen.is_live)
            elif not start and stop == len(text) and metric.only in text and "," in text:
                found += metric.finder.decimal_comma(text)
        steps = self._step_finder.find(text, start, stop) if self._step_finder else []
        if not (has_a_name or steps) and (row := self._table.read(text)):
            steps = list(filter(None, [row.pop(len(self._metrics), None)]))
            for index, match in row.items():
                placed += self._metrics[index].in_column(text, match)
        if self._step_finder:
            found += self._steps.assign(text, placed, steps)
        else:
            found += [reading for _, reading in placed]
        return self._without_ranges(found) if self._may_have_ranges else found

    def _without_ranges(self, found: list[Found]) -> list[Found]:
        kept: list[Found] = []
        for each in found:
            kept += self._metrics[each.metric].sift(each) if isinstance(each, Reading) else [each]
        return kept


class _Metric:
    """Describes each number of one metric: its kind of line, and whether that is redrawn."""

    def __init__(self, watch: Watch, index: int) -> None:
        self.finder = Finder(watch.wanted[index])
        self.holds_ranges = self.finder.name[-1:].isdigit()
        """Whether `sift` must still see each reading."""
        self.only = watch.only or ""
        self._watch = watch
        self._index = index
        self._on_bar: str | None = None
        """What a line that is redrawn last showed."""
        self._overwritten: str | None = None
        """The kind of its last line, if that was drawn over and did not look like a bar."""
        self._has_rank_0 = False
        self._possible_ranges: list[Reading] = []
        self._has_another_form = False

    def in_text(self, line: Line, matches: list[Match], *, is_live: bool) -> list[Placed]:
        text = line.text
        if self._is_left_out(text, matches[0]):
            return []
        if self.finder.name:
            numbers = list(self._with_kinds(text, matches))
            kind = numbers[0][1]
        else:
            numbers, kind = [(match, "") for match in matches], ""
        source = self._source_of(line, kind, is_live)
        if source is Source.REDRAWN:
            before, self._on_bar = self._on_bar, repr([each.quantity for each in matches])
            if self._on_bar == before:
                return []
        if not self.finder.name:
            source = Source.PLAIN
        return [self._placed(text, match, kind, source) for match, kind in numbers]

    def in_column(self, text: str, match: Match) -> list[Placed]:
        kind = IN_A_COLUMN + kind_of(text[: match.start], "", self._watch.parameters)
        return (
            []
            if self._is_left_out(text, match)
            else [self._placed(text, match, kind, Source.PLAIN)]
        )

    def sift(self, reading: Reading) -> list[Reading]:
        """Hold back the 0.95 of "mAP_0.5:0.95" until it is known whether that is a name.

        It is a value if it ever changes, and a name if the metric is also printed in another way.
        """
        if not (self.holds_ranges and reading.span):
            return [reading]
        (start, number, end), held = reading.span, self._possible_ranges
        if reading.line[start:number] != f"{self.finder.name}:":
            self._has_another_form = True
            return [reading]
        is_as_before = not held or (held[0].value == reading.value and len(held) < MOST_REPORTS)
        if is_as_before and self.finder.may_end_a_range(reading.line[number:end]):
            held.append(reading)
            return []
        self.holds_ranges = False
        return [*self.release(), reading]

    def release(self) -> list[Reading]:
        held, self._possible_ranges = self._possible_ranges, []
        return [] if self._has_another_form else held

    def _is_left_out(self, text: str, first: Match) -> bool:
        """Under a launcher all ranks share the terminal, and only the first one's lines count."""
        if self.only not in text and self._index < len(self._watch.metrics):
            return True
        if not (self.finder.name and ("ank" in text or "ANK" in text)):
            return False
        rank = int(match[1]) if (match := _RANK.search(text, 0, first.start)) else None
        self._has_rank_0 |= rank == 0
        return bool(rank) and self._has_rank_0

    def _with_kinds(self, text: str, matches: list[Match]) -> Iterator[tuple[Match, str]]:
        start, parameters = 0, self._watch.parameters
        for place, match in enumerate(matches):
            # What stands between two of its numbers belongs to the second one.
            after = text[match.end : match.end + _LONGEST_REMARK] if match is matches[-1] else ""
            kind = kind_of(
                text[max(start, match.start - LONGEST_KEPT) : match.start], after, parameters
            )
            kind += f" #{place + 1}" * bool(place)
            yield match, kind
            for further, other in enumerate(next_numbers(text, match), 1):
                yield other, f"{kind} +{further}"
            start = match.end

    def _source_of(self, line: Line, kind: str, is_live: bool) -> Source:
        is_a_bar = _is_a_bar(line.text)
        is_last_drawing = kind == self._overwritten
        self._overwritten = kind if line.is_overwritten and not is_a_bar else None
        if line.text.startswith(SUMMARY):
            return Source.SUMMARY
        if line.is_overwritten or is_last_drawing:
            return Source.REDRAWN
        if is_a_bar and (self._on_bar or is_live or _UNFINISHED_BAR.search(line.text)):
            return Source.REDRAWN
        return Source.LAST_DRAWING if is_a_bar else Source.PLAIN

    def _placed(self, text: str, match: Match, kind: str, source: Source) -> Placed:
        if source is Source.PLAIN and self.only not in text:
            source = Source.UNCHOSEN
        cut = max(0, min(match.start, match.end - LONGEST_KEPT))
        span = (match.start - cut, match.number - cut, match.end - cut)
        value, unit, is_scaled = match.quantity
        line = text[cut : match.end + LONGEST_KEPT]
        return match.start, Reading(
            self._index, value, None, line, kind, unit, is_scaled, span, source
        )


def _is_a_bar(text: str) -> bool:
    """It is many times faster to look for text than for a pattern."""
    may_be = "%|" in text or "━" in text or "it [" in text or "[=" in text or "[>" in text
    return may_be and _PROGRESS_BAR.search(text) is not None
