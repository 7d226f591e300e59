"""What follows ``--``, with its template files and paths, as each trial gets it."""

from __future__ import annotations

import argparse
import dataclasses
import os
import stat
from pathlib import Path
from typing import Any

from optuna.trial import BaseTrial

from optuna_mn._cli.run import macros
from optuna_mn._cli.run.placeholders import Filled, Template
from optuna_mn._cli.run.space import SearchSpace
from optuna_mn._cli.run.syntax import INPUTS, RESUMED
from optuna_mn._cli.usage import UsageError, read_file
from optuna_mn._cluster.command import Command, PathOption
from optuna_mn._cluster.command.paths import Typed
from optuna_mn._passwords import remember_secrets_in

LARGEST_TEMPLATE = 16 << 20


@dataclasses.dataclass(frozen=True)
class _File:
    text: str
    mode: int


class CommandTemplate:
    def __init__(self, options: argparse.Namespace, swept: SearchSpace | None) -> None:
        self.words: list[str] = options.command
        remember_secrets_in(self.words)
        self._options = options
        self._files = {path: _read(path) for path in options.templates}
        self.file_names = [os.path.basename(path) for path in self._files]
        if len(set(self.file_names)) < len(self._files):
            raise UsageError(
                f"Two of the templates {', '.join(self._files)} have one name, under which both "
                "would be written. Rename one."
            )
        typed = {"cwd": options.cwd, "metric_file": options.metric_file}
        self._paths = {key: os.path.expanduser(text) for key, text in typed.items() if text}
        texts = {path: file.text for path, file in self._files.items()}
        self.template = Template(self.words, options.ranks_per_trial, self._paths, texts, swept)
        # A macro may put these values where nothing shows that they are secrets.
        named = {name: os.environ.get(name, "") for name in self.template.variables}
        remember_secrets_in(
            [f"{k}={v}" for k, v in (named | self.template.space.constants).items()]
        )

    def to_command(self) -> Command:
        options = self._options
        return Command(
            self._prepare,
            metric=options.patterns or [goal.metric for goal in options.goals],
            step=options.step,
            only=options.only,
            metric_file=self._path("metric_file"),
            metric_rank=options.metric_rank,
            value=options.value,
            cwd=self._path("cwd"),
            per_host=options.per_host,
            record=options.record,
            ok_exit=options.ok_exit,
        )

    def fill(self, trial: BaseTrial, number: int, seed: int, folder: Path) -> Filled:
        """For a run that is no trial of the search."""
        values = {"trial": number, "seed": seed, "ranks": self.template.size(trial), RESUMED: False}
        folder = folder.expanduser().absolute()
        return self.template.fill(trial, lambda name: values.get(name, folder))

    def write_files(self, filled: Filled, folder: Path) -> None:
        for path, text in filled.files.items():
            target = folder / os.path.basename(path)
            # A template may be the script that is run. The parameters may hold a secret.
            mode = (self._files[path].mode if path in self._files else stat.S_IRUSR) | stat.S_IWUSR
            target.touch(mode)
            target.write_bytes(text.encode(errors="surrogateescape"))
            target.chmod(mode)

    def _prepare(self, trial: Any) -> list[str]:
        filled = self._fill_running(trial)
        if filled.files:
            self.write_files(filled, trial.input_dir)
        return filled.arguments

    def _path(self, key: str) -> PathOption | None:
        if self.template.varies(key):
            return Typed(
                getattr(self._options, key), lambda trial: self._fill_running(trial).paths[key]
            )
        # In a Path, other braces are not taken for placeholders.
        return Path(self._paths[key]) if key in self._paths else getattr(self._options, key)

    def _fill_running(self, trial: Any) -> Filled:
        def built_in(name: str) -> object:
            if name == "checkpoint_dir":
                return trial.checkpoint_dir
            if name == INPUTS:
                return trial.input_dir
            if name == RESUMED:
                return self._has_saved(trial.checkpoint_dir)
            if name == "seed":
                return trial.seed
            return trial.number if name == "trial" else self.template.size(trial)

        return self.template.fill(trial, built_in)

    def _has_saved(self, folder: Path) -> bool:
        """Only a retry finds anything in its folder, apart from the templates."""
        ours = [folder / name for name in (*self.file_names, macros.JSON_FILE)]
        return any(path.is_file() and path not in ours for path in folder.rglob("*"))


def _read(path: str) -> _File:
    data = read_file("--template", path, LARGEST_TEMPLATE, f"{LARGEST_TEMPLATE >> 20} MiB")
    if b"\0" in data:
        raise UsageError(f"--template {path} holds null bytes. Save it as text, in UTF-8.")
    mode = os.stat(os.path.expanduser(path)).st_mode
    # Whatever is no placeholder is written back byte for byte.
    return _File(data.decode(errors="surrogateescape"), stat.S_IMODE(mode))
