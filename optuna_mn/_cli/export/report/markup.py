"""The parts of the page. Each function takes plain text, and escapes it."""

from __future__ import annotations

import html
import importlib.resources
import json
import string
from collections.abc import Iterable, Mapping, Sequence
from typing import NewType

from plotly.offline import get_plotlyjs

from optuna_mn._plot import Figure

Html = NewType("Html", str)


def page(title: str, parts: Iterable[Html]) -> str:
    template = importlib.resources.files(__package__).joinpath("page.html").read_text("utf-8")
    return string.Template(template).substitute(
        title=html.escape(title), body="\n".join(parts), plotly=get_plotlyjs()
    )


def heading(text: str) -> Html:
    return Html(f"<h2>{html.escape(text)}</h2>")


def paragraph(text: str) -> Html:
    return Html(f"<p>{html.escape(text)}</p>")


def note(text: str) -> Html:
    return Html(f'<p class="note">{html.escape(text)}</p>')


def warning(text: str) -> Html:
    return Html(f'<p class="warning">{html.escape(text)}</p>')


def legend(colours: Mapping[str, str]) -> Html:
    entries = (
        f'<span><b style="color: {colour}">&#9679;</b> {html.escape(name)}</span>'
        for name, colour in colours.items()
    )
    return Html(f'<p class="note legend">{"".join(entries)}</p>')


def table(cells: Sequence[Sequence[str]], bold_rows: int = 0) -> Html:
    """The first row is the header, and so many after it are as bold."""
    rows = []
    for index, row in enumerate(cells):
        tag = "th" if index <= bold_rows else "td"
        rows.append(f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in row)}</tr>")
    return Html(f'<div class="table"><table>{"".join(rows)}</table></div>')


def plot(figure: Figure) -> Html:
    # Inside a script element, only "<" can end the element or change how it is parsed.
    data = json.dumps(figure, allow_nan=False, separators=(",", ":")).replace("<", r"\u003c")
    return Html(
        f'<div><div class="plot" style="height: {figure["layout"]["height"]}px"></div>'
        f'<script type="application/json">{data}</script></div>'
    )


def grid(parts: Iterable[Html]) -> Html:
    return Html(f'<div class="grid">{"".join(parts)}</div>')
