"""The options of ``optuna-mn run``."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from optuna_mn._cli.default_storage import DATABASE, JOURNAL, Default
from optuna_mn._cli.run import pruning, sampling
from optuna_mn._cluster.cluster import DEFAULT_LOG_DIR, MOST_TRIALS_PER_GPU
from optuna_mn._cluster.command.launchers import python_module
from optuna_mn._metrics.numbers import seconds_in

_SCRIPTS = (".py", ".sh", ".r", ".jl", ".lua", ".pl", ".rb", ".js")


class Goal(NamedTuple):
    direction: Literal["minimize", "maximize"]
    metric: str


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what to tune").add_argument
    add(
        "--config",
        metavar="FILE",
        help="a sweep file in the format of Weights & Biases; the line's options and command win",
    )
    goals: dict[str, Any] = {"dest": "goals", "action": "append", "metavar": "NAME"}
    add(
        "--minimize",
        type=lambda name: Goal("minimize", _text(name)),
        help="a number that the program prints; repeat it for several objectives",
        **goals,
    )
    add("--maximize", type=lambda name: Goal("maximize", _text(name)), help="likewise", **goals)
    add(
        "--step",
        type=_text,
        metavar="NAME",
        help="a printed number to use as the step (default: a count)",
    )

    add = parser.add_argument_group("how to read the metric").add_argument
    add(
        "--metric-file",
        metavar="PATH",
        help="read this file, not the output: CSV, JSON, TensorBoard's events or text; may hold *",
    )
    add("--only", type=_text, metavar="TEXT", help="read only the lines that contain this text")
    add(
        "--pattern",
        dest="patterns",
        type=_pattern,
        action="append",
        metavar="REGEX",
        help="where the number is, with one group around it; give one for each metric",
    )
    add(
        "--metric-rank",
        type=_rank,
        metavar="N",
        help="the rank to read, or last (default: the first)",
    )
    add(
        "--value",
        type=str.lower,
        default="last",
        metavar="RULE",
        help="the trial's value: the last report, the best, the mean, or mean:N of the last N "
        "(default: last)",
    )
    add(
        "--record",
        type=_text,
        action="append",
        default=[],
        metavar="NAME",
        help="also store this metric's last value; may be repeated",
    )

    add = parser.add_argument_group("how to start the program").add_argument
    add(
        "--per-host",
        action="store_true",
        help="once on each host, not once for each rank: for torchrun and other launchers",
    )
    add(
        "--template",
        dest="templates",
        action="append",
        default=[],
        metavar="FILE",
        help="fill in this file, and write it to {checkpoint_dir}; may be repeated",
    )
    add(
        "--ok-exit",
        type=_exit_codes,
        action="extend",
        default=[],
        metavar="CODES",
        help="further exit codes that mean success, such as 10,20",
    )
    add("--cwd", metavar="DIR", help="the program's working directory; may hold placeholders")

    add = parser.add_argument_group("how to search").add_argument
    add("--trials", type=count, metavar="N", help="the study's total, so the same line resumes")
    time: dict[str, Any] = {"type": _duration, "metavar": "TIME"}
    add("--timeout", help="start no trial after this: 90, 30m, 2h or 1:30:00", **time)
    add("--trial-timeout", help="fail a trial that takes longer", **time)
    add("--stall-timeout", help="fail a trial that prints nothing for this long", **time)
    add(
        "--sampler",
        choices=sampling.SAMPLERS,
        type=str.lower,
        help="(default: auto)",
    )
    add(
        "--pruner",
        choices=pruning.NAMES,
        type=str.lower,
        help="end unpromising trials early; auto suits most searches (default: none)",
    )
    add(
        "--prune-after",
        type=count,
        metavar="N",
        help="judge no trial before its Nth report (default: 2 for auto, 1 for the others)",
    )
    add(
        "--first",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a parameter of your baseline, which runs first and in full; repeat it for each one",
    )
    add(
        "--learn-from",
        metavar="NAME",
        help="start with the eight best configurations of this study, in the same storage",
    )
    add("--seed", type=_seed, metavar="N", help="the sampler's seed")

    add = parser.add_argument_group("after the search").add_argument
    add(
        "--confirm",
        type=count,
        metavar="SEEDS",
        help="train the best trial and the baseline again, with this many new values of {seed}",
    )
    add(
        "--finalists",
        type=count,
        metavar="K",
        help="confirm the K best trials (default: 1)",
    )

    add = parser.add_argument_group("where to run").add_argument
    add("--ranks", type=count, metavar="N", help="the slots to use (default: all GPUs, or cores)")
    add("--ranks-per-trial", metavar="N", default="1", help="or a placeholder (default: 1)")
    add(
        "--trials-per-gpu",
        type=_trials_per_gpu,
        default=1,
        metavar="K",
        help="the slots on each GPU, for small models (default: 1)",
    )
    add(
        "--hosts",
        metavar="HOSTS",
        help="a:8,b:8 or node[01-04]:8, or a host file (default: the job's)",
    )
    add(
        "--framework",
        choices=("torch", "mpi"),
        type=str.lower,
        default="torch",
        help="start the ranks as torchrun or as mpiexec would (default: torch)",
    )
    add("--backend", metavar="NAME", help="torch's backend; with gloo, ranks may share a GPU")
    add("--launcher", metavar="NAME", help="srun, ssh, mpiexec, or the path of an mpiexec")
    add(
        "--launcher-arg",
        dest="launcher_args",
        action="append",
        default=[],
        metavar="ARG",
        help="one more argument for the launcher; may be repeated",
    )

    add = parser.add_argument_group("where things go").add_argument
    shown = "(default: %(default)s)"
    add(
        "--storage",
        default=Default(JOURNAL),
        help=f"a database's URL, or a journal file (default: {JOURNAL}, or {DATABASE} if that "
        "exists)",
    )
    add("--study-name", metavar="NAME", help="(default: the script's name)")
    add("--checkpoint-dir", metavar="DIR", default="optuna-mn-checkpoints", help=shown)
    add(
        "--keep-checkpoints",
        type=count,
        metavar="K",
        help="delete the folders of all but the K best trials (default: keep all)",
    )
    add("--log-dir", metavar="DIR", default=DEFAULT_LOG_DIR, help=shown)

    parser.add_argument(
        "--check-log",
        metavar="FILE",
        help="run nothing, and show what would be read from this saved output or metric file",
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="print the slots, the search space and one sample command",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="what each rank runs")


def default_study_name(command: Sequence[str]) -> str:
    if module := python_module(command):
        return module
    for before, argument in zip(["", *command], command, strict=False):
        is_option = argument.startswith("-") or before.startswith("--") or "=" in argument
        if argument.lower().endswith(_SCRIPTS) and not is_option:
            return Path(argument).stem
    return Path(command[0]).stem


def _text(argument: str) -> str:
    """It is compared with a program's output, which is UTF-8 whatever the locale is."""
    return os.fsencode(argument).decode(errors="surrogateescape")


