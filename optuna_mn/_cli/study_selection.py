"""Choosing and opening the study that ``status``, ``logs`` and ``stop`` act on."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import os
import time
from collections.abc import Iterator

import optuna
from optuna.trial import FrozenTrial

from optuna_mn._cli import default_storage
from optuna_mn._cli.default_storage import DATABASE, JOURNAL, Default
from optuna_mn._cli.usage import UsageError, users_input, warn
from optuna_mn._jobs import last_study, liveness, registry
from optuna_mn._log import printable
from optuna_mn._passwords import scrub
from optuna_mn._storage import opening
from optuna_mn._storage.write_behind import errors
from optuna_mn._storage.write_behind.backend import Backend
from optuna_mn._storage.write_behind.backends import backend_for, fastest


class NoStudyError(UsageError):
    """No option names a study, and the folder has none that can be opened without one."""


class NothingHasRunError(NoStudyError):
    """No option names a study, and none has been run from the folder."""


@dataclasses.dataclass(frozen=True)
class Chosen:
    study: optuna.Study
    storage: str
    """It has no password, and is only for showing."""
    backend: Backend

    @property
    def title(self) -> str:
        return title_of(self.study.study_name, self.storage)

    def trial(self, number: int) -> FrozenTrial:
        """Read one trial, without reading the others."""
        storage, study_id = self.backend.direct, self.backend.study_id
        try:
            trial_id = storage.get_trial_id_from_study_id_trial_number(study_id, number)
        except KeyError:
            raise UsageError(f"This study has no trial {number}.") from None
        return storage.get_trial(trial_id)

    def running_confirmation(self) -> Backend | None:
        """The study of this one's ``confirm``, if a job is running it."""
        runs = opening.study_of_runs(self.study)
        return backend if runs and has_jobs(backend := backend_for(runs)) else None


def has_jobs(backend: Backend) -> bool:
    return bool(liveness.alive_in(registry.read(backend), backend.direct, time.time()))


def title_of(study_name: str, storage: str) -> str:
    """The line with which each command names the study that it chose."""
    return printable(f"Study {study_name}, in {storage}")


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--storage",
        default=Default(JOURNAL),
        help=f"a database's URL, or a journal file (default: {DATABASE} if that exists, and "
        "otherwise the study that was last run from this folder)",
    )
    add("--study-name", metavar="NAME", help="needed if the storage holds several studies")


def is_named(options: argparse.Namespace) -> bool:
    return options.study_name is not None or not isinstance(options.storage, Default)


@contextlib.contextmanager
def opened(options: argparse.Namespace) -> Iterator[Chosen]:
    """An error of the storage, also inside this block, becomes a `UsageError`."""
    storage, name = _choose(options)
    with users_input(), contextlib.ExitStack() as undo:
        study = _load(storage, name)
        backend = fastest(backend_for(study))
        undo.callback(backend.disconnect)
        try:
            yield Chosen(study, scrub(storage), backend)
        except Exception as error:
            if isinstance(error, BrokenPipeError) or not backend.may_pass(error):
                raise
            raise UsageError(f"The storage is not answering ({errors.reason(error)}).") from None


def _choose(options: argparse.Namespace) -> tuple[str, str | None]:
    storage, name, last = str(options.storage), options.study_name, last_study.recall()
    if not isinstance(options.storage, Default):
        return storage, name
    storage = default_storage.resolved(options.storage)
    is_preferred = os.path.exists(DATABASE) or (last is None and os.path.exists(JOURNAL))
    if is_preferred and not (last and last.storage == storage):
        if last and name is None:
            warn(
                f"{DATABASE} is used because it exists. For {last.study_name!r}, which was run "
                f"here last, pass --storage {printable(last.storage or 'with its URL')}"
            )
        return storage, name
    if last is None:
        such_as = "".join(f", such as {each}" for each in opening.storages_here()[:1])
        raise NothingHasRunError(
            f"No study has been run from this folder, so pass --storage{such_as}."
        )
    if last.storage is None:
        raise NoStudyError(
            f"The storage of {last.study_name!r}, which was run here last, is not remembered "
            "because it has a password, so pass --storage."
        )
    return last.storage, name or last.study_name


def _load(url: str, name: str | None) -> optuna.Study:
    storage = opening.open_existing(url)
    names = optuna.get_all_study_names(storage) if storage else []
    if name is None and len(searches := opening.searches_among(names)) == 1:
        name = searches[0]
    if storage and name in names:
        return optuna.load_study(study_name=name, storage=storage)
    if not names:
        raise UsageError("This storage holds no study. Check --storage.")
    problem = "There are several studies" if name is None else f"There is no study {name!r}"
    raise UsageError(f"{problem}. Pass --study-name with one of: {', '.join(map(repr, names))}.")
