"""Turning a study's name into a file name. The layout is in ``docs/reference/stored-format.md``."""

from __future__ import annotations

import hashlib
import re


def study_folder(name: str, study_token: str = "") -> str:
    """One safe path component, whatever the study is called."""
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", name)[:40].strip("-") or "study"
    unique = hashlib.sha256(f"{study_token}/{name}".encode(errors="backslashreplace"))
    return f"{readable}-{unique.hexdigest()[:12]}"
