"""The sections with complete trials' values: against the hours spent, and against each other."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from optuna.trial import FrozenTrial

from optuna_mn._cli.export.report import drawing, markup
from optuna_mn._cli.export.report.drawing import COLOURS, MOST_POINTS
from optuna_mn._cli.export.report.markup import Html
from optuna_mn._cli.export.results import Results
from optuna_mn._cli.thinning import thinned
from optuna_mn._sampling.ranking import Ranking, is_feasible, sign_of

_MOST_PAIRS = 6


def best_against_hours(results: Results, metrics: Sequence[str]) -> Iterator[Html]:
    spent, unit = _spent_by_each_end(results)
    yield markup.heading(f"The best value against {unit}")
    if not (complete := sorted(_feasible(results), key=lambda trial: spent[trial.number])):
        yield markup.note("No trial is complete and feasible yet.")
        return
    yield from _thinning_note(complete)
    baseline = results.facts["baseline"]
    for index, direction in enumerate(results.study.directions):
        sign = sign_of(direction)
        points = [(spent[trial.number], trial.values[index], trial.number) for trial in complete]
        points = [point for point in points if math.isfinite(point[1])]
        records = points[:1]
        for point in points:
            if sign * point[1] < sign * records[-1][1]:
                records.append(point)
        # The line goes on to where the search is now.
        records += [(max(spent.values()), *last[1:]) for last in records[-1:]]
        line = {"mode": "lines", "line": {"shape": "hv", "color": COLOURS["best"]}}
        traces = [_trace("complete", points), _trace("best", records) | line]
        if baseline and baseline["values"] and math.isfinite(value := baseline["values"][index]):
            level = [(x, value, baseline["number"]) for x in (0, max(spent.values()))]
            dashed = {"mode": "lines", "line": {"dash": "dash", "color": COLOURS["baseline"]}}
            traces.append(_trace("baseline", level) | dashed)
        across = drawing.titled(unit[0].upper() + unit[1:]) | {"rangemode": "tozero"}
        values = [value for trace in traces for value in trace["y"]]
        yield from _plot(traces, across, drawing.value_axis(metrics[index], values, sign))


def trade_offs(results: Results, metrics: Sequence[str]) -> Iterator[Html]:
    if len(metrics) < 2 or not (complete := _feasible(results)):
        return
    yield markup.heading("The objectives against each other")
    yield from _thinning_note(complete)
    pairs = list(itertools.combinations(range(len(metrics)), 2))
    if len(pairs) > _MOST_PAIRS:
        yield markup.note(f"The first {_MOST_PAIRS} of {len(pairs)} pairs are shown.")
    front = Ranking(1, results.study.directions).best_of(complete)
    signs = list(map(sign_of, results.study.directions))
    for pair in pairs[:_MOST_PAIRS]:
        points = [(t.values[pair[0]], t.values[pair[1]], t.number) for t in complete]
        points = [point for point in points if all(map(math.isfinite, point))]
        traces = [
            _trace("complete", [point for point in points if point[2] not in front]),
            _trace("best", [point for point in points if point[2] in front]),
        ]
        traces[1]["name"] = "Pareto front"
        across, up = (
            drawing.value_axis(metrics[n], [t.values[n] for t in complete], signs[n]) for n in pair
        )
        yield from _plot(traces, across, up)


def _feasible(results: Results) -> list[FrozenTrial]:
    complete = (each.trial for each in results.trials if each.state == "complete")
    return list(filter(is_feasible, complete))


def _spent_by_each_end(results: Results) -> tuple[dict[int, float], str]:
    """What the whole search had used when each trial ended, and its unit.

    That includes the trials which were running then. Without any records, it counts trials.
    """
    stretches = [stretch for each in results.trials for _, stretch in each.spans]
    if not stretches:
        return {each.trial.number: n + 1 for n, each in enumerate(results.trials)}, "trials"
    sizes = np.array(list(map(results.size_of, stretches)))
    times = np.array(
        [*(each.start for each in stretches), *map(results.slot_time.end_of, stretches)]
    )
    order = np.argsort(times, kind="stable")
    in_use = np.cumsum(np.concatenate([sizes, -sizes])[order])
    hours = np.cumsum([0, *(in_use[:-1] * np.diff(times[order]) / 3600).tolist()])
    ends = [
        end.timestamp() if (end := each.trial.datetime_complete) else results.now
        for each in results.trials
    ]
    numbers = (each.trial.number for each in results.trials)
    spent = dict(zip(numbers, np.interp(ends, times[order], hours).tolist(), strict=True))
    return spent, f"{results.hours.unit} hours"


def _thinning_note(complete: Sequence[FrozenTrial]) -> Iterator[Html]:
    if len(complete) > MOST_POINTS:
        yield markup.note(
            f"The best are taken from all {len(complete):,} complete trials. Of each kind of "
            f"point, at most {MOST_POINTS:,} are shown, at even intervals."
        )


def _trace(kind: str, points: Sequence[tuple[float, float, int]]) -> dict[str, Any]:
    points = thinned(points, MOST_POINTS)
    return {
        "name": kind,
        "x": [x for x, _, _ in points],
        "y": [y for _, y, _ in points],
        "customdata": [number for _, _, number in points],
        "mode": "markers",
        "marker": {"color": COLOURS[kind], "size": 5 if len(points) > 300 else 7, "opacity": 0.7},
        "hovertemplate": "Trial %{customdata}: %{x:.4g}, %{y:.6g}<extra></extra>",
    }


def _plot(
    traces: list[dict[str, Any]], across: dict[str, Any], up: dict[str, Any]
) -> Iterator[Html]:
    if "range" in across or "range" in up:
        yield markup.note(drawing.OUT_OF_VIEW)
    layout = {"height": drawing.HEIGHT, "xaxis": across, "yaxis": up, "showlegend": True}
    yield markup.plot({"data": traces, "layout": layout})
