"""The folder that the user names for a rerun, which must not hold another run's checkpoint."""

from __future__ import annotations

import contextlib
import dataclasses
import glob
import itertools
import json
import os
import shutil
from pathlib import Path

from optuna.trial import FrozenTrial

from optuna_mn._log import logger
from optuna_mn._search.checkpoints import trial_folders
from optuna_mn._search.code import objective, versions
from optuna_mn._search.code.files import Parts


@dataclasses.dataclass(frozen=True)
class Run:
    """Whose work a folder holds. The format is in ``docs/reference/stored-format.md``."""

    study: str
    trial: int
    params: str
    """They are compared too, since the user may have changed one in a copy of the trial."""
    function: Parts | None = None
    is_finished: bool = False
    job: str | None = None
    restarts: int = 0

    @classmethod
    def of(cls, study_name: str, trial: FrozenTrial, function: object) -> Run:
        return cls(
            study_name,
            trial.number,
            json.dumps(trial.params, sort_keys=True, default=repr),
            objective.parts_of(function),
            job=os.environ.get("SLURM_JOB_ID"),
            restarts=int(os.environ.get("SLURM_RESTART_COUNT") or 0),
        )

    def is_of_the_trial_of(self, other: Run) -> bool:
        return (self.study, self.trial, self.params) == (other.study, other.trial, other.params)

    def why_not_resume(self, earlier: Run) -> str | None:
        """A description of `earlier` for the user, or None if this run may resume from it."""
        if not self.is_of_the_trial_of(earlier):
            return f"a rerun of another trial (number {earlier.trial})"
        if earlier.function != self.function:
            own, other = self.function or {}, earlier.function or {}
            names = [name for name in own if other.get(name, own[name]) != own[name]]
            what = f", which differ in {versions.in_words(names)[0]}" if names else ""
            return f"a rerun with another function or other arguments{what}"
        # A job that was requeued repeats its whole script, and must not train all over again.
        is_requeued = self.job == earlier.job and self.restarts > earlier.restarts
        return "a finished rerun" if earlier.is_finished and not is_requeued else None


class RerunFolder:
    """Making one readies the folder for `run`, whose objective may resume from it."""

    def __init__(
        self, given: str | os.PathLike[str], run: Run, root: Path | None, *, resume: bool
    ) -> None:
        """`root` is the study's ``checkpoint_dir``."""
        self.path = trial_folders.made(given)
        self._real, self._run = self.path.resolve(), run
        owner, is_used = _owner_of(self._real), any(self._real.iterdir())
        self._is_ours = (owner is not None or not is_used) and _may_rename(self._real, root)
        if is_used and not self._is_ours and not resume:
            logger.warning(
                f"The folder {self.path} already holds files. If the objective resumes from them, "
                f"its result may not be that of trial {run.trial}. To start afresh, name a new "
                "folder."
            )
        if not self._is_ours:
            return
        if not (is_used and owner):
            self._take_back_own_run()
        elif not (resume and run.is_of_the_trial_of(owner)) and (held := run.why_not_resume(owner)):
            self._replace(owner, held)
        _record_owner(self._real, run)

    def mark_finished(self) -> None:
        # The result is worth more than its record, which a full disk may refuse.
        with contextlib.suppress(OSError):
            if self._is_ours:
                _record_owner(self._real, dataclasses.replace(self._run, is_finished=True))

    def _replace(self, owner: Run, held: str) -> None:
        aside, then = _rename_aside(self._real, owner), "starts afresh."
        if self._take_back_own_run():
            then = "goes on from its own earlier run."
        elif self._run.is_of_the_trial_of(owner):
            then += " To go on from such a run, pass `resume=True`."
        logger.warning(
            f"The folder {self.path} held {held}, so it has been renamed to {aside}, and trial "
            f"{self._run.trial} {then}"
        )

    def _take_back_own_run(self) -> bool:
        """A script that reruns several seeds in one folder has renamed the one to resume."""
        for aside in sorted(self._real.parent.glob(f"{glob.escape(self._real.name)}-trial-*")):
            if (owner := _owner_of(aside)) and not self._run.why_not_resume(owner):
                # The record comes first, so that no kill leaves these files under another's name.
                _record_owner(self._real, self._run)
                aside.replace(self._real)
                _record_of(aside).unlink()
                return True
        return False


def _may_rename(folder: Path, root: Path | None) -> bool:
    """The working folder and the trials' checkpoints must stay where they are."""
    is_in_use = any(path.resolve().is_relative_to(folder) for path in (Path(), root) if path)
    return os.access(folder.parent, os.W_OK) and not is_in_use


def _record_of(folder: Path) -> Path:
    """It lies beside the folder, since an objective may take any file in there for a checkpoint."""
    return folder.parent / f".{folder.name}.optuna-mn-rerun"


def _owner_of(folder: Path) -> Run | None:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return Run(**json.loads(_record_of(folder).read_text()))
    return None


def _record_owner(folder: Path, owner: Run) -> None:
    """It is never half written, since a folder with no record would pass for the user's own."""
    new = _record_of(folder).with_suffix(".new")
    new.write_text(json.dumps(dataclasses.asdict(owner)))
    new.replace(_record_of(folder))


def _rename_aside(folder: Path, owner: Run) -> Path:
    name = f"{folder.name}-trial-{owner.trial}"
    names = itertools.chain([name], (f"{name}-{count}" for count in itertools.count(2)))
    aside = next(path for path in map(folder.with_name, names) if not os.path.lexists(path))
    try:
        folder.rename(aside)
    except OSError as error:
        raise type(error)(
            f"The folder {folder} holds an earlier rerun of trial {owner.trial}, and cannot be "
            f"renamed: {error.strerror}. Name a new folder inside it as `checkpoint_dir`, or pass "
            "`resume=True` to go on with that trial."
        ) from None
    _record_owner(aside, owner)
    folder.mkdir()
    # The user may have chosen who can read the folder. Some filesystems have no such settings.
    with contextlib.suppress(OSError):
        shutil.copystat(aside, folder)
        shutil.chown(folder, group=aside.stat().st_gid)
    return aside
