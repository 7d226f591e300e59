"""The public description of a program to tune.

The driver's side is `workload.py` and `attempt.py`, and a supervisor's is `rank.py`.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NoReturn

from optuna_mn._metrics import Metric
from optuna_mn._metrics.running_value import check_value

PathOption = str | os.PathLike[str] | Callable[[Any], str | os.PathLike[str]]
"""Text with placeholders, a path, or a function of the trial."""

NEEDS_CLUSTER = (
    "A `Command` starts its ranks itself, so it needs a study on a `Cluster`. Pass "
    '`comm=optuna_mn.Cluster("torch")` to `optuna_mn.create_study`, and run the script with plain '
    "`python`."
)


class Command:
    """Stands in for the objective on a `Cluster`: each trial runs a program, unmodified.

    The program is started once for each rank, as ``torchrun`` or ``mpiexec`` would start it, and
    never through a shell. Each time its first rank prints the metric, that is a report, and the
    last one is the trial's value. If it is unclear which number is the metric, the search stops
    with a `ValueError` that shows each reading.

    Args:
        arguments: Takes the trial, and returns the program and its arguments as a list. It runs in
            the driver, and may suggest and read ``trial.checkpoint_dir``.
        metric: The name that the program prints beside the number, or a compiled pattern with one
            group, or a list of them for several objectives.
        step: Likewise, a number to use as each report's step. By default reports are counted.
        only: The metric is read only from lines that contain this text.
        metric_file: A file from which the metric is read while it is being written, and not from
            the output: CSV, TSV, JSON, JSON Lines, TensorBoard's events or text. It may hold ``*``.
        metric_rank: The rank that is read: a number, or ``"last"``. By default it is the first,
            and the search stops if the ranks turn out to be copies of one serial run.
        value: Whether the trial's value is its ``"last"`` report, its ``"best"``, the ``"mean"``
            of all, or that of the last few, as in ``"mean:5"``.
        record: The names of further metrics, whose last values are stored as user attributes.
        ok_exit: Exit codes other than 0 that mean success.
        cwd: The program's working directory. This and ``metric_file`` may hold ``{trial}``,
            ``{ranks}``, ``{seed}``, ``{checkpoint_dir}`` and parameters, or be functions of the
            trial.
        per_host: Start the program once on each of the trial's hosts, and not once for each rank.
            This is for launchers such as torchrun. ``metric_rank`` then counts hosts.
    """

    def __init__(
        self,
        arguments: Callable[[Any], Sequence[object]],
        *,
        metric: Metric | Sequence[Metric],
        step: Metric | None = None,
        only: str | None = None,
        metric_file: PathOption | None = None,
        metric_rank: int | Literal["last"] | None = None,
        value: str = "last",
        cwd: PathOption | None = None,
        per_host: bool = False,
        record: str | Sequence[str] = (),
        ok_exit: int | Sequence[int] = (),
    ) -> None:
        if not callable(arguments):
            raise TypeError(
                "`arguments` must be a function that takes the trial and returns a list, such as "
                f"`lambda trial: ['python', 'train.py', ...]`, not {arguments!r}."
            )
        listed = metric if isinstance(metric, list | tuple) and metric else [metric]
        self.arguments = arguments
        self.metrics = tuple(checked_metric("metric", each) for each in listed)
        self.step = None if step is None else checked_metric("step", step)
        if only is not None and not (isinstance(only, str) and only.splitlines() == [only]):
            raise ValueError(f"`only` must be some text from one line, not {only!r}.")
        self.only = only
        if metric_rank not in ("last", None) and (type(metric_rank) is not int or metric_rank < 0):
            raise ValueError(f"`metric_rank` must be 0 or more, or 'last', not {metric_rank!r}.")
        self.metric_rank = metric_rank
        check_value(value)
        if value != "last" and len(self.metrics) > 1:
            raise ValueError(
                f"`value` cannot be {value} with several metrics, which make no reports. Leave it "
                "out, or tune one metric."
            )
        self.value = value
        self.metric_file = _checked_path("metric_file", metric_file)
        self.cwd = _checked_path("cwd", cwd)
        self.per_host = bool(per_host)
        self.records = _checked_records(record)
        self.ok_exit = _checked_codes(ok_exit)

    def __call__(self, trial: Any, comm: Any = None) -> NoReturn:
        """A cluster's driver never calls this."""
        raise TypeError(NEEDS_CLUSTER)


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _checked_records(given: object) -> tuple[str, ...]:
    names = _as_list(given)
    if not all(isinstance(name, str) and not name.startswith("optuna_mn:") for name in names):
        raise TypeError(f"`record` must be the names of metrics, such as ['acc'], not {given!r}.")
    return tuple(dict.fromkeys(str(checked_metric("record", name)) for name in names))


def _checked_codes(given: object) -> frozenset[int]:
    codes = _as_list(given)
    if not all(type(code) is int and 0 <= code <= 255 for code in codes):
        raise ValueError(f"`ok_exit` must be exit codes from 0 to 255, not {given!r}.")
    return frozenset(codes)


def _checked_path(argument: str, path: PathOption | None) -> PathOption | None:
    is_text = isinstance(path, str) and path and "\0" not in path
    if not (path is None or is_text or isinstance(path, os.PathLike) or callable(path)):
        raise ValueError(f"`{argument}` must be a path, or a function of the trial; got {path!r}.")
    return path


def checked_metric(argument: str, metric: object) -> Metric:
    if isinstance(metric, re.Pattern) and isinstance(metric.pattern, str):
        if metric.groups != 1:
            raise ValueError(
                f"The pattern for `{argument}` must have one group, around the number, but "
                f"{metric.pattern!r} has {metric.groups}. Write any other group as (?:...)."
            )
        return metric
    if not isinstance(metric, str):
        raise TypeError(
            f"`{argument}` must be a name such as 'val_loss', or a compiled pattern of text, not "
            f"{metric!r}."
        )
    if not metric or metric != metric.strip().rstrip("=:") or not metric.isprintable():
        raise ValueError(
            f"The {argument} must be only the name that the program prints beside the number, such "
            f"as 'val_loss', not {metric!r}."
        )
    return metric
