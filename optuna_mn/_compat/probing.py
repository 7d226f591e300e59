"""Finding out what the installed release of a library has, and what follows if it lacks a name."""

from __future__ import annotations

import contextlib
import importlib.metadata
import pkgutil
import re
from collections.abc import Iterator

from optuna_mn._log import logger

_OLDEST_TORCH = (2, 6)

obstacles_to_reuse: set[str] = set()
"""Why a trial could not be cleaned up after. A worker that has any runs no further trial."""


class VersionError(ImportError):
    """The installed release of a library cannot do what was asked. `catch` never covers it."""


def release(version: str) -> tuple[int, ...]:
    """The first two numbers, so that a container's "2.6.0a0+df5bbc0" counts as 2.6."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def check_torch(version: str) -> None:
    if release(version) < _OLDEST_TORCH:
        raise VersionError(f"optuna-mn needs torch 2.6 or later, but this is torch {version}.")


def check_installed_torch() -> None:
    """Without importing it. In a container, the workers may have a torch that the driver lacks."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        check_torch(importlib.metadata.version("torch"))


def require(library: str, version: str, known: str, *paths: str) -> None:
    """Refuse a release that lacks one of these names, each written as "module:Class.attribute".

    Args:
        known: The releases that are known to have them all.
    """
    if missing := [path.replace(":", ".") for path in paths if not _exists(path)]:
        raise VersionError(
            f"optuna-mn needs {', '.join(missing)}, which {library} {version} lacks. Install "
            f"{library} {known}, or a later optuna-mn."
        )


def _exists(path: str) -> bool:
    """An attribute of a class's instances counts, if the class's constructor names it."""
    module, _, dotted = path.partition(":")
    parent, _, name = dotted.rpartition(".")
    try:
        owner = pkgutil.resolve_name(f"{module}:{parent}")
    except (ImportError, AttributeError):
        return False
    constructor = getattr(vars(owner).get("__init__"), "__code__", None)
    return hasattr(owner, name) or name in getattr(constructor, "co_names", ())


@contextlib.contextmanager
def for_reuse() -> Iterator[None]:
    """Around code that only makes a process fit for another trial. A missing name ends it."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        note_obstacle(f"This release of a library lacks a name that we use ({error}).")


def note_obstacle(obstacle: str) -> None:
    if obstacle not in obstacles_to_reuse:
        obstacles_to_reuse.add(obstacle)
        logger.warning(
            f"{obstacle} So this process cannot be cleaned up after a trial. A `Cluster` starts "
            "fresh workers instead. In a launched job, what a trial leaves behind stays."
        )
