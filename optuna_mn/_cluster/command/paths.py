"""A command's working directory and metric file, which may differ from trial to trial."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Callable
from typing import Any

from optuna_mn._cluster.command import PathOption
from optuna_mn._cluster.command.mistakes import CommandError
from optuna_mn._metrics import UnreadableError, Watch, event_reader

_PLACEHOLDER = re.compile(r"\{([^{}:]+)(?::([^{}]*))?\}")


@dataclasses.dataclass(frozen=True)
class Typed:
    """A function of the trial that stands for a path on the command line."""

    text: str
    fill: Callable[[Any], str]

    def __call__(self, trial: Any) -> str:
        return self.fill(trial)

    def __str__(self) -> str:
        return self.text


def varies(option: PathOption | None) -> bool:
    return callable(option) or (isinstance(option, str) and _PLACEHOLDER.search(option) is not None)


def working_directory(option: PathOption | None, trial: Any, ranks: int) -> str:
    """One that depends on the trial is made if it is missing."""
    if option is None:
        return os.getcwd()
    folder = os.path.join(os.getcwd(), fill("cwd", option, trial, ranks))
    if varies(option):
        os.makedirs(folder, exist_ok=True)
    check_folder(folder)
    return folder


def check_folder(folder: str) -> None:
    if not os.path.isdir(folder):
        raise CommandError(
            f"`cwd` is {folder}, which is no folder. Correct it, or make the folder."
        )


def fill(argument: str, option: PathOption, trial: Any, ranks: int) -> str:
    def replace(match: re.Match[str]) -> str:
        name, values = match[1], trial.params | {"ranks": ranks}
        if name == "checkpoint_dir":
            return str(trial.checkpoint_dir)
        if name == "trial":
            return format(trial.number, match[2] or "")
        values.setdefault("seed", trial.seed)
        if name not in values:
            known = ", ".join(f"{{{each}}}" for each in (*values, "trial", "checkpoint_dir"))
            raise CommandError(f"`{argument}` holds {match[0]}, but there are only {known}.")
        return format(values[name], match[2] or "")

    if isinstance(option, str):
        return _PLACEHOLDER.sub(replace, os.path.expanduser(option))
    return os.path.expanduser(option(trial) if callable(option) else option)


def check_metric_file(watch: Watch) -> None:
    """Refuse what can be told from the path alone."""
    if watch.file and event_reader.IN_NAME in os.path.basename(watch.file):
        try:
            event_reader.check_events(watch)
        except UnreadableError as error:
            raise CommandError(f"`metric_file` cannot be read: {error}") from None
