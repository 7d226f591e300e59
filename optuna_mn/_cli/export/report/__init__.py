"""The HTML report: one page with Plotly's script inside it. Only this package imports Plotly."""

from __future__ import annotations

import time
from collections.abc import Iterator

from optuna_mn._cli.export.report import curves, markup, progress, slots, summary
from optuna_mn._cli.export.report.markup import Html
from optuna_mn._cli.export.report.ranges import ranges_of
from optuna_mn._cli.export.report.ranks import RankSections
from optuna_mn._cli.export.results import Results
from optuna_mn._sampling.observations import rankings_of
from optuna_mn._sampling.ranking import is_feasible, sign_of


def as_html(results: Results) -> str:
    return markup.page(results.facts["study"], _sections(results))


def _sections(results: Results) -> Iterator[Html]:
    facts, directions = results.facts, results.study.directions
    has_several = len(directions) > 1
    unnamed = [f"value {n}" for n in range(len(directions))] if has_several else ["value"]
    metrics = results.metrics or unnamed
    trials, kinds = [each.trial for each in results.trials], _kinds(results)
    rankings, covering = rankings_of(trials, directions), ranges_of(trials)
    by_objective = [
        RankSections(ranked, covering, kinds, f" by {metric}" * has_several)
        for ranked, metric in zip(rankings, metrics, strict=True)
    ]

    yield from summary.counts(results, metrics)
    for ranks in by_objective:
        yield from ranks.warnings()
    yield from summary.best(facts, metrics)
    yield from summary.confirmed(results.study)
    # Optuna takes no reports where there are several objectives.
    if not has_several:
        shares = {trial.number: share for trial, share in rankings[0]}
        best_first = sorted(trials, key=lambda trial: shares.get(trial.number, 1.0))
        yield from curves.section(best_first, kinds, metrics[0], sign_of(directions[0]))
    yield from progress.trade_offs(results, metrics)
    yield from progress.best_against_hours(results, metrics)
    for ranks in by_objective:
        yield from ranks.parameters()
        yield from ranks.importances()
    yield from summary.failures(facts)
    yield from slots.section(results)
    when = time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(results.now))
    yield markup.note(f"Written by optuna-mn export on {when}.")


def _kinds(results: Results) -> dict[int, str]:
    """For each trial's number, what gives it its colour."""
    kinds = {
        each.trial.number: each.state if each.failure or is_feasible(each.trial) else "infeasible"
        for each in results.trials
    }
    facts = results.facts
    if facts["baseline"]:
        kinds[facts["baseline"]["number"]] = "baseline"
    if facts["best"] and facts["best"][0]["feasible"] and facts["pareto_front"] is None:
        kinds[facts["best"][0]["number"]] = "best"
    return kinds
