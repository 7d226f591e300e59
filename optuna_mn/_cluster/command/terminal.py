"""The terminal for the rank of a command that is read. It lives in that rank's supervisor.

A C program holds its output back unless that goes to a terminal. The supervisor copies the output
to the log.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import struct
import termios
import tty
from collections.abc import Callable

# Wide enough that a progress bar does not cut its metrics off.
_ROWS, _COLUMNS = 100, 240
_CHUNK = 1 << 16


class Terminal:
    def __init__(self, log: str, on_output: Callable[[bytes], None]) -> None:
        self._ours, self.theirs = os.openpty()
        tty.setraw(self.theirs)
        fcntl.ioctl(self.theirs, termios.TIOCSWINSZ, struct.pack("4H", _ROWS, _COLUMNS, 0, 0))
        os.set_blocking(self._ours, False)
        self.is_open = True
        """It closes when the last process that could write to it has gone."""
        self._log = open(log, "ab", buffering=0)  # noqa: SIM115
        self._on_output = on_output
        self.bytes_copied = 0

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
        self.bytes_copied += len(data)
        if data:
            # A full disk must not stop the trial.
            with contextlib.suppress(OSError):
                self._log.write(data)
            self._on_output(bytes(data))
        return bool(data)


def environment(env: dict[str, str]) -> dict[str, str]:
    """`env`, describing this terminal and not the one from which the search was started."""
    kind = env.get("TERM", "dumb")
    size = {"LINES": str(_ROWS), "COLUMNS": str(_COLUMNS)}
    # Rich draws no progress bar on a dumb terminal, and a pager would wait for a key.
    return env | size | {"TERM": "xterm" if kind in ("dumb", "unknown") else kind, "PAGER": "cat"}
