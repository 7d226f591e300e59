"""Deleting checkpoint folders in the background."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from optuna_mn._log import logger


class Deleter:
    """Its thread lasts from the first `delete` until `wait`."""

    def __init__(self, log_level: int = logging.WARNING) -> None:
        self._log_level = log_level
        self._pool = _new_pool()
        self._taken: set[Path] = set()
        """The folders that are queued, and those that could not be deleted."""

    def delete(self, folder: Path) -> None:
        if folder not in self._taken:
            self._taken.add(folder)
            self._pool.submit(self._delete, folder)

    def wait(self) -> None:
        pool, self._pool = self._pool, _new_pool()
        pool.shutdown()

    def _delete(self, folder: Path) -> None:
        try:
            _remove(folder)
        except Exception as error:
            logger.log(self._log_level, f"The checkpoint folder {folder} is not deleted: {error}")
        else:
            self._taken.discard(folder)


def _new_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "optuna-mn-deleter")


def _remove(folder: Path) -> None:
    """It follows no symbolic link. Another job may be deleting the same folder."""
    if folder.parent.is_symlink():
        raise OSError("the study's folder is a symbolic link. Link `checkpoint_dir` instead.")
    with contextlib.suppress(FileNotFoundError):
        if folder.is_symlink():
            return folder.unlink()
        # The first pass frees all that it can, and the second names what is in the way.
        shutil.rmtree(folder, ignore_errors=True)
        if os.path.lexists(folder):
            shutil.rmtree(folder)
