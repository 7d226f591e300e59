"""Pruning from a Lightning Trainer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import optuna
from optuna.trial import BaseTrial

from optuna_mn._trial import MultiNodeTrial, context_of
from optuna_mn._trial_spec import LeavesToGrow
from optuna_mn.lightning._growing import save_before_leaving
from optuna_mn.lightning._packages import Callback

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer


class PruningCallback(Callback):
    """Reports a logged metric after each validation, and prunes on all ranks together.

    Give it to the Trainer on every rank. The steps count validations from 0, or epochs if there
    is no validation. ``fit`` raises ``TrialPruned`` once that validation's checkpoint is saved,
    but never after its last validation. One callback may serve the Trainers of several folds. Its
    steps then count on, and a fold's last validation may keep the next fold from starting.

    Args:
        trial: The objective's trial.
        monitor: The name under which the module logs the metric. Rank 0's value counts.
    """

    def __init__(self, trial: BaseTrial, monitor: str) -> None:
        self.monitor = monitor
        self._trial = trial
        self._step = 0
        self._pruned_at: int | None = None
        self._growth: LeavesToGrow | None = None
        self._reported_at = 0
        """The Trainer's ``global_step`` at the last report, or at the start of training."""
        self._is_finishing = False
        if isinstance(trial, MultiNodeTrial):
            context_of(trial).leaves_cycles = True

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Copies would each train alone, and overwrite each other's logs and checkpoints."""
        trial = self._trial
        if isinstance(trial, MultiNodeTrial) and trainer.world_size < trial.world_size:
            raise ValueError(
                f"The Trainer runs on {trainer.world_size} process(es), but the trial has "
                f"{trial.world_size}, so its ranks would train copies. Write "
                "`Trainer(**optuna_mn.lightning.trainer_kwargs(trial), ...)`. To give each trial "
                "one rank, also pass `ranks_per_trial=1` to `create_study`."
            )

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._step = state_dict["step"]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._reported_at, self._is_finishing = trainer.global_step, False

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._report(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not (trainer.enable_validation and any(trainer.num_val_batches or [1])):
            self._report(trainer)

    # Checkpoint callbacks run after this one, so raising at once would lose their checkpoint.
    def on_train_epoch_start(self, *args: Any) -> None:
        self._leave_if_told()

    def on_train_batch_start(self, *args: Any) -> None:
        self._leave_if_told()

    def on_fit_end(self, *args: Any) -> None:
        # With nothing left to train, more ranks would be of no use.
        self._growth = None

    def _leave_if_told(self) -> None:
        if self._pruned_at is not None and not self._is_finishing:
            raise optuna.TrialPruned(f"Trial was pruned at step {self._pruned_at}.")
        if self._growth is not None:
            raise self._growth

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
        try:
            if self._trial.should_prune():
                self._pruned_at = self._step
        except LeavesToGrow as growth:
            if self._growth is None:
                save_before_leaving(trainer)
            self._growth = growth
        if self._pruned_at is not None:
            next_report = 2 * trainer.global_step - self._reported_at
            self._is_finishing = 0 <= trainer.estimated_stepping_batches < next_report
        self._step += 1
        self._reported_at = trainer.global_step
