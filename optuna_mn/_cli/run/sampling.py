"""The samplers of ``optuna-mn run``."""

from __future__ import annotations

import importlib.util
import warnings
from collections.abc import Mapping
from typing import Any

from optuna import Study, samplers
from optuna.distributions import BaseDistribution, FloatDistribution
from optuna.exceptions import ExperimentalWarning
from optuna.trial import FrozenTrial

from optuna_mn._cli.usage import UsageError
from optuna_mn._sampling.grid import Grid
from optuna_mn._sampling.points import Condition, Distributions
from optuna_mn._sampling.sampler import CurveSampler
from optuna_mn._sampling.space import nearest

# Each one's class, and the packages that it needs beyond Optuna's own.
SAMPLERS: dict[str, tuple[type[samplers.BaseSampler], tuple[str, ...]]] = {
    "auto": (CurveSampler, ()),
    "tpe": (samplers.TPESampler, ()),
    "random": (samplers.RandomSampler, ()),
    "grid": (Grid, ()),
    "qmc": (samplers.QMCSampler, ("scipy",)),
    "cmaes": (samplers.CmaEsSampler, ("cmaes",)),
    "gp": (samplers.GPSampler, ("scipy", "torch")),
    "nsgaii": (samplers.NSGAIISampler, ()),
}


def make_sampler(
    name: str,
    seed: int | None,
    space: Distributions,
    conditions: Mapping[str, Condition] | None = None,
) -> samplers.BaseSampler:
    kind, packages = SAMPLERS[name]
    if missing := [package for package in packages if not importlib.util.find_spec(package)]:
        raise UsageError(
            f"--sampler {name} needs more packages: `pip install {' '.join(missing)}`."
        )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ExperimentalWarning)
        if kind is Grid:
            return Grid(space, seed, conditions)
        return CurveSampler(seed) if kind is CurveSampler else _on_exact_steps(kind, seed)


def _on_exact_steps(kind: type[samplers.BaseSampler], seed: int | None) -> samplers.BaseSampler:
    """Optuna's samplers give 0.30000000000000004 for three steps of 0.1. The program gets 0.3."""

    def exact(value: Any, distribution: BaseDistribution) -> Any:
        has_steps = isinstance(distribution, FloatDistribution) and distribution.step
        return nearest(value, distribution) if has_steps else value

    class OnExactSteps(kind):  # type: ignore[valid-type, misc]
        def sample_relative(
            self, study: Study, trial: FrozenTrial, space: Distributions
        ) -> dict[str, Any]:
            params = super().sample_relative(study, trial, space)
            return {name: exact(value, space[name]) for name, value in params.items()}

        def sample_independent(
            self, study: Study, trial: FrozenTrial, name: str, distribution: BaseDistribution
        ) -> Any:
            return exact(super().sample_independent(study, trial, name, distribution), distribution)

    # Optuna's warnings name a sampler by its class.
    OnExactSteps.__name__ = kind.__name__
    return OnExactSteps(seed=seed)
