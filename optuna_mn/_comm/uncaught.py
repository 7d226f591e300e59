"""What a rank does with an exception that ends its script."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import TracebackType

from optuna_mn._failure import origin_of

_installed = False


def install(rank: int, leave: Callable[[], None] = lambda: None) -> None:
    """Print another rank's error in one line instead of once more in full; then `leave`."""
    global _installed
    if _installed:
        return
    _installed = True
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, tb: TracebackType | None) -> None:
        origin = origin_of(error)
        if origin is None or rank == 0:
            previous(kind, error, tb)
        else:
            summary = origin.message.partition("\n")[0]
            sys.stderr.write(f"[rank {rank}] {origin.type}: {summary}\n")
        sys.stdout.flush()
        sys.stderr.flush()
        leave()

    sys.excepthook = hook
