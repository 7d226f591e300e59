"""How much each parameter decides a trial's rank."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import optuna
from optuna.importance import PedAnovaImportanceEvaluator, get_param_importances
from optuna.trial import FrozenTrial

from optuna_mn._cli.export.report import ranges
from optuna_mn._log import quietly
from optuna_mn._sampling.points import Distributions

FEWEST_TRIALS = 10
# Optuna's default is a tenth, which in a search of 30 trials is too few to show a distribution.
_GOOD_SHARE = 0.25


def importances_of(
    ranked: Sequence[tuple[FrozenTrial, float]], covering: Distributions
) -> dict[str, float]:
    """They sum to 1, and the largest is first. There are none if the trials cannot tell."""
    outcomes = {(trial.state, *(trial.values or ())) for trial, _ in ranked}
    # Failed trials tie last, and must not count as good ones where nearly all have failed.
    ahead = sum(share < ranked[-1][1] for _, share in ranked)
    if len(ranked) < FEWEST_TRIALS or len(outcomes) < 2 or not (ahead and covering):
        return {}
    study, good_share = (
        _as_complete(ranked, covering),
        min(_GOOD_SHARE, (ahead - 0.5) / len(ranked)),
    )
    # A sampler crowds some idle parameters together, and spreads others only among its best trials.
    # So the good trials must differ both from all trials and from an even spread over the range.
    from_all, from_even = (_divergences(study, good_share, local) for local in (True, False))
    lesser = {name: min(from_all[name], from_even[name]) for name in sorted(from_all)}
    if not (total := sum(lesser.values())):
        return {}
    return {name: lesser[name] / total for name in sorted(lesser, key=lambda name: -lesser[name])}


def _as_complete(
    ranked: Sequence[tuple[FrozenTrial, float]], covering: Distributions
) -> optuna.Study:
    """Optuna sees only complete trials, so each trial becomes one, with its rank as its value."""
    with quietly():
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler())
    for trial, share in ranked:
        asked = {name: each for name, each in covering.items() if ranges.has(trial, name)}
        params = {name: ranges.value_of(trial, name, each) for name, each in asked.items()}
        study.add_trial(optuna.create_trial(value=share, params=params, distributions=asked))
    return study


def _divergences(study: optuna.Study, good_share: float, is_local: bool) -> dict[str, float]:
    evaluator = PedAnovaImportanceEvaluator(target_quantile=good_share, evaluate_on_local=is_local)
    with warnings.catch_warnings():
        # It warns of each parameter that only one trial has or lacks.
        warnings.simplefilter("ignore")
        return get_param_importances(study, evaluator=evaluator, normalize=False)
