"""The storage of a line that names none."""

from __future__ import annotations

import os

JOURNAL = "optuna-mn.journal"
DATABASE = "optuna-mn.db"
"""Releases up to 0.3.0 made this one."""


class Default(str):
    """It tells the default from the same text when that is typed."""


def resolved(storage: str) -> str:
    if isinstance(storage, Default) and os.path.exists(DATABASE):
        return f"sqlite:///{DATABASE}"
    return str(storage)
