"""Lightning's two spellings, `lightning.pytorch` and `pytorch_lightning`.

They are copies of one code base, and neither accepts an instance of the other's classes. So our
classes inherit from both, and a script may use either.
"""

from __future__ import annotations

import abc
from typing import TYPE_CHECKING

from optuna_mn._compat.lightning import each

if TYPE_CHECKING:
    from lightning.pytorch import Callback
    from lightning.pytorch.callbacks import Checkpoint
    from lightning.pytorch.plugins.environments import ClusterEnvironment
else:
    Callback = type("Callback", each("callbacks", "Callback"), {})
    Checkpoint = type("Checkpoint", each("callbacks", "Checkpoint"), {})
    ClusterEnvironment = abc.ABCMeta(
        "ClusterEnvironment", each("plugins.environments", "ClusterEnvironment"), {}
    )

__all__ = ["Callback", "Checkpoint", "ClusterEnvironment"]
