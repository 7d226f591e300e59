"""Lightning: running a Trainer on one trial's ranks, and pruning from it."""

from optuna_mn.lightning._pruning import PruningCallback
from optuna_mn.lightning._trainer import trainer_kwargs

__all__ = ["PruningCallback", "trainer_kwargs"]
