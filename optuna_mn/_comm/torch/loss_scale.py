"""Keeping Hugging Face's Trainer from multiplying a model's loss by the number of ranks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import TrainingArguments

from optuna_mn._compat import torch as torch_internals
from optuna_mn._log import logger

_COUNT = "num_items_in_batch"
_TO_A_NUMBER = ("item", "__int__", "__float__")


def correct_loss_scale(model: torch.nn.Module, args: TrainingArguments) -> None:
    """Turn ``average_tokens_across_devices`` off at the first batch, if it is wrong for the model.

    With it, the Trainer gives the model the number of items on all ranks, and multiplies the loss
    by the number of ranks. That is right only if the model has divided by that number, as language
    models do. Classifiers accept it and ignore it, and nothing but a call tells the two apart.
    """
    if getattr(args, "average_tokens_across_devices", False) and args.world_size > 1:
        _FirstBatch(model, args)


class _Watched(torch.Tensor):
    was_used = False

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch_internals.without_subclasses():
            result = func(*args, **kwargs or {})
        # Only computing with it counts, since `torch.compile` inspects every argument.
        name = getattr(func, "__name__", "")
        if name in _TO_A_NUMBER or (isinstance(result, torch.Tensor) and name != "__get__"):
            cls.was_used = True
        return result


class _FirstBatch:
    """The model's hooks for one call. They can be pickled, in case that call never comes."""

    def __init__(self, model: torch.nn.Module, args: TrainingArguments) -> None:
        self._args = args
        self._hooks = [
            model.register_forward_pre_hook(self.before, with_kwargs=True),
            model.register_forward_hook(self.after, with_kwargs=True),
        ]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before(self, model: Any, inputs: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if isinstance(count := named.get(_COUNT), torch.Tensor):
            named = named | {_COUNT: count.as_subclass(_Watched)}
        _Watched.was_used = False
        return inputs, named

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after(self, model: Any, inputs: Any, named: dict[str, Any], outputs: Any) -> None:
        is_watched = isinstance(named.get(_COUNT), _Watched)
        if is_watched or model.training:
            for hook in self._hooks:
                hook.remove()
        # Without a loss of the model's, the user's own function computes it from the same number.
        has_a_loss = "loss" in outputs if isinstance(outputs, Mapping) else "labels" in named
        if is_watched and has_a_loss and not _Watched.was_used:
            self._args.average_tokens_across_devices = False
            logger.warning(
                f"The Trainer would multiply the loss of {type(model).__name__} by the number of "
                "ranks, so `average_tokens_across_devices` has been turned off. To be rid of this "
                "warning, pass `average_tokens_across_devices=False` to TrainingArguments."
            )
