"""The launcher's processes on the driver's host."""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
from typing import IO

import psutil

from optuna_mn._cluster.host.remote import has_exited
from optuna_mn._cluster.sites.launchers.launcher import CommandLine

_TAIL_BYTES = 3000


class LauncherProcess:
    def __init__(self, command_lines: list[CommandLine]) -> None:
        self.command_line = shlex.join(command_lines[0].argv)
        self.error: OSError | None = None
        """What has kept it from starting."""
        self._output: IO[bytes] | None = None
        self._processes: list[subprocess.Popen[bytes]] = []
        self._unstarted = command_lines

    @property
    def is_started(self) -> bool:
        return not self._unstarted

    def start(self) -> None:
        command_lines, self._unstarted = self._unstarted, []
        try:
            self._output = tempfile.TemporaryFile()  # noqa: SIM115
            for line in command_lines:
                self._processes.append(_start(line, self._output))
        except OSError as error:
            self.error = error

    @property
    def any_has_exited(self) -> bool:
        return any(map(has_exited, self._processes))

    @property
    def all_have_exited(self) -> bool:
        return all(map(has_exited, self._processes))

    def output(self) -> str:
        if self._output is None:
            return ""
        descriptor = self._output.fileno()
        start = max(0, os.fstat(descriptor).st_size - _TAIL_BYTES)
        return os.pread(descriptor, _TAIL_BYTES, start).decode(errors="replace").strip()

    def terminate(self) -> None:
        """Ask the launcher to end its ranks, on whichever hosts they are."""
        for process in self._processes:
            os.kill(process.pid, signal.SIGTERM)

    def kill(self) -> None:
        """Kill the launcher, and what it has started on this host."""
        for process in self._processes:
            descendants = [] if has_exited(process) else _descendants(process.pid)
            for descendant in descendants:
                with contextlib.suppress(psutil.Error):
                    descendant.kill()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        for process in self._processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1.0)
        if self._output:
            self._output.close()


def _start(line: CommandLine, output: IO[bytes]) -> subprocess.Popen[bytes]:
    with contextlib.ExitStack() as stack:
        given = None
        if line.input:
            # Writing to a pipe could block the driver. This file has no name, and is private.
            given = stack.enter_context(tempfile.TemporaryFile())
            given.write(line.input)
            given.seek(0)
        return subprocess.Popen(
            line.argv,
            env=line.env,
            stdin=given or subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            # So that Ctrl-C reaches the driver alone, which passes it on.
            start_new_session=True,
        )


def _descendants(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []
