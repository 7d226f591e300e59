"""Keeping a time limit in mid-save from spoiling a Trainer's last checkpoint."""

from __future__ import annotations

import os
import uuid
from pathlib import Path
from typing import Any


def save_atomically(save: Any, checkpoint: object, filepath: str | os.PathLike[str]) -> None:
    """Lightning writes to the temporary folder, and on another disk it then copies that in place.

    A kill during the copy leaves half of ``last.ckpt``, and the retry cannot load it.
    """
    if "://" in os.fspath(filepath):
        return save(checkpoint, filepath)  # type: ignore[no-any-return]
    path = Path(filepath).expanduser()
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        save(checkpoint, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
