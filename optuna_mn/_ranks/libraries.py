"""What `torch.compile` and Weights & Biases would carry from one trial into the next.

Neither is imported here: a library that the script has not imported carries nothing.
"""

from __future__ import annotations

import collections
import dataclasses
import sys
from collections.abc import Callable, Iterable
from typing import Any

from optuna_mn._log import logger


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


def open_wandb_runs() -> list[Any]:
    session = getattr(sys.modules.get("wandb.sdk.wandb_setup"), "_singleton", None)
    return list(getattr(session, "_active_runs", ()))


def finish_wandb_runs(runs: Iterable[Any], *, have_failed: bool) -> None:
    """Lightning's logger, like `wandb.init`, would otherwise go on with the last trial's run."""
    for run in runs:
        try:
            if run in open_wandb_runs():
                run.finish(exit_code=int(have_failed))
        except Exception as error:
            logger.warning(f"A trial's Weights & Biases run could not be finished: {error}")
