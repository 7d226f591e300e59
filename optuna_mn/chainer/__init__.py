"""Chainer's evaluator and pruning extension.

Import this module before ``chainer``: that makes Chainer 7.8.1 work on a current Python and NumPy.
"""

from optuna_mn.chainer import _compat  # noqa: F401
from optuna_mn.chainer._evaluator import MultiNodeAggregationEvaluator
from optuna_mn.chainer._pruning import ChainerPruningExtension

__all__ = ["ChainerPruningExtension", "MultiNodeAggregationEvaluator"]
