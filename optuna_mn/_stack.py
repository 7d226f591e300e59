"""Saying where a rank is, in terms of the user's own code."""

from __future__ import annotations

import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable
from types import FrameType, TracebackType
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
Position = tuple[FrameType, int]

PACKAGE_FOLDER = os.path.dirname(__file__) + os.sep
_STDLIB = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = {"site-packages", "dist-packages"}
_DEPTH = 12
# An exception from a signal handler would leave these half-way through an exchange or a write.
_UNINTERRUPTIBLE_PARTS = (
    "_comm",
    "_storage",
    "_search",
    "_jobs",
    "_lockstep",
    "_ranks",
    "_launched",
    "_cluster",
)


def call_out(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call the user's code, such as an objective or a sampler, so that it can be interrupted."""
    return function(*args, **kwargs)


def is_in_a_call_out() -> bool:
    """Whether this thread is in the user's code that `call_out` has called."""
    return any(frame.f_code is call_out.__code__ for frame, _ in positions())


def busy_part(frame: FrameType | None) -> str | None:
    """The part of this package that the thread at `frame` is working for, such as "_storage".

    It is None in code that `call_out` has called, where an exception may be raised at any moment.
    """
    while frame is not None and frame.f_code is not call_out.__code__:
        file = frame.f_code.co_filename
        part = file[len(PACKAGE_FOLDER) :].partition(os.sep)[0]
        if file.startswith(PACKAGE_FOLDER) and part in _UNINTERRUPTIBLE_PARTS:
            return part
        frame = frame.f_back
    return None


def positions(frame: FrameType | None = None) -> list[Position]:
    """The stack that ends in `frame` (by default the caller's), outermost first."""
    return list(traceback.walk_stack(frame or sys._getframe(1)))[::-1]


def place(stack: Iterable[Position] | None = None) -> str:
    """The innermost "file:line" that belongs to the user, or failing that to a library."""
    outside = [
        (frame.f_code.co_filename, line)
        for frame, line in (positions() if stack is None else stack)
        if not frame.f_code.co_filename.startswith(PACKAGE_FOLDER)
    ]
    own = [(file, line) for file, line in outside if not is_library(file)]
    if not outside:
        return "(unknown)"
    file, line = (own or outside)[-1]
    return f"{os.path.basename(file)}:{line}"


def describe(stack: list[Position]) -> str:
    """The innermost frames of `stack` that are not ours, as in a traceback."""
    outside = [pair for pair in stack if not pair[0].f_code.co_filename.startswith(PACKAGE_FOLDER)]
    return "".join(traceback.StackSummary.extract(iter(outside[-_DEPTH:])).format()).rstrip()


def from_callee(whole: TracebackType | None) -> TracebackType | None:
    """A traceback without the frames through which we called the code that raised."""
    rest = whole
    while rest is not None and rest.tb_frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
        rest = rest.tb_next
    return rest or whole


def is_library(file: str) -> bool:
    return file.startswith((_STDLIB, "<frozen")) or not _INSTALLED.isdisjoint(file.split(os.sep))
