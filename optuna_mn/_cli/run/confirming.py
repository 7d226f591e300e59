"""``--confirm``: whether the line can have it, and whether its search is over."""

from __future__ import annotations

import argparse

import optuna

from optuna_mn._cli.run.placeholders import Template
from optuna_mn._cli.run.target import Target
from optuna_mn._cli.usage import UsageError, warn
from optuna_mn._jobs import registry
from optuna_mn._sampling import exhaustive
from optuna_mn._search.confirm.runs import MOST_RUNS
from optuna_mn._search.trials.store import COUNTED
from optuna_mn._storage.write_behind.backends import backend_for


def check(options: argparse.Namespace, template: Template) -> None:
    """These mistakes would otherwise show only after the whole search."""
    if not options.confirm:
        if options.finalists:
            raise UsageError("--finalists is for --confirm. Add that, as in `--confirm 5`.")
        return
    if len(options.goals) > 1:
        raise UsageError(
            f"--confirm compares trials by one metric, but the line has {len(options.goals)}. "
            "Optimise one, and name the others in --record."
        )
    has_an_end = options.trials or options.timeout or options.target is not None
    if not (has_an_end or options.sampler == "grid"):
        raise UsageError("--confirm runs once the search has reached its total. Add --trials.")
    if ((options.finalists or 1) + bool(options.first)) * options.confirm > MOST_RUNS:
        raise UsageError(
            f"--confirm and --finalists ask for more than the limit of {MOST_RUNS} runs. Lower one."
        )
    if not template.uses("seed") or "seed" in template.space:
        warn(
            "The line has no {seed} of ours, so the runs of --confirm differ only if the program "
            "draws a seed itself. Pass it one, as in --seed '{seed}'."
        )


def has_reached_total(study: optuna.Study, options: argparse.Namespace) -> bool:
    return bool(options.trials and len(study.get_trials(False, COUNTED)) >= options.trials)


def count_stops(study: optuna.Study) -> int:
    return registry.read(backend_for(study)).stops


def is_due(study: optuna.Study, options: argparse.Namespace, target: Target, stops: int) -> bool:
    """After a search, before which `count_stops` gave `stops`. If it is not due, say why."""
    # A grid may have fewer points than the total.
    is_exhausted = not exhaustive.points_left(study)
    is_over = has_reached_total(study, options) or is_exhausted or target.is_reached(study)
    if (is_over or not options.trials) and count_stops(study) == stops:
        return True
    warn("The search has ended early, so nothing is confirmed. Run the same line again.")
    return False
