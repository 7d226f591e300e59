"""What Hugging Face's Trainer cannot do in older releases. It is not imported here."""

from __future__ import annotations

import sys
from typing import Any

from optuna_mn._compat import probing

_AFTER_TORCHS_OWN = 9173
"""A priority among torch's ways to load a tensor. No two may have the same."""

trials_may_grow = False
"""A worker sets this if its study has `grow_to`."""


def check_resuming(args: Any, state: Any) -> None:
    """As training begins: refuse a Trainer that would take the wrong number of steps.

    Before 5.5, one that resumes takes the checkpoint's batch size for each device, not its own.
    """
    version = sys.modules["transformers"].__version__
    if probing.release(version) >= (5, 5):
        return
    if trials_may_grow:
        raise probing.VersionError(
            f"`grow_to` needs transformers 5.5 or later. The Trainer of {version} would train too "
            "few steps once its trial has grown. Upgrade it, or leave `grow_to` out."
        )
    saved, own = state.train_batch_size, args.train_batch_size
    if state.global_step and saved not in (None, own) and not args.auto_find_batch_size:
        raise probing.VersionError(
            f"Resuming with a batch of {own} on each device needs transformers 5.5 or later. The "
            f"Trainer of {version} would take the checkpoint's {saved}. Upgrade it, or resume on "
            "as many ranks and with the same batch as before."
        )


def let_ranks_on_cpus_resume() -> None:
    """An older Trainer loads its optimizer onto the device "cpu:0", which torch does not know."""
    import torch

    def stay_on_the_cpu(storage: Any, location: str) -> Any:
        return storage if location.startswith("cpu:") else None

    torch.serialization.register_package(_AFTER_TORCHS_OWN, lambda storage: None, stay_on_the_cpu)
