"""The processes that a failed trial has started in a worker, and left running."""

from __future__ import annotations

import contextlib
import gc
import os
import time

import psutil


def uptime() -> float:
    """The clock by which Linux records a process's start, rounded down to its ticks."""
    return time.clock_gettime(time.CLOCK_BOOTTIME) - 1 / os.sysconf("SC_CLK_TCK")


def end_processes_since(began: float) -> bool:
    """Send SIGTERM to those started since that `uptime`, and return whether there were any."""
    if not _started_since(began):
        return False
    # A data loader ends its processes by itself, once nothing refers to it.
    gc.collect()
    left = _started_since(began)
    for process in left:
        with contextlib.suppress(psutil.Error):
            process.terminate()
    return bool(left)


def _started_since(began: float) -> list[psutil.Process]:
    found, booted = [], psutil.boot_time()
    # The parent is this rank's supervisor, which adopts those whose own parent has ended.
    for process in psutil.Process(os.getppid()).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            is_new = process.pid != os.getpid() and process.create_time() - booted >= began
            if is_new and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found
