"""Reading a command's metrics in a supervisor, so that only numbers cross to the driver."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Callable

from optuna_mn._cluster.command.reading import Found, Reading, Watch
from optuna_mn._cluster.command.reading.curve import Curve
from optuna_mn._cluster.command.reading.text import TextReader
from optuna_mn._cluster.wire import messages

_END_OF_LOG = 1 << 18


class Watcher:
    def __init__(self, watch: Watch, send: Callable[[object], None]) -> None:
        self._send = send
        self._curve = Curve(watch)
        self._printed = TextReader(watch)
        self._topics_sent: set[str] = set()

    def on_output(self, data: bytes) -> None:
        self._pass_on(self._printed.feed(data))

    def tail(self) -> str:
        return self._printed.tail()

    def preview(self) -> None:
        """Tell the driver what the values are, if nothing more is written."""
        # A process that the rank has left behind may yet finish the last line.
        curve = copy.deepcopy(self._curve)
        for found in self._rest():
            curve.add(found)
        self._send(messages.Output(curve.values, []))

    def finish(self) -> None:
        """The program has exited with 0, and no process is left to write."""
        self._pass_on(self._rest())
        names = self._printed.names() if self._curve.lacks_a_name else []
        self._curve.finish(names)
        self._send_warnings()
        self._send(messages.Output(self._curve.values, names))

    def _rest(self) -> list[Found]:
        return copy.deepcopy(self._printed).finish()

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
