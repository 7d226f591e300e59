"""Exact evaluation: these give the one-process result on any number of ranks."""

from optuna_mn._evaluation.gathering import gather
from optuna_mn._evaluation.means import AverageMeter, mean
from optuna_mn._evaluation.shards import shard

__all__ = ["AverageMeter", "gather", "mean", "shard"]
