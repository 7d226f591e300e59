"""``optuna-mn status``: what a stored study has done, and what it is doing."""

from __future__ import annotations

import argparse
import collections
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from optuna_mn._cli.usage import UsageError, users_input
from optuna_mn._failure import FAILURE_ATTR
from optuna_mn._plot import plot_allocation
from optuna_mn._search import placements
from optuna_mn._search.slot_time import SlotTime
from optuna_mn._storage import opening

_MOST_BEST_TRIALS = 10


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "status",
        help="show a stored study, even while it runs",
        description="Show a stored study, even while it runs. It changes nothing.",
    )
    add = parser.add_argument
    add(
        "--storage",
        default="sqlite:///optuna-mn.db",
        help="a database's URL, or a journal file (default: %(default)s)",
    )
    add("--study-name", metavar="NAME", help="needed if the storage holds several studies")
    add("--plot", metavar="FILE", type=Path, help="write slots against time to this HTML file")
    parser.set_defaults(execute=execute)


def execute(options: argparse.Namespace) -> int:
    if options.plot and options.plot.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--plot writes a web page. Name it {options.plot.stem}.html.")
    with users_input():
        study = _load(options.storage, options.study_name)
        for line in describe(study, time.time()):
            print(_printable(line))
        if options.plot:
            plot_allocation(study).write_html(options.plot)
            print(f"The plot is in {options.plot}.")
    return 0


def describe(study: optuna.Study, now: float) -> Iterator[str]:
    trials = study.get_trials(deepcopy=False)
    counts = collections.Counter(trial.state for trial in trials)
    listed = ", ".join(
        f"{counts[state]} {state.name.lower()}" for state in TrialState if counts[state]
    )
    yield f"Study {study.study_name}: {listed or 'no trials'}"
    for trial in trials:
        if trial.state == TrialState.RUNNING:
            yield f"Running: {_running(trial, now)}"
    best = study.best_trials
    for trial in best[: 1 if len(study.directions) == 1 else _MOST_BEST_TRIALS]:
        yield f"Best: trial {trial.number}, {', '.join(map(repr, trial.values))}, {trial.params}"
    yield from _failures([trial for trial in trials if trial.state == TrialState.FAIL])
    yield from _share([trial for trial in trials if trial.state != TrialState.WAITING], now)


def _load(url: str, name: str | None) -> optuna.Study:
    storage = opening.open_existing(url)
    names = optuna.get_all_study_names(storage) if storage else []
    if storage and (name in names or (name is None and len(names) == 1)):
        return optuna.load_study(study_name=name or names[0], storage=storage)
    if not names:
        raise UsageError("This storage holds no study. Check --storage.")
    problem = "There are several studies" if name is None else f"There is no study {name!r}"
    raise UsageError(f"{problem}. Pass --study-name with one of: {', '.join(map(repr, names))}.")


def _running(trial: FrozenTrial, now: float) -> str:
    stretches = placements.stretches_of(trial, now)
    where = "with no record of its hosts"
    if stretches:
        shares = collections.Counter(host for host, _ in stretches[-1].slots)
        where = "on " + ", ".join(f"{host} ({count})" for host, count in shares.items())
    seconds = now - trial.datetime_start.timestamp() if trial.datetime_start else 0
    step = "" if trial.last_step is None else f", at step {trial.last_step}"
    return f"trial {trial.number} {where}, for {seconds:.0f} s{step}"


def _failures(failed: list[FrozenTrial]) -> Iterator[str]:
    by_cause: dict[str, list[tuple[int, str]]] = {}
    for trial in failed:
        record = trial.user_attrs.get(FAILURE_ATTR)
        record = record if isinstance(record, dict) else {}
        message = str(record.get("message", "")).partition("\n")[0][:120]
        by_cause.setdefault(record.get("type", "no recorded cause"), []).append(
            (trial.number, message)
        )
    for cause, cases in sorted(by_cause.items(), key=lambda item: -len(item[1])):
        number, message = cases[-1]
        yield f"Failed: {len(cases)} with {cause}, last trial {number}: {message}".rstrip(": ")


def _share(started: list[FrozenTrial], now: float) -> Iterator[str]:
    each = [placements.stretches_of(trial, now) for trial in started]
    slot_time = SlotTime()
    slot_time.add(stretch for stretches in each for stretch in stretches)
    if (share := slot_time.share()) is not None:
        yield f"Slot time spent in trials: {share:.0%}"
    if unknown := each.count([]):
        yield f"Slot time cannot be shown for {unknown} trial(s), which have no whole record of it."


def _printable(line: str) -> str:
    """A name or a message must not move the cursor or change the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in line)
