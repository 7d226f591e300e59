"""Looking, in a supervisor, for signs that a command's rank trains together with the others.

The driver joins what the ranks have seen, in `copies.py`.
"""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Callable

import psutil

from optuna_mn._cluster.command.watcher import read_end_of_log
from optuna_mn._cluster.wire import messages
from optuna_mn._metrics import Reading, Watch
from optuna_mn._metrics.text_reader import TextReader

ENOUGH_LINES = 2
_FIRST_PAUSE, _LONGEST_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.1, 5.0
# The pauses grow with the time that the rank has run, and with the time that a look takes.
_LOOKS_PER_AGE, _PAUSE_PER_SECOND = 200, 10
_MOST_PORTS = 1000
# These have another process do the work, which is not among the rank's descendants.
_CLIENTS = ("docker", "podman", "nerdctl", "ssh")


class PeerProbe:
    def __init__(self, start: messages.StartCommand, send: Callable[[object], None]) -> None:
        self.look_at = self._began = time.monotonic()
        self._log = start.log
        self._watch = Watch(start.watch.metrics)
        self._rendezvous = int(start.env.get("MASTER_PORT", 0))
        self._send = send
        self._seen = messages.Peers(frozenset(), 0, False)
        self._log_size = 0

    def look(self, *, is_last: bool = False) -> None:
        if self._seen.is_cleared:
            return
        began, before = time.monotonic(), self._seen
        # The log comes first, so that a connection from before a printed line cannot be missed.
        printed = before.printed if before.printed == ENOUGH_LINES else self._count_lines()
        ports = _own_ports()
        is_cleared = ports is None or any(self._rendezvous in pair for pair in ports)
        if not is_cleared and printed and (printed > before.printed or is_last):
            is_cleared = self._has_had_rendezvous()
        new = ports if ports and len(before.ports) < _MOST_PORTS else set()
        self._seen = messages.Peers(before.ports | new, printed, is_cleared)
        if self._seen != before:
            self._send(self._seen)
        now = time.monotonic()
        pause = max((now - self._began) / _LOOKS_PER_AGE, _PAUSE_PER_SECOND * (now - began))
        # On a busy host a look is slow, and a short run's connection must still not fit in a pause.
        longest = min(max(_LONGEST_FIRST_PAUSE, (now - self._began) / 20), _LONGEST_PAUSE)
        pause = min(max(_FIRST_PAUSE, pause), longest)
        self.look_at = math.inf if is_cleared else now + pause

    def _size_of_log(self) -> int:
        with contextlib.suppress(OSError):
            return os.path.getsize(self._log)
        return 0

    def _count_lines(self) -> int:
        size, self._log_size = self._log_size, self._size_of_log()
        found = (
            read_end_of_log(TextReader(self._watch), self._log) if size != self._log_size else []
        )
        lines = {each.line for each in found if isinstance(each, Reading)}
        return min(ENOUGH_LINES, max(self._seen.printed, len(lines)))

    def _has_had_rendezvous(self) -> bool:
        """The kernel lists a connection for a minute after its end, so a short one shows too."""
        ends = (end for each in psutil.net_connections("tcp") for end in (each.laddr, each.raddr))
        return any(end and end.port == self._rendezvous for end in ends)


def _own_ports() -> set[tuple[int, int]] | None:
    """Those of the connections of this process's descendants, or None if they cannot be seen."""
    ports = set()
    for process in psutil.Process().children(recursive=True):
        try:
            network = os.readlink(f"/proc/{process.pid}/ns/net")
            if network != os.readlink("/proc/self/ns/net") or process.name() in _CLIENTS:
                return None
            connections = process.net_connections("tcp")
        except (psutil.AccessDenied, PermissionError):
            if _is_alive(process):
                return None
        except (psutil.Error, OSError):
            pass
        else:
            ports |= {(each.laddr.port, each.raddr.port) for each in connections if each.raddr}
    return ports


def _is_alive(process: psutil.Process) -> bool:
    """A process that is exiting has given up its memory, and then shows nothing else either."""
    with contextlib.suppress(psutil.Error):
        return bool(process.cmdline())
    return False
