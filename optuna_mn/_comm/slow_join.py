"""Saying why nothing happens while a rank waits for the others to join."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from optuna_mn._log import logger

SECONDS = 20.0


@contextlib.contextmanager
def logged(rank: int, whom: str, hint: str) -> Iterator[None]:
    """Log one warning if the block takes long. Each rank does, since any may be the missing one."""
    message = (
        f"Rank {rank} has waited {SECONDS:g} s for {whom} to join, and goes on waiting. {hint}"
    )
    timer = threading.Timer(SECONDS, logger.warning, [message])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
