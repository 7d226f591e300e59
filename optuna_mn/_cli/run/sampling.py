"""The samplers of ``optuna-mn run``."""

from __future__ import annotations

import importlib.util
import warnings
from collections.abc import Callable

from optuna import samplers
from optuna.exceptions import ExperimentalWarning

from optuna_mn._cli.usage import UsageError
from optuna_mn._sampling.grid import Grid
from optuna_mn._sampling.points import Distributions
from optuna_mn._sampling.sampler import CurveSampler

# Each one's class, and the packages that it needs beyond Optuna's own.
SAMPLERS: dict[str, tuple[Callable[..., samplers.BaseSampler], tuple[str, ...]]] = {
    "auto": (CurveSampler, ()),
    "tpe": (samplers.TPESampler, ()),
    "random": (samplers.RandomSampler, ()),
    "grid": (Grid, ()),
    "qmc": (samplers.QMCSampler, ("scipy",)),
    "cmaes": (samplers.CmaEsSampler, ("cmaes",)),
    "gp": (samplers.GPSampler, ("scipy", "torch")),
    "nsgaii": (samplers.NSGAIISampler, ()),
}


def make_sampler(name: str, seed: int | None, space: Distributions) -> samplers.BaseSampler:
    make, packages = SAMPLERS[name]
    if missing := [package for package in packages if not importlib.util.find_spec(package)]:
        raise UsageError(
            f"--sampler {name} needs more packages: `pip install {' '.join(missing)}`."
        )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ExperimentalWarning)
        return Grid(space, seed) if make is Grid else make(seed=seed)
