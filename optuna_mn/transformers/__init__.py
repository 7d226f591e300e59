"""Hugging Face transformers: pruning from a Trainer."""

from optuna_mn.transformers._pruning import PruningCallback

__all__ = ["PruningCallback"]
