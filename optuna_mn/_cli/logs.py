"""``optuna-mn logs``: what one rank of a trial has printed."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
import time
from pathlib import Path
from typing import Any

from optuna.trial import FrozenTrial

from optuna_mn._cli import study_selection
from optuna_mn._cli.usage import UsageError, number
from optuna_mn._cluster.cluster import DEFAULT_LOG_DIR
from optuna_mn._cluster.driver.attempt import TIME_TO_STOP
from optuna_mn._cluster.host.logs import Logs
from optuna_mn._log import printable
from optuna_mn._search.trials import external_stop
from optuna_mn._search.usage import placements
from optuna_mn._storage.folders import study_folder

_PAUSE = 1.0
# The driver needs a moment to hear that a trial was stopped, and the trial then has time to save.
_TIME_AFTER_A_STOP = TIME_TO_STOP + 2


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "logs",
        help="show what a trial has printed",
        description="Show what one rank of a trial on a Cluster has printed.",
    )
    add = parser.add_argument
    add("trial", type=number, metavar="TRIAL", help="the trial's number")
    add("--rank", type=number, default=0, metavar="N", help="a rank of the trial (default: 0)")
    add("--follow", action="store_true", help="go on until the trial ends")
    study_selection.add_options(parser)
    parser.set_defaults(execute=execute)


def execute(options: argparse.Namespace) -> int:
    with study_selection.opened(options) as chosen:
        print(chosen.title, file=sys.stderr)
        trial, shown = chosen.trial(options.trial), 0
        while True:
            if path := _find(trial, options.rank, chosen.study.study_name):
                shown = _show(path, shown)
            if not (options.follow and _may_print(trial, options.rank, has_log=shown > 0)):
                break
            time.sleep(_PAUSE)
            if not trial.state.is_finished():
                trial = chosen.trial(options.trial)
        if not shown:
            raise UsageError(_why_missing(trial, options.rank))
    return 0


def _find(trial: FrozenTrial, rank: int, study_name: str) -> Path | None:
    """The default folder serves for a study of an earlier release, and for one that was moved."""
    if not (stretches := placements.stretches_of(trial, 0)):
        return None
    folder = stretches[-1].logs
    if not (folder and os.path.isdir(folder)):
        name = os.path.basename(folder) if folder else study_folder(study_name)
        folder = os.path.join(DEFAULT_LOG_DIR, name)
    return Path(Logs(Path(folder)).of_trial(trial.number, rank))


def _show(path: Path, start: int) -> int:
    """Print the file from `start` on, and return where it ends. NFS shows more at each opening."""
    try:
        with path.open("rb") as log:
            log.seek(start)
            shutil.copyfileobj(log, sys.stdout.buffer)
            sys.stdout.buffer.flush()
            return log.tell()
    except FileNotFoundError:
        return start


def _may_print(trial: FrozenTrial, rank: int, *, has_log: bool) -> bool:
    stretches = placements.stretches_of(trial, 0)
    if stretches and not (has_log or (stretches[-1].logs and rank < len(stretches[-1].slots))):
        return False
    if trial.datetime_complete and external_stop.stop_note(trial):
        return abs(time.time() - trial.datetime_complete.timestamp()) < _TIME_AFTER_A_STOP
    return not trial.state.is_finished()


def _why_missing(trial: FrozenTrial, rank: int) -> str:
    stretches, name = placements.stretches_of(trial, 0), f"Trial {trial.number}"
    if not stretches:
        return f"{name} has no log, since it has not been given workers."
    if rank >= (size := max(len(stretch.slots) for stretch in stretches)):
        return f"{name} has no rank {rank}, since it has {size} rank(s), counted from 0."
    if (folder := stretches[-1].logs) is None:
        return f"{name} has no log here, since outside a Cluster its output goes to its job's."
    path = printable(Logs(Path(folder)).of_trial(trial.number, rank))
    return (
        f"Rank {rank} of trial {trial.number} has printed nothing, or this host cannot see its "
        f"log, {path}."
    )
