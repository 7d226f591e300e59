"""Pruning from a Lightning Trainer."""

from __future__ import annotations

from typing import Any

import optuna
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from optuna.trial import BaseTrial

from optuna_mn._trial import MultiNodeTrial


class PruningCallback(Callback):
    """Reports a logged metric after each validation, and prunes on all ranks together.

    Give it to the Trainer on every rank. The steps count validations from 0, or epochs if there
    is no validation. ``fit`` raises ``TrialPruned`` once that validation's checkpoint is saved.

    Args:
        trial: The objective's trial.
        monitor: The name under which the module logs the metric. Rank 0's value counts.
    """

    def __init__(self, trial: BaseTrial, monitor: str) -> None:
        self.monitor = monitor
        self._trial = trial
        self._step = 0
        self._pruned_at: int | None = None
        if isinstance(trial, MultiNodeTrial):
            trial._leaves_cycles = True

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._step = state_dict["step"]

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == TrainerFn.FITTING and not trainer.sanity_checking:
            self._report(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not (trainer.enable_validation and any(trainer.num_val_batches or [1])):
            self._report(trainer)

    # Checkpoint callbacks run after this one, so raising at once would lose their checkpoint.
    def on_train_epoch_start(self, *args: Any) -> None:
        self._leave_if_pruned()

    def on_train_batch_start(self, *args: Any) -> None:
        self._leave_if_pruned()

    def on_fit_end(self, *args: Any) -> None:
        self._leave_if_pruned()

    def _leave_if_pruned(self) -> None:
        if self._pruned_at is not None:
            raise optuna.TrialPruned(f"Trial was pruned at step {self._pruned_at}.")

    def _report(self, trainer: Trainer) -> None:
        metrics = trainer.callback_metrics
        if self.monitor not in metrics and trainer.is_global_zero:
            raise ValueError(
                f"PruningCallback monitors {self.monitor!r}, but the module has logged "
                f"{sorted(metrics)}. Use one of these, or call `self.log({self.monitor!r}, ...)` "
                "during validation."
            )
        value: Any = float(metrics[self.monitor]) if self.monitor in metrics else None
        self._trial.report(value, self._step)
        if self._trial.should_prune():
            self._pruned_at = self._step
        self._step += 1