def _exit_codes(text: str) -> list[int]:
    if not re.fullmatch(r"\s*\d{1,3}([\s,]+\d{1,3})*\s*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of exit codes such as 10,20")
    return list(map(int, re.findall(r"\d+", text)))


def _pattern(text: str) -> re.Pattern[str]:
    try:
        pattern = re.compile(_text(text))
    except (re.error, OverflowError) as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no regular expression: {error}") from None
    if pattern.groups != 1:
        raise argparse.ArgumentTypeError(
            f"{text!r} has {pattern.groups} groups, but needs one, around the number, as in "
            "'loss is (\\S+)'. Write any other group as (?:...), and a bracket itself as \\("
        )
    return pattern


def _whole(text: str) -> int:
    """It is -1 if `text` is no whole number."""
    is_whole = re.fullmatch(r"\d{1,30}(_\d{1,30})*|\d{1,3}(,\d{3})+", text.strip())
    return int(text.replace(",", "")) if is_whole else -1


def count(text: str) -> int:
    if _whole(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return _whole(text)


def _trials_per_gpu(text: str) -> int:
    if not 1 <= _whole(text) <= MOST_TRIALS_PER_GPU:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a whole number from 1 to {MOST_TRIALS_PER_GPU}"
        )
    return _whole(text)


def _rank(text: str) -> int | str:
    if not text.isdecimal() and text.lower() != "last":
        raise argparse.ArgumentTypeError(f"{text!r} is neither a rank, from 0, nor last")
    return int(text) if text.isdecimal() else "last"


def _seed(text: str) -> int:
    if not 0 <= _whole(text) < 2**32:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to {2**32 - 1}")
    return _whole(text)


def _duration(text: str) -> float:
    typed = re.sub(r"(?<=\d)_(?=\d)", "", text.strip().lower())
    seconds = seconds_in(f"{typed}s" if re.fullmatch(r"[\d.]+", typed) else typed)
    # 1:30 may be hours and minutes, or minutes and seconds.
    if not seconds or re.fullmatch(r"\d+:[\d.]+", typed):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a time above 0, such as 90 (seconds), 30m, 2h or 1:30:00"
        )
    return seconds
