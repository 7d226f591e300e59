"""Saying where a rank is, in terms of the user's own code."""

from __future__ import annotations

import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from types import FrameType, TracebackType

Position = tuple[FrameType, int]

_OURS = os.path.dirname(__file__) + os.sep
_STDLIB = sysconfig.get_path("stdlib")
_DEPTH = 12


def positions(frame: FrameType | None = None) -> list[Position]:
    """The stack that ends in `frame` (by default the caller's), outermost first."""
    return list(traceback.walk_stack(frame or sys._getframe(1)))[::-1]


def place(stack: Iterable[Position] | None = None) -> str:
    """The innermost "file:line" that belongs to the user, or failing that to a library."""
    outside = [
        (frame.f_code.co_filename, line)
        for frame, line in (positions() if stack is None else stack)
        if not frame.f_code.co_filename.startswith(_OURS)
    ]
    own = [(file, line) for file, line in outside if not _is_library(file)]
    if not outside:
        return "(unknown)"
    file, line = (own or outside)[-1]
    return f"{os.path.basename(file)}:{line}"


def describe(stack: list[Position]) -> str:
    """The innermost frames of `stack` that are not ours, as in a traceback."""
    outside = [pair for pair in stack if not pair[0].f_code.co_filename.startswith(_OURS)]
    return "".join(traceback.StackSummary.extract(iter(outside[-_DEPTH:])).format()).rstrip()


def from_callee(whole: TracebackType | None) -> TracebackType | None:
    """A traceback without the frames through which we called the code that raised."""
    rest = whole
    while rest is not None and rest.tb_frame.f_code.co_filename.startswith(_OURS):
        rest = rest.tb_next
    return rest or whole


def _is_library(file: str) -> bool:
    return file.startswith((_STDLIB, "<frozen")) or "-packages" + os.sep in file
