"""What Accelerate and Lightning remember about the world, for the length of the process.

Neither is imported here: a library that the script has not imported remembers nothing.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from optuna_mn._compat.probing import for_reuse


@for_reuse()
def follow_default_group(rank: int, size: int) -> None:
    """Tell them of a new default group. Objects that the script made earlier follow it too."""
    if accelerate := sys.modules.get("accelerate.state"):
        for kind in (accelerate.PartialState, accelerate.AcceleratorState):
            if kind._shared_state.get("backend") is not None:
                kind._shared_state.update(process_index=rank, num_processes=size)
    if lightning := sys.modules.get("lightning_utilities.core.rank_zero"):
        lightning.rank_zero_only.rank = rank


@contextlib.contextmanager
def for_one_trial() -> Iterator[None]:
    """Keep a trial's settings, such as `mixed_precision`, and its unfinished step from the next."""
    before = {}
    if accelerate := sys.modules.get("accelerate.state"):
        with for_reuse():
            before = dict(accelerate.AcceleratorState._shared_state)
    try:
        yield
    finally:
        if accelerate := sys.modules.get("accelerate.state"):
            _restore(accelerate, before)


@for_reuse()
def _restore(accelerate: Any, before: dict[str, Any]) -> None:
    state = accelerate.AcceleratorState._shared_state
    if before:
        state.clear()
        state.update(before)
    else:
        # Clearing it would break an Accelerator or a Trainer that the user has kept.
        accelerate.AcceleratorState._shared_state = {}
    if accelerate.GradientState._shared_state:
        gradients = accelerate.GradientState()
        gradients.sync_gradients, gradients.dataloader_references = True, [None]
