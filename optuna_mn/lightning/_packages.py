"""Lightning's two spellings, `lightning.pytorch` and `pytorch_lightning`.

They are copies of one code base, and neither accepts an instance of the other's classes. So our
classes inherit from both, and a script may use either.
"""

from __future__ import annotations

import abc
import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

_INSTALLED = [
    name
    for name in ("lightning.pytorch", "pytorch_lightning")
    if importlib.util.find_spec(name.partition(".")[0])
]
if not _INSTALLED:
    raise ImportError("Lightning is not installed. Install the `lightning` extra of optuna-mn.")


def each(module: str, name: str) -> tuple[Any, ...]:
    """An object of Lightning's, from each package that is installed."""
    modules = (importlib.import_module(f"{package}.{module}") for package in _INSTALLED)
    return tuple(getattr(found, name) for found in modules)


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

__all__ = ["Callback", "Checkpoint", "ClusterEnvironment", "each"]
