"""Hugging Face transformers: pruning from a Trainer, and resuming it."""

from optuna_mn.transformers._checkpoints import latest_checkpoint
from optuna_mn.transformers._pruning import PruningCallback

__all__ = ["PruningCallback", "latest_checkpoint"]
