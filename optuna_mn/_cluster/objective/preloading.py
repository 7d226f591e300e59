"""Choosing the modules that an agent imports once for all of its host's workers."""

from __future__ import annotations

import os
import sys
from importlib.machinery import PathFinder

from optuna_mn._cluster.host import entry
from optuna_mn._cluster.wire import messages
from optuna_mn._stack import is_library

_ALWAYS = (
    entry.MODULES["worker"],
    "optuna_mn.torch",
    "optuna_mn._comm.torch.trial_comms",
    # DDP and every optimizer import this, which takes as long as torch itself.
    "torch._dynamo",
)
_FRAMEWORKS = ("lightning", "lightning_fabric", "pytorch_lightning", "transformers")
_ADAPTERS = ("optuna_mn.lightning", "optuna_mn.transformers")


def of_this_script() -> messages.Preload:
    """Beside torch and our own, it has those of the frameworks that the driver has imported."""
    loaded = dict(sys.modules)
    names = [name for name in loaded if name.partition(".")[0] in _FRAMEWORKS]
    modules = [name for name in names if _is_installed_as(name, loaded[name])]
    modules += [name for name in _ADAPTERS if name in loaded]
    # Torch imports this as each process exits, if it is there.
    if (spec := PathFinder.find_spec("tabulate")) and is_library(spec.origin or ""):
        modules.append(spec.name)
    script = getattr(loaded["__main__"], "__file__", None)
    folders = [os.getcwd(), *([os.path.dirname(os.path.abspath(script))] if script else [])]
    own = [folder for folder in folders if not is_library(folder + os.sep)]
    return messages.Preload([*_ALWAYS, *modules], cwd=os.getcwd(), users_folders=own)


def _is_installed_as(name: str, module: object) -> bool:
    """It is neither a file of the user's, nor another name for a module."""
    # Asking one of transformers' lazy modules for an attribute may import more.
    spec = getattr(module, "__dict__", {}).get("__spec__")
    return bool(spec and spec.name == name and spec.origin and is_library(spec.origin))
