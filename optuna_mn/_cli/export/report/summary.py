"""The sections that are text and tables: the counts, the best trials and the failures."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence

import optuna

from optuna_mn._cli.export.redaction import redacted
from optuna_mn._cli.export.report import markup
from optuna_mn._cli.export.report.drawing import COLOURS, shown
from optuna_mn._cli.export.report.markup import Html
from optuna_mn._cli.export.results import Results
from optuna_mn._cli.status.overview import Facts
from optuna_mn._search.confirm.result import stored_confirmation

_LONGEST_MESSAGE = 300


def counts(results: Results, metrics: Sequence[str]) -> Iterator[Html]:
    in_state = collections.Counter(each.state for each in results.trials)
    states = ", ".join(f"{in_state[state]:,} {state}" for state in COLOURS if in_state[state])
    goals = zip(results.facts["directions"], metrics, strict=True)
    sentences = [f"Goal: {', '.join(map(' '.join, goals))}.", f"Trials: {states or 'none yet'}."]
    if retried := sum(each.attempts > 1 for each in results.trials):
        sentences.append(f"Trials with several attempts ({retried:,}) count once.")
    if results.slot_time.ends:
        in_trials, in_jobs, unit = results.hours
        sentences.append(f"{in_trials:,.2f} {unit} hours in trials, and {in_jobs:,.2f} in jobs.")
    yield markup.paragraph(" ".join(sentences))


def best(facts: Facts, metrics: Sequence[str]) -> Iterator[Html]:
    """A column for each trial, since there may be many parameters."""
    front, columns = facts["pareto_front"], {}
    title = "The best trials" if front is None else "The Pareto front"
    yield markup.heading(title + " and the baseline" * bool(facts["baseline"]))
    if not facts["best"]:
        yield markup.note("No trial is complete yet.")
    elif front and front > len(facts["best"]):
        yield markup.note(f"It has {front:,} trials, of which {len(facts['best'])} are shown.")
    trials = [(f"Trial {trial['number']}", trial) for trial in facts["best"]]
    if trials and front is None and trials[0][1]["feasible"]:
        trials[0] = (f"Best: trial {trials[0][1]['number']}", trials[0][1])
    if baseline := facts["baseline"]:
        # It stands beside the best, and not among the runners-up again.
        trials[1:] = [
            each for each in trials[1:] if front or each[1]["number"] != baseline["number"]
        ]
        trials.insert(
            len(trials) if front else 1, (f"Baseline: trial {baseline['number']}", baseline)
        )
    names = sorted({name for _, trial in trials for name in trial["params"]})
    for header, trial in trials:
        header += " (infeasible)" * (not trial["feasible"])
        header += " (other code)" * bool(trial["other_code"])
        values = trial["values"] or [trial["state"]] * len(metrics)
        columns[header] = [*values, *(trial["params"].get(name, "") for name in names)]
    if columns:
        rows = zip([*metrics, *names], *columns.values(), strict=True)
        yield markup.table([["", *columns], *(list(map(shown, row)) for row in rows)], len(metrics))
    if edited := sorted({name for _, trial in trials for name in trial["other_code"]}):
        yield markup.note(f"Changed since the trials with other code: {', '.join(edited)}.")


def confirmed(study: optuna.Study) -> Iterator[Html]:
    if confirmation := stored_confirmation(study):
        yield markup.heading("Confirmed with new seeds")
        yield markup.table(redacted(confirmation.cells))
        yield from map(markup.note, redacted(confirmation.notes))


def failures(facts: Facts) -> Iterator[Html]:
    yield markup.heading("Failures")
    if not facts["failures"]:
        yield markup.note("No trial has failed by its own doing.")
    for kind, title in (("failures", "Failed"), ("interruptions", "Interrupted attempts")):
        rows = [
            [each["cause"], f"{each['count']:,}", str(each["last_trial"]), _cut(each["message"])]
            for each in facts[kind]
        ]
        if rows:
            yield markup.table([[title, "Count", "Last trial", "Its message"], *rows])


def _cut(message: str) -> str:
    return message[:_LONGEST_MESSAGE] + "…" * (len(message) > _LONGEST_MESSAGE)
