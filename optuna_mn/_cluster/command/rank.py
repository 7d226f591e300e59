"""What a supervisor does for a command's rank, which knows nothing of the driver."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from optuna_mn._cluster.command import launchers, mpi_libraries
from optuna_mn._cluster.command.containers import ContainerProbe
from optuna_mn._cluster.command.peers import PeerProbe
from optuna_mn._cluster.command.rewrites import RewriteProbe
from optuna_mn._cluster.command.stopping import StopSignal
from optuna_mn._cluster.command.terminal import Terminal
from optuna_mn._cluster.command.watcher import Watcher, found_in_log
from optuna_mn._cluster.wire import messages
from optuna_mn._storage import client_caches

# When a whole allocation is signalled, the command may hear it first and exit with code 0. So its
# exit is held back until the supervisor would have heard too. A `tee` catches up meanwhile.
_HOLD_SECONDS = 0.25
_POLL_SECONDS = 0.05
_FIRST_PAUSE_FOR_MPI = 0.01


class CommandRank:
    def __init__(self, start: messages.StartCommand, send: Callable[[object], None]) -> None:
        if start.checkpoint_dir:
            # This host may have looked for a checkpoint before an earlier attempt saved it.
            client_caches.open_tree(Path(start.checkpoint_dir))
        self.watcher = Watcher(start, send) if start.is_read else None
        self.terminal = Terminal(start.log, self.watcher.on_output) if self.watcher else None
        self.ok_exit = start.ok_exit
        self._probes: list[PeerProbe | RewriteProbe | ContainerProbe] = []
        if start.is_read:
            self._probes.append(ContainerProbe(start, send))
        if start.looks_for_peers:
            self._probes.append(PeerProbe(start, send))
        if self.watcher and self.terminal and start.our_files is not None:
            self._probes.append(RewriteProbe(start, self.terminal, self.watcher, send))
        self._start = start
        self._send = send
        self._status: int | None = None
        """An exit that the driver has not been told of."""
        self._has_succeeded = False
        self._report_at = math.inf
        self._look_at = math.inf if start.look_every is None else 0.0
        self._began = time.monotonic()
        self._look_for_mpi_at = 0.0 if start.looks_for_mpi else math.inf
        self._look_for_launcher_at = self._began + 0.5 if start.looks_for_launcher else math.inf
        self._written = (0, 0)
        """The log's size and the pieces that were read of the metric files, at the last look."""
        self._stops: dict[int, StopSignal] = {}
        self._stop_at = math.inf

    @property
    def open_terminal(self) -> Terminal | None:
        return self.terminal if self.terminal and self.terminal.is_open else None

    def milliseconds_to_wait(self) -> float | None:
        files_at = self.watcher.look_at if self.watcher else math.inf
        looks_at = (self._look_at, self._look_for_mpi_at, self._look_for_launcher_at, files_at)
        due_at = min(
            self._report_at, self._stop_at, *looks_at, *(probe.look_at for probe in self._probes)
        )
        seconds = due_at - time.monotonic()
        return None if seconds == math.inf else 1000 * max(0, seconds)

    def advance(self, signum: int | None) -> None:
        """`signum` is the signal with which the rank has been told to stop, if any."""
        if terminal := self.open_terminal:
            terminal.copy()
        now = time.monotonic()
        if now >= self._stop_at:
            self._send_stops()
        if now >= self._look_at:
            self._look_at = now + (self._start.look_every or math.inf)
            self._look_for_output()
        if now >= self._look_for_mpi_at:
            self._look_for_mpi(now)
        if now >= self._look_for_launcher_at:
            self._look_for_launcher(now)
        for probe in self._probes:
            if now >= probe.look_at:
                probe.look()
        is_ending_well = now >= self._report_at and self._status == 0 and signum is None
        if self.watcher and (is_ending_well or now >= self.watcher.look_at):
            is_caught_up = self.watcher.look(is_last=is_ending_well)
            if is_ending_well and not is_caught_up:
                return
        if now >= self._report_at:
            # A wrapper such as a shell dies of a signal at once, while the program under it saves.
            if signum is None or not psutil.Process().children():
                return self.report_exit(is_unprompted=signum is None)
            self._report_at = now + _POLL_SECONDS
            if signum != signal.SIGTERM:
                # A shell's background jobs ignore Ctrl-C.
                self.signal(signal.SIGTERM)

    def signal(self, signum: int) -> None:
        if signum not in self._stops:
            self._stops[signum] = StopSignal(signum)
            self._send_stops()

    def _send_stops(self) -> None:
        self._stop_at = time.monotonic() + _POLL_SECONDS
        for stop in self._stops.values():
            stop.send()

    def on_exit(self, status: int) -> None:
        self._status, self._report_at = status, time.monotonic() + _HOLD_SECONDS
        if self.watcher and status == 0:
            self._send(messages.TooLateToPrune())

    def report_exit(self, *, is_unprompted: bool = False) -> None:
        self._has_succeeded |= self._status == 0 and is_unprompted
        if self._status == 0 and is_unprompted:
            for probe in self._probes:
                probe.look(is_last=True)
            if self.watcher:
                # The driver may be too busy to ask for it.
                self.watcher.preview()
        self._probes = []
        if self._status is not None:
            self._send(messages.Exited(self._status, is_unprompted))
        self._status, self._report_at = None, math.inf

    def finish(self) -> None:
        """No process of the rank is left."""
        self._look_at = self._look_for_mpi_at = self._look_for_launcher_at = math.inf
        self._stop_at = math.inf
        while self.terminal and self.terminal.copy():
            pass
        if self._has_succeeded and self.watcher:
            self.watcher.finish()
        elif self._has_succeeded and not self._start.watch.file:
            self._send(found_in_log(self._start.watch, self._start.log))

    def _look_for_output(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            pieces = self.watcher.pieces_read if self.watcher else 0
            before, self._written = self._written, (os.path.getsize(self._start.log), pieces)
            if self._written != before:
                self._send(messages.Printed())

    def _look_for_mpi(self, now: float) -> None:
        """A program loads MPI early or never, so the pauses grow with the time that it has run."""
        self._look_for_mpi_at = now + max(_FIRST_PAUSE_FOR_MPI, (now - self._began) / 20)
        if libraries := mpi_libraries.loaded():
            self._look_for_mpi_at = math.inf
            self._send(messages.LoadedMpi(libraries))

    def _look_for_launcher(self, now: float) -> None:
        """A launcher lives as long as its training, so each pause is as long as all before it."""
        self._look_for_launcher_at = now + (now - self._began)
        if name := launchers.running():
            self._look_for_launcher_at = math.inf
            self._send(messages.StartedLauncher(name))
