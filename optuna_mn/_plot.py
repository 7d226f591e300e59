"""A picture of which trial held which slot when."""

from __future__ import annotations

import collections
import html
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import optuna
from optuna.trial import FrozenTrial

from optuna_mn._compat import optuna as internals
from optuna_mn._jobs import liveness, registry
from optuna_mn._sampling import ends
from optuna_mn._search.trials import external_stop
from optuna_mn._search.usage import placements
from optuna_mn._search.usage.placements import Period, Stretch
from optuna_mn._search.usage.slot_time import SlotTime
from optuna_mn._storage import retries

Figure = dict[str, Any]
"""A figure as Plotly's JavaScript takes it. Its Python classes are slow to check a large one."""
Span = tuple[FrozenTrial, Stretch]

_IDLE, _STARTING = "Idle", "Starting workers"
# Neighbours take the two shades in turn, since outlines would cover the bars of short trials.
SHADES = {
    _IDLE: ("#e4e4e4",),
    _STARTING: ("#9a9a9a",),
    "Complete": ("#0072b2", "#00558a"),
    "Pruned": ("#e69f00", "#c58300"),
    "Fail": ("#cc3311", "#a02408"),
    "Interrupted": ("#cc79a7", "#ac5587"),
    "Running": ("#009e73", "#007a58"),
}
_UNUSED = "never used"
_UNITS = {"Hours": 3600, "Minutes": 60, "Seconds": 1}
_ROW_HEIGHT = 14


class _Row(NamedTuple):
    is_unused: bool
    host: str
    lane: int
    """Jobs that share a host at the same time each number their slots from 0, and get a lane."""
    slot: int


class _Bar(NamedTuple):
    kind: str
    row: _Row
    start: float
    end: float
    hover: str
    label: str = ""


def plot_allocation(study: optuna.Study) -> Any:
    """A Plotly figure of slots against time, coloured by each trial's state.

    Local. It takes any stored study, and leaves out the trials that have no record of their slots.
    It needs the ``plot`` extra.
    """
    try:
        import plotly.graph_objects as go
    except ImportError:
        raise ImportError("`plot_allocation` needs Plotly: `pip install plotly`.") from None

    now, slot_time = time.time(), SlotTime()
    storage = internals.storage_of(getattr(study, "delegate", None) or study)
    records = registry.in_attrs(storage.get_study_system_attrs(internals.study_id(study)))
    alive = {job.period for job in liveness.alive_in(records, storage, now)}
    spans = [
        (trial, stretch)
        for trial in study.get_trials(deepcopy=False)
        for stretch in placements.stretches_of(trial, now, alive)
    ]
    slot_time.add(stretch for _, stretch in spans)
    share = slot_time.share()
    summary = "no trial has a record of its slots" if share is None else f"{share:.0%} in trials"
    title = f"{as_plain_text(study.study_name)}: {summary}"
    figure = go.Figure(allocation_figure(spans, slot_time))
    return figure.update_layout(title=title, template="plotly_white")


def allocation_figure(
    spans: Sequence[Span], slot_time: SlotTime, since: float | None = None
) -> Figure:
    """With `since`, it shows only the time after that, and `spans` may lack those before it."""
    bars = sorted(_bars(spans, slot_time), key=lambda bar: (bar.row, bar.start))
    labels = _labels(sorted({bar.row for bar in bars}))
    origin = min((period.began for period in slot_time.ends), default=0)
    origin = min([origin, *(bar.start for bar in bars)])
    length = max((bar.end for bar in bars), default=0) - origin
    unit = next(name for name, size in _UNITS.items() if length >= 5 * size or size == 1)
    traces = [
        {
            "type": "bar",
            "name": kind,
            "y": [labels[bar.row] for bar in chosen],
            "base": [(bar.start - origin) / _UNITS[unit] for bar in chosen],
            "x": [(bar.end - bar.start) / _UNITS[unit] for bar in chosen],
            "text": [bar.label for bar in chosen],
            "hovertext": [bar.hover for bar in chosen],
            "marker": {
                "color": list(itertools.islice(itertools.cycle(shades), len(chosen))),
                "line": {"width": 0},
            },
            "orientation": "h",
            "hoverinfo": "text",
            "textposition": "inside",
            "insidetextanchor": "middle",
            "textangle": 0,
            "textfont": {"color": "white", "size": 10},
        }
        for kind, shades in SHADES.items()
        if (chosen := [bar for bar in bars if bar.kind == kind])
    ]
    layout: dict[str, Any] = {
        "barmode": "overlay",
        "showlegend": True,
        "height": max(450, 200 + _ROW_HEIGHT * len(labels)),
        # A number that does not fit its bar shows when the plot is zoomed.
        "uniformtext": {"minsize": 10, "mode": "hide"},
        "xaxis": {"title": {"text": f"{unit} since the search began"}, "rangemode": "tozero"},
        "yaxis": {
            "title": {"text": "Slot"},
            "type": "category",
            "categoryorder": "array",
            "categoryarray": list(reversed(labels.values())),
        },
    }
    if since is not None:
        layout["xaxis"]["range"] = [(since - origin) / _UNITS[unit], length / _UNITS[unit]]
    return {"data": traces, "layout": layout}


