"""The folder that the user names for a rerun, which must not hold another trial's checkpoint."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
from pathlib import Path
from typing import Any

from optuna.trial import FrozenTrial

from optuna_mn._log import logger
from optuna_mn._search import checkpoints


def claim(given: str | os.PathLike[str], study_name: str, trial: FrozenTrial) -> Path:
    """Make the folder ready for a rerun of `trial`, whose objective may resume from it."""
    is_new = not Path(given).expanduser().exists()
    folder = checkpoints.made(given)
    # The parameters count, since the user may have changed one in their copy of the trial.
    params = json.dumps(trial.params, sort_keys=True, default=repr)
    own = {"study": study_name, "trial": trial.number, "params": params}
    owner = None if is_new else _owner_of(folder.resolve())
    is_used = any(folder.iterdir())
    if is_used and owner is None:
        logger.warning(
            f"The folder {folder} already holds files. If the objective resumes from them, its "
            f"result may not be that of trial {trial.number}. To start afresh, name a new folder."
        )
    elif is_used and owner and owner != own:
        aside = _rename_aside(folder.resolve(), owner)
        logger.warning(
            f"The folder {folder} held a rerun of another trial (number {owner['trial']}), so it "
            f"has been renamed to {aside}, and trial {trial.number} starts afresh."
        )
    if is_new or owner:
        _record_owner(folder.resolve(), own)
    return folder


def _record_of(folder: Path) -> Path:
    """It lies beside the folder, since an objective may take any file in there for a checkpoint."""
    return folder.parent / f".{folder.name}.optuna-mn-rerun"


def _owner_of(folder: Path) -> dict[str, Any] | None:
    with contextlib.suppress(OSError, ValueError):
        owner: dict[str, Any] = json.loads(_record_of(folder).read_text())
        return owner
    return None


def _record_owner(folder: Path, owner: dict[str, Any]) -> None:
    _record_of(folder).write_text(json.dumps(owner))


def _rename_aside(folder: Path, owner: dict[str, Any]) -> Path:
    name = f"{folder.name}-trial-{owner['trial']}"
    names = itertools.chain([name], (f"{name}-{count}" for count in itertools.count(2)))
    aside = next(path for path in map(folder.with_name, names) if not os.path.lexists(path))
    folder.rename(aside)
    _record_owner(aside, owner)
    folder.mkdir()
    return aside
