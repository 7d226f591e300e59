"""The terminal to which a command's first rank writes. It lives in that rank's supervisor.

A C program holds its output back unless that goes to a terminal. The supervisor copies the output
to the log and reads the metrics here, so only numbers cross to the driver.
"""

from __future__ import annotations

import contextlib
import copy
import errno
import fcntl
import os
import struct
import termios
import tty
from collections.abc import Callable

from optuna_mn._cluster.command.reading import Reading, Watch
from optuna_mn._cluster.command.reading.text import TextReader
from optuna_mn._cluster.wire import messages

# Wide enough that a progress bar does not cut its metrics off.
_ROWS, _COLUMNS = 100, 240
_CHUNK = 1 << 16
_MOST_NAMES = 40


class Terminal:
    def __init__(self, watch: Watch, log: str, send: Callable[[object], None]) -> None:
        self._ours, self.theirs = os.openpty()
        tty.setraw(self.theirs)
        fcntl.ioctl(self.theirs, termios.TIOCSWINSZ, struct.pack("4H", _ROWS, _COLUMNS, 0, 0))
        os.set_blocking(self._ours, False)
        self.is_open = True
        """It closes when the last process that could write to it has gone."""
        self._watch = watch
        self._log = open(log, "ab", buffering=0)  # noqa: SIM115
        self._send = send
        self._reader = TextReader(watch.metrics, watch.step)
        self._last: list[Reading | None] = [None] * len(watch.metrics)
        self._reported: set[int] = set()

    def fileno(self) -> int:
        return self._ours

    def copy(self) -> bool:
        """Take some of the output that is waiting, and return whether there was any."""
        data = bytearray()
        try:
            while len(data) < _CHUNK and (part := os.read(self._ours, _CHUNK)):
                data += part
        except OSError as error:
            self.is_open = error.errno == errno.EAGAIN
        if data:
            # A full disk must not stop the trial.
            with contextlib.suppress(OSError):
                self._log.write(data)
            self._pass_on(self._reader.feed(bytes(data)))
        return bool(data)

    def finish(self) -> None:
        """No process is left to write."""
        while self.copy():
            pass
        self.is_open = False
        self.send_output()

    def send_output(self) -> None:
        """Tell the driver what the output comes to, if nothing more is written."""
        if self.is_open:
            self.copy()
        last = self._last
        if self.is_open:
            # A process that the rank has left behind may yet finish the last line.
            last = last.copy()
            for reading in copy.deepcopy(self._reader).finish():
                last[reading.metric] = reading
        else:
            self._pass_on(self._reader.finish())
        lacks_a_name = None in last or (self._watch.step is not None and not self._reported)
        names = self._reader.names()[:_MOST_NAMES] if lacks_a_name else []
        self._send(messages.Output(last, names))

    def tail(self) -> str:
        return self._reader.tail()

    def _pass_on(self, readings: list[Reading]) -> None:
        reports = []
        for reading in readings:
            self._last[reading.metric] = reading
            step = len(self._reported) if self._watch.step is None else reading.step
            if step is None or step in self._reported:
                continue
            if len(self._reported) < self._watch.most_reports:
                self._reported.add(step)
                reports.append((step, reading.value))
        if reports:
            self._send(messages.Reports(reports))


def environment(env: dict[str, str]) -> dict[str, str]:
    """`env`, describing this terminal and not the one from which the search was started."""
    kind = env.get("TERM", "dumb")
    size = {"LINES": str(_ROWS), "COLUMNS": str(_COLUMNS)}
    # Rich draws no progress bar on a dumb terminal, and a pager would wait for a key.
    return env | size | {"TERM": "xterm" if kind in ("dumb", "unknown") else kind, "PAGER": "cat"}