def _bars(spans: Sequence[Span], slot_time: SlotTime) -> Iterator[_Bar]:
    """Every slot of a job is idle for as long as the job runs, and the other bars cover that."""
    rows = _rows([stretch for _, stretch in spans], slot_time)
    for period, by_slot in rows.items():
        began = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(period.began))
        hover = f"Idle, in the job of {period.slots} slot(s) that began at {began}"
        for row in by_slot.values():
            yield _Bar(_IDLE, row, period.began, slot_time.ends[period], hover)
    for trial, stretch in spans:
        kind = "Interrupted" if retries.was_lost(trial) else trial.state.name.capitalize()
        hover, end = _describe(trial, len(stretch.slots)), slot_time.end_of(stretch)
        for row in (rows[stretch.period][slot] for slot in stretch.slots):
            yield _Bar(kind, row, stretch.start, end, hover, str(trial.number))
            if startup := stretch.startup:
                yield _Bar(_STARTING, row, *startup, f"{_STARTING} for trial {trial.number}")


def _rows(
    stretches: Sequence[Stretch], slot_time: SlotTime
) -> dict[Period, dict[tuple[str, int], _Row]]:
    """The row of each slot of each job. A job takes over the rows of one that has ended."""
    slots: dict[Period, set[tuple[str, int]]] = collections.defaultdict(set)
    for stretch in stretches:
        slots[stretch.period].update(stretch.slots)
    busy_until: dict[tuple[str, int], float] = collections.defaultdict(float)
    rows = {}
    for period in sorted(slots, key=lambda period: period.began):
        slots[period] |= {(_UNUSED, n) for n in range(period.slots - len(slots[period]))}
        lanes = {}
        for host in {host for host, _ in slots[period]}:
            lanes[host] = next(n for n in itertools.count() if busy_until[host, n] <= period.began)
            busy_until[host, lanes[host]] = slot_time.ends[period]
        rows[period] = {
            (host, n): _Row(host == _UNUSED, host, lanes[host], n) for host, n in slots[period]
        }
    return rows


def _labels(rows: Sequence[_Row]) -> dict[_Row, str]:
    shared = {row.host for row in rows if row.lane}
    return {
        row: as_plain_text(
            f"{row.host}:{row.slot}" + f" (job {row.lane + 1})" * (row.host in shared)
        )
        for row in rows
    }


def _describe(trial: FrozenTrial, ranks: int) -> str:
    lines = [f"Trial {trial.number} on {ranks} rank(s)"]
    lines += [f"Values: {trial.values}"] * bool(trial.values)
    lines += [f"{name} = {value}" for name, value in trial.params.items()]
    lines += filter(None, [external_stop.stop_note(trial)])
    if cause := ends.cause_of(trial):
        lines.append(cause[:120])
    return "<br>".join(map(as_plain_text, lines))


def as_plain_text(text: str) -> str:
    """Plotly reads tags in any text, and LaTeX between dollar signs."""
    return html.escape(text, quote=False).replace("$", "&#36;")
