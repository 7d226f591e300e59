"""The section with the trials' reports against their steps."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from optuna.trial import FrozenTrial

from optuna_mn._cli.export.report import drawing, markup
from optuna_mn._cli.export.report.markup import Html
from optuna_mn._cli.thinning import thinned

_MOST_CURVES, _MOST_REPORTS = 200, 200
_MARKED = ("baseline", "best")


def section(
    best_first: Sequence[FrozenTrial], kinds: Mapping[int, str], metric: str, sign: int
) -> Iterator[Html]:
    yield markup.heading("Curves")
    if not (reporting := [trial for trial in best_first if trial.intermediate_values]):
        yield markup.note("No trial has reported a value for a step.")
        return
    marked = [trial for trial in reporting if kinds[trial.number] in _MARKED]
    others = [trial for trial in reporting if kinds[trial.number] not in _MARKED]
    # What is drawn last lies on top.
    drawn = [*marked, *thinned(others, _MOST_CURVES - len(marked))][::-1]
    if len(drawn) < len(reporting):
        yield markup.note(
            f"{len(drawn)} of {len(reporting):,} curves are shown, at even intervals of rank."
        )
    if any(len(trial.intermediate_values) > _MOST_REPORTS for trial in drawn):
        yield markup.note(f"Of a long curve, {_MOST_REPORTS} evenly spaced reports are shown.")
    traces = [_trace(trial, kinds[trial.number]) for trial in drawn]
    for trace in {trace["name"]: trace for trace in traces}.values():
        trace["showlegend"] = True
    values = [value for trace in traces for value in trace["y"] if value is not None]
    if "range" in (axis := drawing.value_axis(metric, values, sign)):
        yield markup.note(drawing.OUT_OF_VIEW)
    layout = {"height": drawing.HEIGHT, "xaxis": drawing.titled("Step"), "yaxis": axis}
    layout |= {"showlegend": True, "legend": {"tracegroupgap": 0}}
    yield markup.plot({"data": traces, "layout": layout})


def _trace(trial: FrozenTrial, kind: str) -> dict[str, Any]:
    steps = thinned(sorted(trial.intermediate_values), _MOST_REPORTS)
    return {
        "name": kind,
        "legendgroup": kind,
        "legendrank": list(drawing.COLOURS).index(kind),
        "showlegend": False,
        "x": list(steps),
        "y": [drawing.finite(trial.intermediate_values[step]) for step in steps],
        "mode": "lines" if len(steps) > 1 else "markers",
        "opacity": 1 if kind in _MARKED else 0.55,
        "line": {
            "color": drawing.COLOURS[kind],
            "width": 2.5 if kind in _MARKED else 1.2,
            "dash": "dash" if kind == "baseline" else "solid",
        },
        "hovertemplate": f"Trial {trial.number}, step %{{x}}: %{{y:.6g}}<extra></extra>",
    }
