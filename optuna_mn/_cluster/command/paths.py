"""A command's working directory and metric file, which may differ from trial to trial."""

from __future__ import annotations

import os
import re
from typing import Any

from optuna_mn._cluster.command import PathOption
from optuna_mn._cluster.command.mistakes import CommandError
from optuna_mn._metrics import UnreadableError, Watch, event_reader

_PLACEHOLDER = re.compile(r"\{([^{}:]+)(?::([^{}]*))?\}")


def working_directory(option: PathOption | None, trial: Any, ranks: int) -> str:
    """One that depends on the trial is made if it is missing."""
    if option is None:
        return os.getcwd()
    folder = os.path.join(os.getcwd(), fill("cwd", option, trial, ranks))
    if callable(option) or (isinstance(option, str) and _PLACEHOLDER.search(option)):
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
        name, values = match[1], trial.params | {"trial": trial.number, "ranks": ranks}
        if name == "checkpoint_dir":
            return str(trial.checkpoint_dir)
        if name not in values:
            known = ", ".join(f"{{{each}}}" for each in (*values, "checkpoint_dir"))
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


def shared_file(path: str) -> CommandError:
    return CommandError(
        f"Trials that run at the same time would all write {path}, and read each other's values. "
        "Have the program write it in {checkpoint_dir}, or run there with `cwd`, and name that "
        "place in `metric_file`."
    )
