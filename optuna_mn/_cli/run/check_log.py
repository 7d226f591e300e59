"""``--check-log``: showing what would be read from a saved output or metric file."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator

from optuna_mn._cli.usage import UsageError, warn
from optuna_mn._cluster.command import Command
from optuna_mn._cluster.command.mistakes import not_in_file
from optuna_mn._cluster.command.workload import watch_for
from optuna_mn._cluster.wire.messages import Output
from optuna_mn._metrics import Found, Reading, shown
from optuna_mn._metrics.curve import Curve
from optuna_mn._metrics.metric_files import MetricFiles


def execute(options: argparse.Namespace, command: Command) -> None:
    path, goals = os.path.expanduser(options.check_log), options.goals
    watch = watch_for(command, path, goals[0].direction)
    files = MetricFiles(watch, skips_old=False, redraws=not command.metric_file)
    curve = Curve(watch)
    for found in _all_in(files):
        is_first = not any(curve.values)
        step = curve.add(found)
        if isinstance(found, Reading):
            if is_first:
                print(_row("step", "value", "line"))
            name = f"{goals[found.metric].metric}=" * (len(goals) > 1)
            print(_row("-" if step is None else step, f"{name}{found.value!r}", shown(found.line)))
    curve.finish(files.names())
    for goal, reading in zip(goals, curve.values, strict=True):
        if reading:
            print(
                f"The trial's {goal.metric} would be {reading.value!r}, from: {shown(reading.line)}"
            )
    for warning in curve.warnings.values():
        warn(warning)
    if not files.pieces_read:
        raise UsageError(f"--check-log needs a file with something in it, and {path} is none.")
    if None in curve.values:
        raise UsageError(not_in_file(watch, Output(curve.values, files.names(), True)))


def _all_in(files: MetricFiles) -> Iterator[Found]:
    for piece in files.read(is_last=True):
        yield from piece
    yield from files.rest()


def _row(step: object, value: str, line: str) -> str:
    return f"{step!s:>8}  {value:<12}  {line}"
