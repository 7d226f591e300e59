"""Where the Trainers of a trial keep their checkpoints, so that its retry finds them."""

from __future__ import annotations

import collections
from pathlib import Path
from typing import Any

from optuna_mn._compat.lightning import each, finds_a_last_checkpoint, has_a_named_version


class CheckpointFolders:
    """Gives the n-th Trainer of each attempt at a trial the same folder.

    Lightning saves under the logger's version, which is new in each run, and that is the only
    place where ``ckpt_path="last"`` looks. Logs keep their new version, since a logger would
    overwrite the old one.
    """

    def __init__(self, checkpoint_dir: Path) -> None:
        self._checkpoint_dir = checkpoint_dir.resolve()
        self._trainers: collections.Counter[Path] = collections.Counter()

    def place(self, trainer: Any, *, resumes: bool) -> None:
        """Call this before each ``fit``, since every Trainer takes up a version."""
        savers = [
            callback
            for callback in trainer.checkpoint_callbacks
            if isinstance(callback, each("callbacks", "ModelCheckpoint")) and not callback.dirpath
        ]
        # Without a logger, or with a version that the user has named, the folder never moves.
        logger = trainer.logger
        if not savers or logger is None or has_a_named_version(logger):
            return
        logs = Path(logger.save_dir or trainer.default_root_dir, str(logger.name)).resolve()
        if not logs.is_relative_to(self._checkpoint_dir):
            # Other trials log there too, so a version says nothing about whose it is.
            logs = self._checkpoint_dir / "lightning_logs"
        folder = logs / f"version_{self._trainers[logs]}" / "checkpoints"
        self._trainers[logs] += 1
        if resumes and not any(finds_a_last_checkpoint(saver, trainer) for saver in savers):
            for saver in savers:
                saver.dirpath = str(folder)
