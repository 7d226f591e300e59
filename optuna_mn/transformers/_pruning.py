"""Pruning from a Hugging Face Trainer."""

from __future__ import annotations

from typing import Any

import optuna
from optuna.trial import BaseTrial
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from optuna_mn._comm.torch.trainer_hook import correct_every_trainer
from optuna_mn._trial import MultiNodeTrial, context_of
from optuna_mn._trial_spec import LeavesToGrow


class PruningCallback(TrainerCallback):
    """Reports a metric after each evaluation in training, and prunes on all ranks together.

    Give it to the Trainer on every rank. The step is the Trainer's ``global_step``. ``train``
    raises ``TrialPruned`` once that evaluation's checkpoint, if one is due, has been saved, but
    never after its last evaluation.

    Args:
        trial: The objective's trial.
        monitor: The metric's name, such as ``"eval_loss"``. The ``eval_`` may be left out. Rank 0's
            value counts.
    """

    def __init__(self, trial: BaseTrial, monitor: str) -> None:
        self.monitor = monitor
        self._trial = trial
        self._is_training = False
        self._unreported: dict[str, Any] | None = None
        self._growth: LeavesToGrow | None = None
        self._saved_at: int | None = None
        # Under `ask` and `tell`, no call of `optimize` has seen to this.
        correct_every_trainer()
        if isinstance(trial, MultiNodeTrial):
            context_of(trial).leaves_cycles = True

    def on_train_begin(self, args: TrainingArguments, *_: Any, **kwargs: Any) -> None:
        if args.eval_strategy == "no":
            raise ValueError(
                "PruningCallback reports after each evaluation, but this Trainer has "
                'eval_strategy="no". Pass "epoch" or "steps" to TrainingArguments.'
            )
        if isinstance(self._trial, MultiNodeTrial):
            _check_size(args.world_size, self._trial.world_size)
        self._is_training = True
        self._unreported = self._growth = self._saved_at = None

    def on_evaluate(self, *_: Any, **kwargs: Any) -> None:
        # With several data sets, one evaluation calls this once for each.
        if self._is_training:
            self._unreported = (self._unreported or {}) | kwargs["metrics"]

    # The Trainer saves after `on_evaluate`, so the report waits for whatever it does next.
    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._report(state):
            self._ask(state)
        if self._growth and self._saved_at == state.global_step:
            raise self._growth

    on_epoch_begin = on_step_begin

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # No checkpoint was due at the evaluation, and the grown trial must not go back.
        if self._growth:
            control.should_save = True

    def on_save(self, args: TrainingArguments, state: TrainerState, *_: Any, **kwargs: Any) -> None:
        self._saved_at = state.global_step

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._is_training = False
        self._report(state)

    def _report(self, state: TrainerState) -> bool:
        """Return whether there was an evaluation to report."""
        metrics, self._unreported = self._unreported, None
        if metrics is None:
            return False
        value: Any = metrics.get(self.monitor, metrics.get(f"eval_{self.monitor}"))
        if value is None and state.is_world_process_zero:
            raise ValueError(
                f"PruningCallback monitors {self.monitor!r}, but the evaluation gave "
                f"{sorted(metrics)}. Use one of these, or return it from `compute_metrics`."
            )
        self._trial.report(value, state.global_step)
        return True

    def _ask(self, state: TrainerState) -> None:
        try:
            if self._trial.should_prune():
                self._is_training = False
                raise optuna.TrialPruned(f"Trial was pruned at step {state.global_step}.")
        except LeavesToGrow as growth:
            self._growth = growth


def _check_size(trainers: int, trials: int) -> None:
    if trainers != trials:
        raise ValueError(
            f"The Trainer runs on {trainers} process(es), but the trial has {trials}. Create the "
            "study with `comm=optuna_mn.torch.world()`, make the TrainingArguments after that "
            "call, and pass them `use_cpu=True` where there is no GPU."
        )
