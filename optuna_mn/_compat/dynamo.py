"""What `torch.compile` would carry from one trial into the next. It is not imported here."""

from __future__ import annotations

import collections
import dataclasses
import sys
from collections.abc import Callable
from typing import Any


class _RecompileLimit:
    """Torch's check of whether a function has been compiled too often, counting one trial only.

    Torch keeps 8 versions of a function, and then runs it uncompiled. Dropping them after each
    trial would compile the same model again and again, so they stay, and no longer count.
    """

    def __init__(self, exceeds: Callable[[Any, Any], tuple[bool, str]]) -> None:
        self.earlier: collections.Counter[int] = collections.Counter()
        """How often the earlier trials have compiled each function."""
        self.was_reached = False
        self._exceeds = exceeds

    def __call__(self, sizes: Any, compile_id: Any) -> tuple[bool, str]:
        own = max(0, compile_id.frame_compile_id - self.earlier[compile_id.frame_id])
        counted = {name: min(size, own) for name, size in vars(sizes).items()}
        verdict = self._exceeds(
            dataclasses.replace(sizes, **counted),
            dataclasses.replace(compile_id, frame_compile_id=own),
        )
        self.was_reached |= verdict[0]
        return verdict


def renew_recompile_limit() -> None:
    """Before a trial: let it compile as much as it could in a new process."""
    dynamo: Any = sys.modules.get("torch._dynamo.convert_frame")
    if not getattr(dynamo, "FRAME_COMPILE_COUNTER", None):
        return
    limit = dynamo.exceeds_recompile_limit
    if not isinstance(limit, _RecompileLimit):
        limit = dynamo.exceeds_recompile_limit = _RecompileLimit(limit)
        most = max(dynamo.FRAME_COMPILE_COUNTER.values())
        limit.was_reached = most > dynamo.config.recompile_limit
    if limit.was_reached:
        # Torch has marked that function as one never to be compiled again.
        sys.modules["torch._dynamo"].reset()
    limit.earlier, limit.was_reached = dynamo.FRAME_COMPILE_COUNTER.copy(), False
