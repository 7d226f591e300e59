"""Reading a command's metrics in a supervisor, so that only numbers cross to the driver."""

from __future__ import annotations

import contextlib
import copy
import math
import os
import time
from collections.abc import Callable, Iterator

from optuna_mn._cluster.wire import messages
from optuna_mn._metrics import Found, Reading, UnreadableError, Watch
from optuna_mn._metrics.curve import Curve
from optuna_mn._metrics.metric_files import MetricFiles
from optuna_mn._metrics.text_reader import TextReader

_END_OF_LOG = 1 << 18
_PAUSE = 0.2
# On a slow file system the pause grows, so that looking for files takes a small part of the time.
_PAUSE_PER_SECOND = 20
_LONGEST_PAUSE = 5.0


class Watcher:
    """It reads the rank's output, or else its metric files. Make it before the program starts."""

    def __init__(self, watch: Watch, send: Callable[[object], None]) -> None:
        self._send = send
        self._curve = Curve(watch)
        self._printed = TextReader(Watch(()) if watch.file else watch)
        self._files = MetricFiles(watch, skips_old=True) if watch.file else None
        self._topics_sent: set[str] = set()
        self.look_at = 0.0 if watch.file else math.inf
        """When `look` is next due."""
        self._pieces: Iterator[list[Found]] | None = None
        """What is left of the current look at the files."""
        self._is_last_look = False

    def on_output(self, data: bytes) -> None:
        self._pass_on(self._printed.feed(data))

    def tail(self) -> str:
        return self._printed.tail()

    def look(self, *, is_last: bool = False) -> bool:
        """Read one piece of the files, and return whether that was all there is for now."""
        if not self._files:
            return True
        if self._pieces is None or (is_last and not self._is_last_look):
            self._pieces, self._is_last_look = self._files.read(is_last=is_last), is_last
        began = time.monotonic()
        try:
            found = next(self._pieces, None)
        except UnreadableError as error:
            self._send(messages.Unreadable(str(error)))
            self._files, self.look_at = None, math.inf
            return True
        if found is not None:
            self._pass_on(found)
            return False
        now, self._pieces = time.monotonic(), None
        pause = min(max(_PAUSE, _PAUSE_PER_SECOND * (now - began)), _LONGEST_PAUSE)
        self.look_at = math.inf if is_last else now + pause
        return True

    @property
    def pieces_read(self) -> int:
        return self._files.pieces_read if self._files else 0

    def preview(self) -> None:
        """Tell the driver what the values are, if nothing more is written."""
        # A process that the rank has left behind may yet finish the last line.
        curve = copy.deepcopy(self._curve)
        for found in self._rest():
            curve.add(found)
        self._send(messages.Output(curve.values, []))

    def finish(self) -> None:
        """The program has exited with 0, and no process is left to write."""
        while not self.look(is_last=True):
            pass
        self._pass_on(self._rest())
        curve = self._curve
        names = (self._files or self._printed).names() if curve.lacks_a_name else []
        curve.finish(names)
        self._send_warnings()
        self._send(messages.Output(curve.values, names, bool(self.pieces_read)))

    def _rest(self) -> list[Found]:
        try:
            return self._files.rest() if self._files else copy.deepcopy(self._printed).finish()
        except UnreadableError as error:
            self._send(messages.Unreadable(str(error)))
            return []

    def _pass_on(self, items: list[Found]) -> None:
        reports = [
            (step, found.value)
            for found in items
            if (step := self._curve.add(found)) is not None and isinstance(found, Reading)
        ]
        self._send_warnings()
        if reports:
            self._send(messages.Reports(reports))

    def _send_warnings(self) -> None:
        for topic, text in self._curve.warnings.items():
            if topic not in self._topics_sent:
                self._topics_sent.add(topic)
                self._send(messages.Warn(topic, text))


def found_in_log(watch: Watch, log: str) -> messages.Output:
    """What the end of a rank's log would have come to, had that rank been read."""
    reader, curve = TextReader(watch), Curve(watch)
    with contextlib.suppress(OSError), open(log, "rb") as file:
        file.seek(max(0, os.path.getsize(log) - _END_OF_LOG))
        for found in reader.feed(file.read(_END_OF_LOG)) + reader.finish():
            curve.add(found)
    return messages.Output(curve.values, reader.names())
