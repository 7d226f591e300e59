"""Finding the checkpoint from which a Trainer can resume."""

from __future__ import annotations

import json
import os
import re
import zipfile
from pathlib import Path

import safetensors

# Torch saves in zip files, which start like this and end with their table of contents.
_ZIP_START = b"PK"


def latest_checkpoint(folder: str | os.PathLike[str]) -> Path | None:
    """The newest whole checkpoint in a Trainer's ``output_dir``, or None if there is none.

    Local. Unlike ``get_last_checkpoint``, it passes over one that a kill or a time limit has cut
    short, from which ``train`` could not resume.

    >>> trainer.train(resume_from_checkpoint=latest_checkpoint(trial.checkpoint_dir))
    """
    by_step = {
        int(found[1]): path
        for path in Path(folder).expanduser().glob("checkpoint-*")
        if (found := re.fullmatch(r"checkpoint-(\d+)", path.name))
    }
    newest_first = (by_step[step] for step in sorted(by_step, reverse=True))
    return next(filter(_is_whole, newest_first), None)


def _is_whole(checkpoint: Path) -> bool:
    """Rank 0 writes the state last. But other ranks write too, and a step may be saved twice."""
    try:
        json.loads((checkpoint / "trainer_state.json").read_bytes())
        for weights in checkpoint.glob("*.safetensors"):
            with safetensors.safe_open(weights, "pt"):
                pass
    except (FileNotFoundError, NotADirectoryError, ValueError, safetensors.SafetensorError):
        return False
    saved = (path for path in checkpoint.rglob("*") if path.suffix in (".pt", ".pth", ".bin"))
    return not any(map(_is_cut_short, filter(Path.is_file, saved)))


def _is_cut_short(path: Path) -> bool:
    with path.open("rb") as file:
        return _ZIP_START.startswith(file.read(len(_ZIP_START))) and not zipfile.is_zipfile(file)
