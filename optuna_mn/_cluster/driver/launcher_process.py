"""A launcher's process on the driver's host."""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
from typing import IO, NamedTuple, Protocol

import psutil

from optuna_mn._cluster.sites.launchers.launcher import CommandLine

FIX_HOST = "Check the folders, the free space and inodes, and the limits on processes and files."
_TAIL_BYTES = 3000


class Starter(Protocol):
    """What starts a group's supervisors: a `LauncherProcess`, or the agents of its hosts."""

    error: OSError | None
    """What has kept it from starting."""

    @property
    def command_line(self) -> str: ...

    @property
    def is_started(self) -> bool: ...

    @property
    def any_has_exited(self) -> bool: ...

    @property
    def all_have_exited(self) -> bool: ...

    def start(self) -> None: ...

    def output(self) -> str: ...

    def terminate(self) -> None:
        """Ask it to end its ranks, on whichever hosts they are."""

    def kill(self) -> None: ...

    def close(self) -> None:
        """Kill what is left, and free what it holds."""


class LaunchFailure(NamedTuple):
    problem: str
    fix: str | None = None


def launch_failure(starter: Starter, waited: float, patience: float) -> LaunchFailure | None:
    """Why the processes that have not connected yet never will, if that is so."""
    if starter.error:
        return LaunchFailure(f"The launcher: {starter.error}.", FIX_HOST)
    if starter.any_has_exited:
        return LaunchFailure("The launcher exited.")
    if waited > patience:
        return LaunchFailure(f"Not all had connected after {patience:g} s.")
    return None


class LauncherProcess:
    def __init__(self, line: CommandLine) -> None:
        self.command_line = shlex.join(line.argv)
        self.error: OSError | None = None
        self.is_started = False
        self._line = line
        self._output: IO[bytes] | None = None
        self._last_output = ""
        """An agent's launcher may be closed before its groups are asked why they failed."""
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        self.is_started = True
        try:
            self._output = tempfile.TemporaryFile()  # noqa: SIM115
            line = self._line
            if line.folder_variable:
                self._folder = tempfile.TemporaryDirectory(
                    prefix="optuna-mn-", ignore_cleanup_errors=True
                )
                line = line._replace(env={line.folder_variable: self._folder.name} | line.env)
            self._process = _start(line, self._output)
        except OSError as error:
            self.error = error

    @property
    def any_has_exited(self) -> bool:
        """This does not reap the process, so its id cannot go to another meanwhile."""
        options = os.WEXITED | os.WNOHANG | os.WNOWAIT
        return bool(self._process and os.waitid(os.P_PID, self._process.pid, options))

    @property
    def all_have_exited(self) -> bool:
        return self._process is None or self.any_has_exited

    def output(self) -> str:
        if self._output is None:
            return self._last_output
        descriptor = self._output.fileno()
        start = max(0, os.fstat(descriptor).st_size - _TAIL_BYTES)
        return os.pread(descriptor, _TAIL_BYTES, start).decode(errors="replace").strip()

    def terminate(self) -> None:
        if self._process:
            os.kill(self._process.pid, signal.SIGTERM)

    def kill(self) -> None:
        """Kill the launcher, and what it has started on this host."""
        if self._process is None:
            return
        for descendant in [] if self.any_has_exited else _descendants(self._process.pid):
            with contextlib.suppress(psutil.Error):
                descendant.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        if self._process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1.0)
        if self._output:
            self._last_output = self.output()
            self._output.close()
        if self._folder:
            self._folder.cleanup()
        self._process = self._output = None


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
