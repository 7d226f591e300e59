"""Having every Hugging Face Trainer's loss corrected and its release checked."""

from __future__ import annotations

import functools
import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from optuna_mn._compat.transformers import check_resuming, let_ranks_on_cpus_resume

_CALLBACKS = "transformers.trainer_callback"


@functools.cache
def correct_every_trainer() -> None:
    """From now on. It imports nothing, since most scripts have no Trainer."""
    if _CALLBACKS in sys.modules:
        _correct_at_train_begin(sys.modules[_CALLBACKS].CallbackHandler)
    else:
        sys.meta_path.insert(0, _OnImport())


class _OnImport:
    def find_spec(self, name: str, path: Any, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _CALLBACKS else None
        if spec:
            loader: Any = spec.loader
            load = loader.exec_module

            def load_and_correct(module: Any) -> None:
                load(module)
                _correct_at_train_begin(module.CallbackHandler)

            loader.exec_module = load_and_correct
        return spec


def _correct_at_train_begin(handler_class: Any) -> None:
    let_ranks_on_cpus_resume()
    begin = handler_class.on_train_begin

    @functools.wraps(begin)
    def correct_and_begin(self: Any, args: Any, state: Any, *rest: Any, **named: Any) -> Any:
        # Its imports take a second, which a script with no Trainer is spared.
        from optuna_mn._comm.torch.loss_scale import correct_loss_scale

        check_resuming(args, state)
        correct_loss_scale(self.model, args)
        return begin(self, args, state, *rest, **named)

    handler_class.on_train_begin = correct_and_begin
