"""Lightning's private names, in its two spellings, `lightning.pytorch` and `pytorch_lightning`.

Importing this refuses a release that lacks one, since a trial would then not resume as it should.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from optuna_mn._compat import probing

_INSTALLED = [
    name
    for name in ("lightning.pytorch", "pytorch_lightning")
    if importlib.util.find_spec(name.partition(".")[0])
]
if not _INSTALLED:
    raise ImportError("Lightning is not installed. Install the `lightning` extra of optuna-mn.")


def _require(package: str, *paths: str) -> None:
    probing.require("Lightning", sys.modules[package].__version__, "2.4 to 2.6", *paths)


def each(module: str, name: str) -> tuple[Any, ...]:
    """An object of Lightning's, from each package that is installed."""
    modules = (importlib.import_module(f"{package}.{module}") for package in _INSTALLED)
    return tuple(getattr(found, name) for found in modules)


_CHECKPOINTS, _SIGNALS = (f"trainer.connectors.{of}_connector" for of in ("checkpoint", "signal"))
for _package, _io in zip(_INSTALLED, each("plugins.io", "TorchCheckpointIO"), strict=True):
    _require(
        _package,
        f"{_package}.callbacks:ModelCheckpoint._last_global_step_saved",
        f"{_package}.callbacks:ModelCheckpoint._find_last_checkpoints",
        f"{_package}.{_CHECKPOINTS}:_CheckpointConnector._select_ckpt_path",
        f"{_package}.{_SIGNALS}:_SignalConnector.register_signal_handlers",
        f"{_io.__module__}:_atomic_save",
    )


def last_step_saved(saver: Any) -> int:
    return int(saver._last_global_step_saved)


def finds_a_last_checkpoint(saver: Any, trainer: Any) -> bool:
    return bool(saver._find_last_checkpoints(trainer))


def has_a_named_version(logger: Any) -> bool:
    """Asking for ``logger.version`` would take up the next number."""
    return isinstance(getattr(logger, "_version", None), str)


def wrap_saving(save_through: Callable[[Any, Any, Any], None]) -> None:
    """Have each checkpoint saved by ``save_through(lightnings_own, checkpoint, path)``."""
    for kind in each("plugins.io", "TorchCheckpointIO"):
        module: Any = sys.modules[kind.__module__]
        module._atomic_save = functools.partial(save_through, module._atomic_save)


def before_choosing_a_checkpoint(hook: Callable[[Any, str, Any], None]) -> None:
    """Have every Trainer call ``hook(trainer, stage, ckpt_path)``. The stage may be "fit"."""

    def with_hook(select: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(select)
        def hook_and_select(self: Any, stage: str, path: Any, *args: Any, **kwargs: Any) -> Any:
            hook(self.trainer, stage, path)
            return select(self, stage, path, *args, **kwargs)

        return hook_and_select

    for connector in each(_CHECKPOINTS, "_CheckpointConnector"):
        connector._select_ckpt_path = with_hook(connector._select_ckpt_path)


def handle_signals_only_if(is_wanted: Callable[[Any], bool]) -> None:
    """Keep each Trainer of which `is_wanted` is false from installing its signal handlers."""

    def if_wanted(register: Callable[[Any], None]) -> Callable[[Any], None]:
        @functools.wraps(register)
        def register_if_wanted(self: Any) -> None:
            if is_wanted(self.trainer):
                register(self)

        return register_if_wanted

    for connector in each(_SIGNALS, "_SignalConnector"):
        connector.register_signal_handlers = if_wanted(connector.register_signal_handlers)
