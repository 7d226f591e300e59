"""Keeping a time limit in mid-save from spoiling a Trainer's last checkpoint."""

from __future__ import annotations

import functools
import os
import sys
import uuid
from pathlib import Path
from typing import Any

from optuna_mn.lightning._packages import each


def save_atomically() -> None:
    """Lightning writes to the temporary folder, and on another disk it then copies that in place.

    A kill during the copy leaves half of ``last.ckpt``, and the retry cannot load it.
    """
    for kind in each("plugins.io", "TorchCheckpointIO"):
        module: Any = sys.modules[kind.__module__]
        module._atomic_save = functools.partial(_save_and_rename, module._atomic_save)


def _save_and_rename(save: Any, checkpoint: object, filepath: str | os.PathLike[str]) -> None:
    if "://" in os.fspath(filepath):
        return save(checkpoint, filepath)  # type: ignore[no-any-return]
    path = Path(filepath).expanduser()
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        save(checkpoint, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
