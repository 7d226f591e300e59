"""A picture of which trial held which slot when."""

from __future__ import annotations

import html
import time
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from optuna_mn._failure import FAILURE_ATTR
from optuna_mn._search import placements

_COLOURS = {
    TrialState.COMPLETE: "#0072b2",
    TrialState.PRUNED: "#e69f00",
    TrialState.FAIL: "#cc3311",
    TrialState.RUNNING: "#009e73",
}


def plot_allocation(study: optuna.Study) -> Any:
    """A Plotly figure of slots against time, coloured by each trial's state.

    Local. It takes any stored study, and leaves out the trials that have no record of their slots.
    It needs the ``plot`` extra.
    """
    try:
        import plotly.graph_objects as go
    except ImportError:
        raise ImportError("`plot_allocation` needs Plotly: `pip install plotly`.") from None

    now = time.time()
    spans = [
        (trial, stretch)
        for trial in study.get_trials(deepcopy=False)
        for stretch in placements.stretches_of(trial, now)
    ]
    origin = min((stretch.period.began for _, stretch in spans), default=now)
    rows = sorted({slot for _, stretch in spans for slot in stretch.slots})
    figure = go.Figure()
    for state, colour in _COLOURS.items():
        bars = [(t, s, slot) for t, s in spans if t.state == state for slot in s.slots]
        if bars:
            figure.add_bar(
                name=state.name.capitalize(),
                orientation="h",
                y=[_label(slot) for _, _, slot in bars],
                base=[stretch.start - origin for _, stretch, _ in bars],
                x=[(stretch.end or now) - stretch.start for _, stretch, _ in bars],
                hovertext=[_describe(trial, len(stretch.slots)) for trial, stretch, _ in bars],
                hoverinfo="text",
                marker={"color": colour, "line": {"color": "white", "width": 1}},
            )
    share = placements.share_in_trials([stretch for _, stretch in spans])
    summary = "no trial has a record of its slots" if share is None else f"{share:.0%} in trials"
    return figure.update_layout(
        title=f"{_text(study.study_name)}: {summary}",
        template="plotly_white",
        barmode="overlay",
        showlegend=True,
        xaxis={"title": "Seconds since the search began", "rangemode": "tozero"},
        yaxis={
            "title": "Slot",
            "type": "category",
            "categoryorder": "array",
            "categoryarray": [_label(slot) for slot in reversed(rows)],
        },
    )


def _label(slot: tuple[str, int]) -> str:
    return _text(f"{slot[0]}:{slot[1]}")


def _describe(trial: FrozenTrial, ranks: int) -> str:
    lines = [f"Trial {trial.number} on {ranks} rank(s)"]
    lines += [f"Values: {trial.values}"] * bool(trial.values)
    lines += [f"{name} = {value}" for name, value in trial.params.items()]
    if isinstance(failure := trial.user_attrs.get(FAILURE_ATTR), dict):
        lines.append(f"{failure.get('type')}: {failure.get('message')}".partition("\n")[0][:120])
    return "<br>".join(map(_text, lines))


def _text(text: str) -> str:
    """Plotly reads tags in any text, and LaTeX between dollar signs."""
    return html.escape(text, quote=False).replace("$", "&#36;")
