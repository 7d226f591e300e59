"""Putting the status view on a terminal, or as plain text into a pipe."""

from __future__ import annotations

import contextlib
import io
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.live import Live

from optuna_mn._cli.status import view
from optuna_mn._cli.status.overview import Facts

_PIPED_WIDTH = 80


@contextlib.contextmanager
def showing(*, is_watching: bool) -> Iterator[Callable[[Facts], None]]:
    """Give a function that shows the facts. On a terminal, a watcher's view replaces its last."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    is_terminal = sys.stdout.isatty()
    console = Console(force_terminal=is_terminal, width=None if is_terminal else _PIPED_WIDTH)

    def print_view(facts: Facts) -> None:
        with console.capture() as captured:
            console.print(view.whole(facts))
        lines = [line.rstrip() for line in captured.get().splitlines()]
        print(*lines, *[""] * is_watching, sep="\n", flush=True)

    if is_watching and is_terminal and not console.is_dumb_terminal:
        with Live(console=console, screen=True, auto_refresh=False) as live:
            yield lambda facts: live.update(view.fitted(facts, console), refresh=True)
    else:
        yield print_view
