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
from optuna_mn._metrics import advice, shown
from optuna_mn._metrics.curve import Curve, Value
from optuna_mn._metrics.metric_files import MetricFiles


def execute(options: argparse.Namespace, command: Command) -> None:
    path, goals = os.path.expanduser(options.check_log), options.goals
    watch = watch_for(command, path, tuple(goal.direction for goal in goals))
    files = MetricFiles(watch, skips_old=False, redraws=not command.metric_file)
    curve, names = Curve(watch), [*(goal.metric for goal in goals), *command.records]
    for count, (reading, step, _) in enumerate(_values_in(files, curve)):
        if count == 0:
            print(_row("step", "value", "line"))
        value = f"{names[reading.metric]}=" * (len(names) > 1) + repr(reading.value)
        print(_row("-" if step is None else step, value, shown(advice.excerpt(reading))))
    rounded = curve.only_rounded()
    if problem := curve.ambiguity() or (rounded and advice.on_rounded(watch, rounded)):
        raise UsageError(f"A search would stop, since {problem}")
    for name, last in zip(names, curve.values, strict=True):
        if last:
            print(
                f"The trial's {name} would be {last.value!r}, from: {shown(advice.excerpt(last))}"
            )
    curve.warn_of_missing(files.names())
    for warning in curve.warnings.values():
        warn(warning)
    if not files.pieces_read:
        raise UsageError(f"--check-log needs a file with something in it, and {path} is none.")
    if not (output := Output(curve.values, files.names(), True)).has_all(watch):
        raise UsageError(not_in_file(watch, output))


def _values_in(files: MetricFiles, curve: Curve) -> Iterator[Value]:
    for piece in files.read_all():
        yield from curve.add(piece)
    yield from curve.finish()


def _row(step: object, value: str, line: str) -> str:
    return f"{step!s:>8}  {value:<12}  {line}"
