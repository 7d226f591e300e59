"""Putting parameters into the nested groups that a configuration file has."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def nested(by_path: Mapping[tuple[str, ...], Any]) -> dict[str, Any]:
    """A path holds a value's groups and then its key. No path may be the start of another."""
    outermost: dict[str, Any] = {}
    for (*groups, key), value in by_path.items():
        inner = outermost
        for group in groups:
            inner = inner.setdefault(group, {})
        inner[key] = value
    return outermost
