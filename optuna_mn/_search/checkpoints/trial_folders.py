"""Giving each trial its checkpoint folder. The layout is in ``docs/reference/stored-format.md``."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import uuid
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, Trial

from optuna_mn._attributes import CHECKPOINT_ATTR, CHECKPOINT_ROOT_ATTR, HOME_ATTR, TOKEN_ATTR
from optuna_mn._compat import optuna as internals
from optuna_mn._storage import client_caches
from optuna_mn._storage.errands import Errands
from optuna_mn._storage.folders import study_folder

_HOME_FILE = ".home"
_WELL_FORMED = re.compile(r"[\w-]+/(new-)*trial-\d+", re.ASCII)
# On a stalled disk, the thread that answers the trials would hold them all, and hear no signal.
_looks = Errands(patience=1.0)


def made(checkpoint_dir: str | os.PathLike[str]) -> Path:
    """The folder that the user has named, which then exists."""
    folder = Path(checkpoint_dir).expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise type(error)(
            f"`checkpoint_dir` must be a folder that you may write, but {folder} cannot be made: "
            f"{error.strerror}."
        ) from None
    return folder


def assign_folder(study: optuna.Study, trial: FrozenTrial, root: Path, home: str) -> Path:
    """The trial's folder. A retry inherits it, even if its job has another `root`."""
    store = functools.partial(
        internals.storage_of(study).set_trial_system_attr, internals.trial_id(trial)
    )
    if not (named := folder_of(trial)):
        token = _own_token(study, root, home)
        parent, name = study_folder(study.study_name, token), f"trial-{trial.number}"
        # If a journal has lost a trial, its number is given out again, but its checkpoint is not.
        while _exists(root / parent / name):
            name = f"new-{name}"
        store(CHECKPOINT_ATTR, named := f"{parent}/{name}")
    folder = _located(trial, named, root)
    store(CHECKPOINT_ROOT_ATTR, _root_record(folder, is_made=folder.is_dir()))
    return folder


def note_if_made(trial: Trial, folder: Path) -> bool:
    """Return whether the trial has made its folder, which one that saves nothing never does."""
    if is_made := not _looks.is_behind and _looks.run(folder.stat):
        record = _root_record(folder, is_made=True)
        trial.storage.set_trial_system_attr(internals.trial_id(trial), CHECKPOINT_ROOT_ATTR, record)
    return is_made


def missing_folder(trial: FrozenTrial, root: Path) -> Path | None:
    """The folder that an earlier attempt has made, if it is neither there nor under `root`."""
    named, earlier = folder_of(trial), trial.system_attrs.get(CHECKPOINT_ROOT_ATTR, {})
    if named and earlier.get("is_made") and not _located(trial, named, root).is_dir():
        return Path(earlier["path"], named)
    return None


def _root_record(folder: Path, *, is_made: bool) -> dict[str, Any]:
    return {"path": str(folder.parents[1]), "is_made": is_made}


def _located(trial: FrozenTrial, named: str, root: Path) -> Path:
    """A relative ``checkpoint_dir`` leads elsewhere in a job that starts in another folder."""
    earlier = trial.system_attrs.get(CHECKPOINT_ROOT_ATTR, {}).get("path", root)
    return next(filter(_exists, dict.fromkeys([root / named, Path(earlier, named)])), root / named)


def _exists(folder: Path) -> bool:
    """Another host may have made it since this one last looked."""
    client_caches.open_parents(folder)
    return os.path.isdir(folder)


def _own_token(study: optuna.Study, root: Path, home: str) -> str:
    """What keeps this study's folder apart from those of all others with the same name.

    A copy of a study has the same attributes, so each token is tied to the `home` of the study
    that drew it.
    """
    storage, study_id = internals.storage_of(study), internals.study_id(study)
    attrs = storage.get_study_system_attrs(study_id)
    store = functools.partial(storage.set_study_system_attr, study_id)
    homes = {token: attrs.get(f"{HOME_ATTR}:{token}") for token in _tokens(attrs)}
    token: str | None = None
    if (current := attrs.get(TOKEN_ATTR)) is not None and homes[current] is None:
        # Release 0.1.0 kept its token only under the key that is overwritten below.
        store(f"{TOKEN_ATTR}:{current}", current)
        if _claim(root / study_folder(study.study_name, current), home):
            token = str(current)
    elif own := [each for each in homes if homes[each] == home]:
        return own[0]
    token = token or uuid.uuid4().hex
    store(f"{HOME_ATTR}:{token}", home)
    # Jobs that start together overwrite each other's token, so each also has its own key.
    store(f"{TOKEN_ATTR}:{token}", token)
    store(TOKEN_ATTR, token)
    return token


def _claim(folder: Path, home: str) -> bool:
    """Earlier releases tied no token to a home. The first copy that goes on gets its folder."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError), open(folder / _HOME_FILE, "x") as file:
            file.write(home)
        return (folder / _HOME_FILE).read_text() == home
    except OSError:
        return False


def _tokens(attrs: dict[str, Any]) -> list[str]:
    return [attrs[key] for key in sorted(attrs) if key.startswith(TOKEN_ATTR)]


def folder_of(trial: FrozenTrial) -> str | None:
    """The folder that the trial names, if that cannot lead out of ``checkpoint_dir``."""
    named = trial.system_attrs.get(CHECKPOINT_ATTR)
    return named if isinstance(named, str) and _WELL_FORMED.fullmatch(named) else None


def recorded_folder(trial: FrozenTrial) -> Path | None:
    """The trial's folder, if it still is where the trial had it."""
    named, root = folder_of(trial), trial.system_attrs.get(CHECKPOINT_ROOT_ATTR, {}).get("path")
    return Path(root, named) if named and root and _exists(Path(root, named)) else None


def study_folders(study: optuna.Study) -> list[str]:
    """The folders in ``checkpoint_dir`` that are this study's own, with the current one first."""
    attrs = internals.storage_of(study).get_study_system_attrs(internals.study_id(study))
    return list(dict.fromkeys(study_folder(study.study_name, token) for token in _tokens(attrs)))


def existing_folder(trial: FrozenTrial, checkpoint_dir: Path | None) -> Path:
    if checkpoint_dir is None:
        raise ValueError(
            "This study was opened without `checkpoint_dir`. Pass the one that the search had to "
            "`optuna_mn.create_study` or `load_study`."
        )
    named = folder_of(trial)
    if named is None:
        raise ValueError(
            f"Trial {trial.number} has no checkpoint folder: it has not started, was added with "
            "`add_trial`, or ran without `checkpoint_dir`. `study.rerun` trains it again."
        )
    folder = _located(trial, named, checkpoint_dir)
    if not folder.is_dir():
        raise FileNotFoundError(
            f"The folder of trial {trial.number}, {folder}, does not exist. It was deleted, as by "
            "`keep_checkpoints`, or moved, or the trial never used it. `study.rerun` trains the "
            "trial again."
        )
    return folder
