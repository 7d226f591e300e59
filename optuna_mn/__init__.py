"""Optuna for jobs in which one trial is trained by many processes on many nodes."""

from optuna_mn._chainermn import ChainerMNStudy, ChainerMNTrial
from optuna_mn._creation import create_study, load_study
from optuna_mn._evaluation import AverageMeter, gather, mean, shard
from optuna_mn._study import MultiNodeStudy
from optuna_mn._trial import MultiNodeTrial
from optuna_mn.exceptions import LockstepError, RemoteError, TrialTimeoutError

__version__ = "0.1.0"

__all__ = [
    "AverageMeter",
    "ChainerMNStudy",
    "ChainerMNTrial",
    "LockstepError",
    "MultiNodeStudy",
    "MultiNodeTrial",
    "RemoteError",
    "TrialTimeoutError",
    "__version__",
    "create_study",
    "gather",
    "load_study",
    "mean",
    "shard",
]
