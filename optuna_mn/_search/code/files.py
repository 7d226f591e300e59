"""Checksums of the user's modules, and of the files that a command names."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import re
import stat
import sys
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from optuna_mn._stack import PACKAGE_FOLDER, is_library

Parts = dict[str, str]
"""A checksum for each file, or for each thing that the objective uses from the script."""

LARGEST_FILE = 1 << 20
BUDGET_WORDS = "trials|timeout"
# The number in `total_trials=50`, `N_TRIALS: int = 50`, `"--trials", default=50`, and their like.
_BUDGET = re.compile(
    rf"""(?ix) ( (?:{BUDGET_WORDS}) \w* ["']? (?:\ *:\ *\w+)? \ *[=:]\ *
               | --[\w-]* (?:{BUDGET_WORDS}) (?: ["'].{{0,80}}?default= | \ + )
               | \.optimize\( [\w.]+ ,\ * )
        \d [\d_.*\ ]*""".encode()
)
_SOURCE_OR_CONFIGURATION = re.compile(
    r"(?i)in\..+|.+\.(py|sh|bash|r|jl|lua|m|js|pl|rb|ya?ml|json|jsonnet|toml|ini|cfg|conf|gin|xml"
    r"|inp?|nml|mdp|prototxt)"
)
_OPTION_FOR_OUTPUT = re.compile(r"(?i)(?<![a-z])(o|out|output|save|log|results?|metrics)(?![a-z])")


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def is_the_users(file: str) -> bool:
    return not (is_library(file) or file.startswith(PACKAGE_FOLDER))


class Modules:
    """The user's modules that this process has imported, each as it was when it was first seen."""

    def __init__(self) -> None:
        self.parts: Parts = {}
        self._seen: set[str] = {"__main__", "__mp_main__"}
        self._count = 0

    def look(self) -> bool:
        """From any thread. Return whether there are new ones. It is quick if there are none."""
        if len(sys.modules) == self._count:
            return False
        loaded, found = sys.modules.copy(), {}
        for name in loaded.keys() - self._seen:
            # A library may make modules in a cache of its own, as `torch.compile` does.
            file, root = _file_of(loaded[name]), _file_of(loaded.get(name.partition(".")[0]))
            if file.endswith(".py") and is_the_users(file) and is_the_users(root):
                # It is named as Python finds it, which holds in any copy of the project.
                depth = name.count(".") + 1 + file.endswith("__init__.py")
                found.update(_checksum_of("/".join(Path(file).parts[-depth:]), file))
        self.parts, self._count = found | self.parts, len(loaded)
        self._seen.update(loaded)
        return bool(found)


def of_command(argv: Sequence[str], cwd: str, outputs: Collection[str]) -> Parts:
    """Nothing counts that is one of the `outputs`, or lies in one."""
    parts: Parts = {}
    for word in _named_in(argv):
        path = Path(os.path.abspath(os.path.join(cwd, word)))
        is_in_the_project = path.is_relative_to(os.getcwd())
        is_own_program = word == argv[0] and os.sep in word and is_in_the_project
        is_input = is_own_program or _SOURCE_OR_CONFIGURATION.fullmatch(path.name)
        if is_input and not any(map(path.is_relative_to, outputs)):
            name = os.path.relpath(path) if is_in_the_project else str(path)
            parts.update(_checksum_of(name, str(path)))
    return parts


def on_disk(folders: Sequence[str], names: Collection[str]) -> Parts:
    """The checksums that these parts have now. Each is read in the first folder that has it."""
    parts: Parts = {}
    for name, folder in itertools.product(names, folders):
        if name not in parts:
            parts |= _checksum_of(name, os.path.join(folder, name))
    return parts


def _named_in(argv: Sequence[str]) -> Iterator[str]:
    """What may be the path of an input, also in `--config=a.yaml` and in a shell's `-c` text."""
    words = [word for argument in argv for word in re.split(r"""[\s=;'"]+""", argument) if word]
    with_equals = [part for argument in argv for part in argument.split("=", 1)]
    for before, word in itertools.chain(*map(itertools.pairwise, (["", *words], with_equals))):
        if before == "-m":
            yield from (word.replace(".", os.sep) + end for end in (".py", "/__main__.py"))
        elif not (before == ">" or ("." not in before and _OPTION_FOR_OUTPUT.search(before))):
            yield word


def _checksum_of(name: str, path: str) -> Parts:
    """It is empty for a file that is missing or too large. A raised budget does not change it."""
    with contextlib.suppress(OSError, ValueError):
        found = os.stat(path)
        if stat.S_ISREG(found.st_mode) and found.st_size < LARGEST_FILE:
            return {name: checksum(_BUDGET.sub(rb"\1", Path(path).read_bytes()))}
    return {}


def _file_of(module: object) -> str:
    # Asking a lazy module for an attribute may import more.
    with contextlib.suppress(AttributeError):
        file = object.__getattribute__(module, "__dict__").get("__file__")
        return file if isinstance(file, str) else ""
    return ""
