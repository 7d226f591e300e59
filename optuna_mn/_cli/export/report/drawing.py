"""What the plots share: colours, labels, axes and thinning."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from optuna_mn._plot import SHADES, as_plain_text

COLOURS = {
    "complete": SHADES["Complete"][0],
    "pruned": SHADES["Pruned"][0],
    "failed": SHADES["Fail"][0],
    "interrupted": SHADES["Interrupted"][0],
    "running": SHADES["Running"][0],
    "waiting": "#9a9a9a",
    "stopped": "#9a9a9a",
    "infeasible": "#8c6bb1",
    "baseline": "#666666",
    "best": "#000000",
}
HEIGHT = 400
MOST_POINTS = 1_000
"""Plots are SVG, which draws without a GPU. It gets slow with many more points in each."""
OUT_OF_VIEW = "Some values lie far beyond the rest. The plot's Autoscale button shows them."

_LONGEST_LABEL = 40
# Positive values that span a larger factor get a logarithmic axis.
_WIDEST_LINEAR = 100
# A value is far out if it is this many times as far from the median as the upper decile is.
_FAR_OUT = 5


def shown(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def label(text: str, longest: int = _LONGEST_LABEL) -> str:
    """Long text loses its middle, since paths and dotted names often differ only at their end."""
    if len(text) > longest:
        text = f"{text[: longest // 2 - 1]}…{text[-longest // 2 :]}"
    return as_plain_text(text)


def titled(text: str) -> dict[str, Any]:
    return {"title": {"text": label(text)}}


def finite(value: float) -> float | None:
    """JSON has no other numbers, and Plotly leaves a gap for None."""
    return value if math.isfinite(value) else None


def logarithmic(low: float, high: float) -> dict[str, Any]:
    """Plotly's own ticks between the powers of ten are bare digits, which are easy to misread."""
    decades = math.log10(high) - math.log10(low)
    if decades >= 2:
        return {"type": "log", "dtick": math.ceil(decades / 6)}
    if decades < 1:
        return {"type": "log", "tickformat": "~g"}
    first = math.floor(math.log10(low))
    ticks = [digit * 10.0**power for power in range(first, first + 3) for digit in (1, 2, 5)]
    return {"type": "log", "tickvals": ticks, "ticktext": [f"{tick:g}" for tick in ticks]}


def value_axis(title: str, values: Iterable[float], sign: int) -> dict[str, Any]:
    """A few trials that have diverged must not flatten all the others."""
    numbers = np.array([value for value in values if math.isfinite(value)], dtype=float)
    if not len(numbers):
        return titled(title)
    # The lowest loss is the best.
    best, median, decile, worst = np.quantile(sign * numbers, [0, 0.5, 0.9, 1], method="lower")
    limit = min(worst, median + _FAR_OUT * (decile - best))
    low, high = sorted([float(sign * best), float(sign * limit)])
    if numbers.min() > 0 and high > _WIDEST_LINEAR * low:
        return titled(title) | logarithmic(low, high)
    margin = 0.05 * (high - low)
    if limit == worst or not 0 < margin < math.inf:
        return titled(title)
    return titled(title) | {"range": [low - margin, high + margin]}
