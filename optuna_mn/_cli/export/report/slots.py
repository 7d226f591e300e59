"""The section with the picture of which trial held which slot when."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from optuna_mn._cli.export.report import markup
from optuna_mn._cli.export.report.markup import Html
from optuna_mn._cli.export.results import Results
from optuna_mn._plot import allocation_figure

# A browser takes about a second to draw this many.
_MOST_BARS = 3_000
_GREATEST_HEIGHT = 900


def section(results: Results) -> Iterator[Html]:
    yield markup.heading("Slots")
    slot_time = results.slot_time
    if (share := slot_time.share()) is None:
        yield markup.note("No trial has a record of its slots.")
        return
    yield markup.note(f"{share:.0%} of the jobs' slot time was spent in trials.")
    spans = [span for each in results.trials for span in each.spans]
    spans.sort(key=lambda span: -slot_time.end_of(span[1]))
    bars = itertools.accumulate(len(stretch.slots) for _, stretch in spans)
    count = max(1, sum(total <= _MOST_BARS for total in bars))
    since = None
    if count < len(spans):
        # Before this moment, the trials that are left out would look like idle time.
        since = slot_time.end_of(spans[count][1])
        yield markup.note(
            "Only the end of the search is shown. For all of it, run optuna-mn status --plot FILE."
        )
    figure = allocation_figure(spans[:count], slot_time, since)
    figure["layout"]["height"] = min(figure["layout"]["height"] - 100, _GREATEST_HEIGHT)
    yield markup.plot(figure)
