"""Checking the files that are to be written, and replacing them only when all are whole."""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

from optuna_mn._cli.usage import UsageError
from optuna_mn._log import printable
from optuna_mn._storage import urls


def check(path: Path, storage: str) -> None:
    name, target = printable(path), _followed(path)
    if not target.parent.is_dir():
        raise UsageError(f"The folder of {name} does not exist. Create it, or fix the path.")
    if not target.exists():
        return
    if not target.is_file():
        raise UsageError(f"{name} exists, and is not an ordinary file. Choose another name.")
    stored_in = urls.parse(storage).database if storage.startswith("sqlite:") else storage
    if stored_in and os.path.isfile(stored_in) and target.samefile(stored_in):
        raise UsageError(f"{name} is the file in which the study is stored. Choose another name.")


def write_all(texts: Mapping[Path, str]) -> None:
    with contextlib.ExitStack() as undo:
        drafts = {path: _followed(path).with_name(f".export-{uuid.uuid4().hex}") for path in texts}
        for path, draft in drafts.items():
            with _writing(path), open(draft, "xb") as file:
                undo.callback(draft.unlink, missing_ok=True)
                if _followed(path).exists():
                    shutil.copymode(_followed(path), draft)
                # A name from a file system may hold bytes that are not UTF-8.
                file.write(texts[path].encode(errors="backslashreplace"))
                file.flush()
                os.fsync(file.fileno())
        for path, draft in drafts.items():
            with _writing(path):
                draft.replace(_followed(path))


def _followed(path: Path) -> Path:
    """A symbolic link stays a link, and the file that it names is replaced."""
    return Path(os.path.realpath(os.path.expanduser(path)))


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"{printable(path)} cannot be written: {error.strerror}. Choose another folder."
        ) from None
