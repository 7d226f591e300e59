"""Destroying the default group at exit, without waiting for ever for the other ranks."""

from __future__ import annotations

import atexit
import os
import sys
import threading

import torch.distributed as dist

from optuna_mn._comm.torch import breaking

PATIENCE = 10.0
PATIENCE_AFTER_ERROR = 2.0


def destroy_groups_at_exit() -> None:
    """A group that is left to the interpreter's shutdown can crash it.

    NCCL's destruction waits for the peers, and they may be waiting for this rank in a collective.
    The launcher ends them only once this rank has gone.
    """
    is_exiting = threading.Event()

    def destroy() -> None:
        is_exiting.wait()
        if _has_crashed():
            breaking.disconnect(breaking.registered())
            for abort in breaking.aborts(breaking.registered()):
                abort()
        if dist.is_initialized():
            dist.destroy_process_group()

    # Started now, since Python 3.12 starts no threads at exit.
    thread = threading.Thread(target=destroy, name="optuna_mn-exit", daemon=True)
    thread.start()

    @atexit.register
    def wait() -> None:
        is_exiting.set()
        thread.join(PATIENCE_AFTER_ERROR if _has_crashed() else PATIENCE)
        if thread.is_alive() and _has_crashed():
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)


def _has_crashed() -> bool:
    """Whether an exception has ended the script. ``sys.exit(1)`` leaves no such trace."""
    return hasattr(sys, "last_value")
