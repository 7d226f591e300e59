"""Optuna for jobs in which one trial is trained by many processes on many nodes."""

from optuna_mn._chainermn import ChainerMNStudy, ChainerMNTrial
from optuna_mn._cluster.cluster import Cluster
from optuna_mn._cluster.command import Command
from optuna_mn._creation import create_study, load_study
from optuna_mn._evaluation import AverageMeter, gather, mean, shard
from optuna_mn._plot import plot_allocation
from optuna_mn._sampling.pruner import HalvingPruner
from optuna_mn._sampling.sampler import CurveSampler
from optuna_mn._study import MultiNodeStudy
from optuna_mn._trial import MultiNodeTrial
from optuna_mn.exceptions import (
    DatabaseOutageError,
    LockstepError,
    RemoteError,
    TrialTimeoutError,
    WorkerLostError,
)

__version__ = "0.4.0"

__all__ = [
    "AverageMeter",
    "ChainerMNStudy",
    "ChainerMNTrial",
    "Cluster",
    "Command",
    "CurveSampler",
    "DatabaseOutageError",
    "HalvingPruner",
    "LockstepError",
    "MultiNodeStudy",
    "MultiNodeTrial",
    "RemoteError",
    "TrialTimeoutError",
    "WorkerLostError",
    "__version__",
    "create_study",
    "gather",
    "load_study",
    "mean",
    "plot_allocation",
    "shard",
]
