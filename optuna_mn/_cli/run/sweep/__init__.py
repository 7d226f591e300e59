"""``--config``: a sweep file in the format of Weights & Biases, with conditions added."""

from __future__ import annotations

import argparse
import math
import re
from collections.abc import Mapping

from optuna_mn._cli.run import macros
from optuna_mn._cli.run.pruning import Brackets
from optuna_mn._cli.run.run_options import Goal
from optuna_mn._cli.run.space import SearchSpace
from optuna_mn._cli.run.sweep import document, parameters
from optuna_mn._cli.run.sweep.document import Entry
from optuna_mn._cli.run.syntax import BUILT_IN, FOLDER, Verbatim
from optuna_mn._cli.usage import read_file, warn
from optuna_mn._cluster.command import checked_metric
from optuna_mn._jobs import notes

_READ = (
    "parameters",
    "program",
    "command",
    "method",
    "metric",
    "early_terminate",
    "run_cap",
    "name",
)
_LABELS = ("description", "project", "entity", "apiVersion", "kind")
_REFUSED = {
    "controller": "optuna-mn chooses the trials itself",
    "scheduler": "optuna-mn chooses the trials itself, as --sampler says",
    "job": "optuna-mn runs a program or a command",
    "image_uri": "optuna-mn runs a program or a command, which may enter a container",
    "metrics": "several objectives are given on the line, each by --minimize or --maximize",
}
_SAMPLERS = {"bayes": "auto", "random": "random", "grid": "grid"}
# Only the format's defaults are near to what the sampler does with failed and running trials.
_IMPUTED = {"impute": "worst", "impute_while_running": "false"}
# The format has this many, if no last one is given.
_MOST_BRACKETS = 100


def contents_of(path: str) -> bytes:
    return read_file("--config", path, document.LARGEST, "1 MB")


def apply(options: argparse.Namespace) -> SearchSpace:
    """Set the options that the line has left out, and the command. Return the parameters."""
    job = notes.this_job()
    copy = job.submission.folder / notes.SWEEP if job else None
    data = contents_of(str(copy) if copy and copy.exists() else options.config)
    root = document.load(options.config, data)
    keys = _keys_of(root)
    space = parameters.read(root.required("parameters"))
    goal, target = _metric(keys["metric"]) if "metric" in keys else (None, None)
    if target is not None and options.goals not in (None, [goal]):
        warn(f"{keys['metric'].place} is replaced by the line's, so it has no target.")
        target = None
    settings = {
        "goals": [goal] if goal else None,
        "sampler": _SAMPLERS[keys["method"].one_of(_SAMPLERS)] if "method" in keys else None,
        "trials": keys["run_cap"].whole(above=0) if "run_cap" in keys else None,
        "brackets": _brackets(keys["early_terminate"]) if "early_terminate" in keys else None,
        "target": target,
        "study_name": keys["name"].text() if "name" in keys else None,
    }
    vars(options).update({k: v for k, v in settings.items() if getattr(options, k) is None})
    options.command = macros.without_env(_command(keys, options.command, space))
    return space


def _keys_of(root: Entry) -> dict[str, Entry]:
    """A key with nothing under it counts as absent."""
    for key, entry in root.mapping().items():
        if key in _REFUSED:
            raise entry.error(f"cannot be honoured, since {_REFUSED[key]}. Remove it.")
    keys = root.mapping((*_READ, *_LABELS))
    return {key: entry for key, entry in keys.items() if entry.content is not None}


def _metric(entry: Entry) -> tuple[Goal, float | None]:
    keys = entry.mapping(("name", "goal", "target", *_IMPUTED))
    for key, default in _IMPUTED.items():
        if key in keys and keys[key].text().lower() != default:
            raise keys[key].error(
                f"can only be {default}. The sampler ranks a failed trial last, and a running one "
                "by its reports."
            )
    is_highest = "goal" in keys and keys["goal"].one_of(("minimize", "maximize")) == "maximize"
    name = entry.required("name").text()
    try:
        checked_metric("metric", name)
    except ValueError as error:
        raise keys["name"].error(f"cannot be read. {error}") from None
    goal = Goal("maximize" if is_highest else "minimize", name)
    return goal, keys["target"].number() if "target" in keys else None


def _brackets(entry: Entry) -> Brackets:
    keys = entry.mapping(("type", "min_iter", "max_iter", "s", "eta", "strict"))
    entry.required("type").one_of(["hyperband"])
    eta = entry.optional("eta", 3).number(above=1)
    first = entry.optional("min_iter", 1).whole(above=0)
    last = keys["max_iter"].whole(above=0) if "max_iter" in keys else math.inf
    if "s" in keys:
        entry.required("max_iter")
        start, factor, count = last / eta, 1 / eta, keys["s"].whole(above=0)
    elif "min_iter" in keys:
        start, factor, count = first, eta, _MOST_BRACKETS
    else:
        raise entry.error("needs min_iter, or max_iter and s.")
    reports: list[int] = []
    # Three times a third may be a little less than one.
    while len(reports) < min(count, _MOST_BRACKETS) and first <= (start := round(start, 9)) < last:
        reports.append(int(start))
        start *= factor
    if not reports:
        raise entry.error("has no bracket between min_iter, or 1, and max_iter. Widen them.")
    if not isinstance((strict := entry.optional("strict", True)).content, bool):
        raise strict.error("must be true or false.")
    return Brackets(reports, eta, strict.content)


def _command(keys: Mapping[str, Entry], line: list[str], space: SearchSpace) -> list[str]:
    program = keys["program"].text() if "program" in keys else None
    if line or "command" not in keys:
        words = line or (macros.DEFAULT_COMMAND if program else ())
        return [_expanded(word, program, "The line after `--`") for word in words]
    entries = keys["command"].items()
    for entry in entries:
        for name in re.findall(r"(?<![${])\{([\w.]+)[}~(]", entry.text()):
            if name != FOLDER and name in (*space, *BUILT_IN, "resumed"):
                warn(
                    f"{entry.place} stays as typed. To have {name} filled in, put the command on "
                    "the line, after `--`."
                )
    return [_expanded(Verbatim(entry.text()), program, entry.place) for entry in entries]


def _expanded(word: str, program: str | None, place: str) -> str:
    try:
        return macros.expanded(word, program)
    except ValueError as error:
        raise ValueError(f"{place} {error}") from None
