"""The sections that rest on the trials' ranks: importances, and each parameter against rank."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial

from optuna_mn._cli.export.report import drawing, markup, ranges
from optuna_mn._cli.export.report.drawing import COLOURS, MOST_POINTS
from optuna_mn._cli.export.report.edges import edges_of
from optuna_mn._cli.export.report.importances import FEWEST_TRIALS, importances_of
from optuna_mn._cli.export.report.markup import Html
from optuna_mn._cli.thinning import thinned
from optuna_mn._plot import Figure
from optuna_mn._sampling.points import Distributions
from optuna_mn._sampling.space import Range

_MOST_PARAMETERS = 24
_MOST_TICKS = 12
# The points of one choice are spread sideways by this much, so that they do not hide each other.
_JITTER = 0.2


class RankSections:
    """For one objective. `by` names it in each heading, if the study has several."""

    def __init__(
        self,
        ranked: Sequence[tuple[FrozenTrial, float]],
        covering: Distributions,
        kinds: Mapping[int, str],
        by: str,
    ) -> None:
        self._ranked, self._covering, self._kinds, self._by = ranked, covering, kinds, by
        self._sample = thinned(ranked, MOST_POINTS)
        sampled = {name for trial, _ in self._sample for name in trial.params}
        self._names = [name for name in covering if name in sampled]
        self._importances = importances_of(self._sample, covering)

    def warnings(self) -> Iterator[Html]:
        best_first = [trial for trial, _ in self._ranked]
        for name, side, bound in edges_of(best_first, self._covering, self._importances):
            yield markup.warning(
                f"The best trials{self._by} lie at the {side} edge of the range of {name}, which "
                f"ends at {drawing.shown(bound)}. If that range can be widened, better values may "
                "lie beyond it."
            )

    def parameters(self) -> Iterator[Html]:
        yield markup.heading(f"Each parameter against rank{self._by}")
        if not self._names:
            yield markup.note("No parameter has had two values in trials that can be ranked.")
            return
        names = list(self._importances or self._names)
        yield markup.note(
            "Rank 1 is the best. Trials rank as the sampler ranks them: by their reports as far as "
            "they got, then by their values. Infeasible trials follow, and failed ones tie last."
        )
        if len(self._sample) < len(self._ranked):
            yield markup.note(
                f"These plots and the importances use {len(self._sample):,} of the "
                f"{len(self._ranked):,} ranked trials, at even intervals of rank."
            )
        if len(names) > _MOST_PARAMETERS:
            yield markup.note(f"The first {_MOST_PARAMETERS} of {len(names)} parameters are shown.")
        kinds = {self._kinds[trial.number] for trial, _ in self._sample}
        yield markup.legend({kind: colour for kind, colour in COLOURS.items() if kind in kinds})
        yield markup.grid(markup.plot(self._against_rank(n)) for n in names[:_MOST_PARAMETERS])

    def importances(self) -> Iterator[Html]:
        yield markup.heading(f"Importances{self._by}")
        if not self._importances:
            yield markup.note(
                f"They need {FEWEST_TRIALS} ranked trials, which differ in their parameters and in "
                "their results."
            )
            return
        yield markup.note(
            "How much each parameter sets the best quarter of the trials apart, by Optuna's "
            "PED-ANOVA on the ranks. Pruned and failed trials count. A parameter that the sampler "
            "has varied together with one that matters can get a share too."
        )
        names = list(self._importances)[:_MOST_PARAMETERS]
        shares, rows = [self._importances[name] for name in names], list(range(len(names)))
        bars = {
            "type": "bar",
            "orientation": "h",
            "x": shares,
            "y": rows,
            "hoverinfo": "skip",
            "text": [f"{share:.0%}" for share in shares],
            "textposition": "outside",
            "cliponaxis": False,
            "marker": {"color": COLOURS["complete"]},
        }
        ticks = {"tickvals": rows, "ticktext": [f"{drawing.label(name)} " for name in names]}
        layout = {
            "height": 70 + 26 * len(names),
            "margin": {"t": 30, "b": 30, "r": 50},
            "xaxis": {"tickformat": ".0%"},
            "yaxis": ticks | {"autorange": "reversed", "showgrid": False},
        }
        yield markup.plot({"data": [bars], "layout": layout})

    def _against_rank(self, name: str) -> Figure:
        whole, count = self._covering[name], len(self._ranked)
        points = [(trial, share) for trial, share in self._sample if ranges.has(trial, name)]
        values = [ranges.value_of(trial, name, whole) for trial, _ in points]
        axis, places = _axis_for(whole, values)
        traces: dict[str, dict[str, Any]] = {}
        for (trial, share), value, place in zip(points, values, places, strict=True):
            if (kind := self._kinds[trial.number]) not in traces:
                marker = {"color": COLOURS[kind], "size": 4 if count > 300 else 7, "opacity": 0.75}
                traces[kind] = {"name": kind, "mode": "markers", "marker": marker}
                traces[kind] |= {"hoverinfo": "text", "x": [], "y": [], "hovertext": []}
            rank = round(share * count + 0.5, 1)
            traces[kind]["x"].append(place)
            traces[kind]["y"].append(rank)
            traces[kind]["hovertext"].append(
                f"Trial {trial.number}, rank {rank:g}: {drawing.label(drawing.shown(value))}"
            )
        margin, ticks = 0.04 * count, list(thinned(range(1, count + 1), 3))
        layout = {
            "height": 270,
            "showlegend": False,
            "xaxis": drawing.titled(name) | axis,
            "yaxis": drawing.titled("Rank")
            | {"range": [count + margin, 1 - margin], "tickvals": ticks},
        }
        return {"data": list(traces.values()), "layout": layout}


def _axis_for(whole: BaseDistribution, values: list[Any]) -> tuple[dict[str, Any], list[float]]:
    """The axis shows the whole range. It comes with each value's place on it."""
    if isinstance(whole, CategoricalDistribution):
        index_of = {choice: index for index, choice in enumerate(whole.choices)}
        offsets = np.random.default_rng(0).uniform(-_JITTER, _JITTER, len(values)).round(3).tolist()
        ticks = thinned(range(len(index_of)), _MOST_TICKS)
        axis = {
            "tickvals": list(ticks),
            "ticktext": [drawing.label(str(whole.choices[tick]), 18) for tick in ticks],
            "range": [-0.5, len(index_of) - 0.5],
        }
        return axis, [index_of[each] + by for each, by in zip(values, offsets, strict=True)]
    assert isinstance(whole, Range)
    low, high = map(
        float, np.log10([whole.low, whole.high]) if whole.log else (whole.low, whole.high)
    )
    margin = 0.04 * high - 0.04 * low
    axis = {"range": [drawing.finite(low - margin), drawing.finite(high + margin)]}
    if whole.log:
        axis |= drawing.logarithmic(whole.low, whole.high)
    elif whole.step and (high - low) / whole.step < _MOST_TICKS:
        axis |= {"tick0": low, "dtick": whole.step}
    return axis, values
