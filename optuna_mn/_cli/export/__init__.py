"""``optuna-mn export``: a stored study as a table, a configuration file or a report."""

from __future__ import annotations

import argparse
import contextlib
import gc
import importlib.util
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from optuna_mn._cli import study_selection
from optuna_mn._cli.export import best_params, table, targets
from optuna_mn._cli.export.results import Results
from optuna_mn._cli.usage import UsageError
from optuna_mn._log import printable

_ENDINGS = """\
Each file's ending says what it gets:
  .csv           a row for each trial, with its attempts merged
  .json, .yaml   the best trial's parameters, nested where their names have dots
  .html          a report with plots, in one file that needs no network

For example:  optuna-mn export trials.csv best.yaml report.html"""


def _as_html(results: Results) -> str:
    # The other subcommands should not wait for these modules.
    with _hiding("sklearn"):
        from optuna_mn._cli.export import report

    return report.as_html(results)


@contextlib.contextmanager
def _hiding(package: str) -> Iterator[None]:
    """Optuna imports scikit-learn for evaluators that we do not use, which takes half a second."""
    modules: dict[str, Any] = sys.modules
    try:
        modules.setdefault(package, None)
        yield
    finally:
        if modules[package] is None:
            del modules[package]


_WRITERS: dict[str, Callable[[Results], str]] = {
    ".csv": table.as_csv,
    ".json": best_params.as_json,
    ".yaml": best_params.as_yaml,
    ".yml": best_params.as_yaml,
    ".html": _as_html,
    ".htm": _as_html,
}


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "export",
        help="write a study's trials, its best parameters or a report",
        description="Write a stored study to files, even while it runs. It changes no study.",
        epilog=_ENDINGS,
    )
    parser.add_argument(
        "files", metavar="FILE", nargs="+", type=Path, help="a file to write or replace"
    )
    study_selection.add_options(parser)
    parser.set_defaults(execute=execute)


def execute(options: argparse.Namespace) -> int:
    writers = {path: _writer_for(path) for path in options.files}
    with _without_collecting(), study_selection.opened(options) as chosen:
        for path in writers:
            targets.check(path, chosen.storage)
        results = Results.read(chosen)
        texts = {path: writer(results) for path, writer in writers.items()}
    targets.write_all(texts)
    print(chosen.title)
    print(printable(f"Wrote {', '.join(map(str, texts))}."))
    return 0


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """Nearly all that is built stays in use, and looking for garbage would take a third longer."""
    gc.disable()
    try:
        yield
    finally:
        # The process is about to end, so it need not look through all that afterwards either.
        gc.freeze()
        gc.enable()


def _writer_for(path: Path) -> Callable[[Results], str]:
    if (writer := _WRITERS.get(path.suffix.lower())) is None:
        raise UsageError(
            f"{printable(path)} has no ending that can be exported. End it in .csv for the trials, "
            ".json or .yaml for the best parameters, or .html for a report."
        )
    if writer is _as_html and importlib.util.find_spec("plotly") is None:
        raise UsageError(f"{printable(path)} needs Plotly: `pip install plotly`.")
    return writer
