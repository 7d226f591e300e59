"""What `torch.compile` would carry from one trial into the next. It is not imported here."""

from __future__ import annotations

import collections
import dataclasses
import sys
from collections.abc import Callable
from typing import Any

from optuna_mn._compat.probing import for_reuse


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
        renumbered = type(compile_id)(frame_id=compile_id.frame_id, frame_compile_id=own)
        verdict = self._exceeds(dataclasses.replace(sizes, **counted), renumbered)
        self.was_reached |= verdict[0]
        return verdict


def renew_recompile_limit() -> None:
    """Before a trial: let it compile as much as it could in a new process."""
    if dynamo := sys.modules.get("torch._dynamo.convert_frame"):
        with for_reuse():
            return _renew(dynamo)
        # This is as right, but each trial compiles its model again.
        with for_reuse():
            sys.modules["torch"].compiler.reset()


def _renew(dynamo: Any) -> None:
    # The first is the name before torch 2.7.
    name = "cache_size_limit" if hasattr(dynamo, "exceeds_cache_size_limit") else "recompile_limit"
    limit, allowed = getattr(dynamo, f"exceeds_{name}"), getattr(dynamo.config, name)
    if not dynamo.FRAME_COMPILE_COUNTER:
        return
    if not isinstance(limit, _RecompileLimit):
        limit = _RecompileLimit(limit)
        setattr(dynamo, f"exceeds_{name}", limit)
        limit.was_reached = max(dynamo.FRAME_COMPILE_COUNTER.values()) > allowed
    if limit.was_reached:
        # Torch has marked that function as one never to be compiled again.
        sys.modules["torch"].compiler.reset()
    limit.earlier, limit.was_reached = dynamo.FRAME_COMPILE_COUNTER.copy(), False
