"""The checkpoint from which a trial goes on once it has grown."""

from __future__ import annotations

import os
from typing import Any

from optuna_mn._compat.lightning import each, last_step_saved
from optuna_mn.lightning._packages import Checkpoint
from optuna_mn.lightning._trainer import resumes_from_last


def save_before_leaving(trainer: Any) -> None:
    """Have ``last.ckpt`` brought up to date, after all other callbacks have had their turn.

    `ModelCheckpoint` rewrites that file only when it saves another, as when its metric improves.
    """
    trainer.callbacks.append(_SavingLast())


class _SavingLast(Checkpoint):
    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        trainer.callbacks.remove(self)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.is_last_batch:
            self._save(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._save(trainer)

    def _save(self, trainer: Any) -> None:
        kinds = each("callbacks", "ModelCheckpoint")
        savers: list[Any] = [found for found in trainer.callbacks if isinstance(found, kinds)]
        usable = [saver for saver in savers if saver.save_last or not resumes_from_last(trainer)]
        if not savers or trainer.global_step in map(last_step_saved, usable):
            return
        saver = max(savers, key=lambda saver: bool(saver.save_last))
        path = saver.last_model_path or saver.format_checkpoint_name({}, saver.CHECKPOINT_NAME_LAST)
        saver.last_model_path = path
        # With `save_last="link"`, writing through the link would replace the best checkpoint.
        if trainer.is_global_zero and os.path.islink(path):
            os.remove(path)
        trainer.save_checkpoint(path)
