"""``optuna-mn status``: what a stored study has done, and what it is doing."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from optuna_mn._cli import study_selection
from optuna_mn._cli.status.overview import Facts, Overview
from optuna_mn._cli.status.submitted_jobs import SubmittedJobs
from optuna_mn._cli.study_selection import Chosen
from optuna_mn._cli.usage import UsageError
from optuna_mn._plot import plot_allocation
from optuna_mn._storage.write_behind import errors

Show = Callable[[Facts], None]

_PAUSE = 2.0


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "status",
        help="show a stored study, even while it runs",
        description="Show a stored study, even while it runs. It changes nothing.",
    )
    study_selection.add_options(parser)
    add = parser.add_argument
    add("--watch", action="store_true", help="show it again every two seconds, until Ctrl-C")
    add("--json", action="store_true", help="print one line of JSON, for a program to read")
    add("--plot", metavar="FILE", type=Path, help="write slots against time to this HTML file")
    parser.set_defaults(execute=execute)


def execute(options: argparse.Namespace) -> int:
    # Only this subcommand needs Rich, which takes a while to import.
    from optuna_mn._cli.status import terminal

    if options.plot and options.plot.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--plot writes a web page. Name it {options.plot.stem}.html.")
    with contextlib.ExitStack() as undo:
        show: Show = _print_json
        if not options.json:
            show = undo.enter_context(terminal.showing(is_watching=options.watch))
        if not (chosen := _open(options, undo, show)):
            return 0
        overview = Overview(chosen)
        facts = overview.read(time.time())
        if options.plot:
            plot_allocation(chosen.study).write_html(options.plot)
        _show(overview, facts, show, is_watching=options.watch)
    if options.plot and not options.json:
        print(f"The plot is in {options.plot}.")
    return 0


def _open(options: argparse.Namespace, undo: contextlib.ExitStack, show: Show) -> Chosen | None:
    """Until the submitted jobs have made their study, show only them."""
    submitted = SubmittedJobs()
    while True:
        try:
            return undo.enter_context(study_selection.opened(options))
        except UsageError as error:
            if not (jobs := submitted.read(options.study_name)):
                raise
            show({"study": None, "submitted": jobs})
            if options.plot or not isinstance(error, study_selection.NothingHasRunError):
                raise
        if not options.watch:
            return None
        time.sleep(_PAUSE)


def _show(overview: Overview, facts: Facts, show: Show, *, is_watching: bool) -> None:
    """During an outage, a watcher goes on showing what it has last read."""
    show(facts)
    while is_watching:
        time.sleep(_PAUSE)
        try:
            facts = overview.read(time.time())
        except Exception as error:
            if not overview.backend.may_pass(error):
                raise
            overview.backend.disconnect()
            facts = facts | {"outage": errors.reason(error)}
        show(facts)


def _print_json(facts: Facts) -> None:
    print(json.dumps(_strict(facts)), flush=True)


def _strict(value: Any) -> Any:
    """JSON has no number for NaN or infinity, and many readers refuse Python's spelling."""
    if isinstance(value, dict):
        return {key: _strict(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_strict, value))
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
