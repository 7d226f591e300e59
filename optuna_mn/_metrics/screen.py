"""Cutting a program's output into lines, and noting which of them a terminal would draw over."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator
from typing import NamedTuple

from optuna_mn._metrics import decoder

# A line that outgrows this is read in parts, which overlap by the longest match that is expected.
_LONG_LINE = 1 << 16
_OVERLAP = 1 << 10
_CONTEXT = 100
_RECENT_BYTES = 1 << 16
_TAIL_LINES, _TAIL_CHARACTERS = 20, 3000

_TERMINAL_CODES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\a\x1b\r\n]*(?:\a|\x1b\\)|\(B)")
_CURSOR = re.compile(r"\x1b\[\?25([hl])")
_LINE_END = re.compile(r"(\r?\r?\n|\r)")
# A program may print while tqdm's bar is still on the line.
_END_OF_BAR = re.compile(r"((?:%\|[^\r\n]*|it )\[\d+:\d\d[^\]\r\n]*\])(?=[^\r\n]*\w)")


class Line(NamedTuple):
    text: str
    start: int
    stop: int
    """Only a match that begins between `start` and `stop` is new."""
    is_overwritten: bool


class Screen:
    """Give it the output in pieces of any size. Its memory is bounded, however long a line is.

    With `redraws`, a carriage return starts a line again, as on a terminal. Otherwise it ends one.
    """

    def __init__(self, *, redraws: bool) -> None:
        self.is_live = False
        """Whether the cursor was hidden in the last piece, as while several lines are redrawn."""
        self._is_hidden = False
        self._redraws = redraws
        self._decoder = decoder()
        self._unfinished = ""
        self._read_up_to = 0
        """How much of the unfinished line has been read already."""
        self._recent: collections.deque[bytes] = collections.deque()
        self._recent_size = 0

    def feed(self, data: bytes) -> str:
        """Return the lines that are now whole, for `lines_in`."""
        self._remember(data)
        text = self._unfinished + self._decoder.decode(data)
        self.is_live = self._is_hidden
        if "\x1b" in text and (changes := _CURSOR.findall(text)):
            self.is_live, self._is_hidden = self.is_live or "l" in changes, changes[-1] == "l"
        text = _without_codes(text)
        # A carriage return at the very end may yet turn out to be half of a line's end.
        settled = len(text) - (2 if text.endswith("\r\r") else text.endswith("\r"))
        cut = max(text.rfind("\n", 0, settled), text.rfind("\r", 0, settled)) + 1
        self._unfinished = text[cut:]
        return text[:cut]

    def finish(self) -> str:
        text, self._unfinished = self._unfinished, ""
        return text if text.endswith("\r") else text + "\n"

    def lines_in(self, text: str) -> Iterator[Line]:
        start, self._read_up_to = self._read_up_to, 0
        if "\r" in text:
            parts = _LINE_END.split(text)
            lines, ends = parts[:-1:2], parts[1::2]
        else:
            lines = text.split("\n")[:-1]
            ends = ["\n"] * len(lines)
        for line, end in zip(lines, ends, strict=True):
            if not start and ("%|" in line or "it [" in line) and (bar := _END_OF_BAR.search(line)):
                yield Line(line[: bar.end()], 0, bar.end(), True)
                line = line[bar.end() :]
            yield Line(line, start, len(line), self._redraws and end == "\r")
            start = 0

    def skip(self) -> None:
        """Call it in place of `lines_in`."""
        self._read_up_to = 0

    def part_of_long_line(self) -> Line | None:
        if len(line := self._unfinished) <= _LONG_LINE:
            return None
        start, stop = self._read_up_to, len(line) - _OVERLAP
        # A little of what was read stays, to show what adjoins the next name.
        self._unfinished, self._read_up_to = line[stop - _CONTEXT :], _CONTEXT
        return Line(line, start, stop, False)

    def tail(self) -> str:
        """The end of the output as a terminal would show it, with what was drawn over left out."""
        lines = (line.rstrip().rpartition("\r")[2] for line in self.recent_text().split("\n"))
        return "\n".join(list(filter(None, lines))[-_TAIL_LINES:])[-_TAIL_CHARACTERS:]

    def recent_text(self) -> str:
        return _without_codes(b"".join(self._recent)[-_RECENT_BYTES:].decode(errors="replace"))

    def _remember(self, data: bytes) -> None:
        self._recent.append(data)
        self._recent_size += len(data)
        while self._recent_size - len(self._recent[0]) >= _RECENT_BYTES:
            self._recent_size -= len(self._recent.popleft())


def _without_codes(text: str) -> str:
    return _TERMINAL_CODES.sub("", text) if "\x1b" in text else text
