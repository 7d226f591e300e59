"""Pickled studies of release 0.3.0 look for their pruner here."""

from optuna_mn._sampling.pruner import HalvingPruner

__all__ = ["HalvingPruner"]
