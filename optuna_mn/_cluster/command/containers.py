"""Noticing that Apptainer keeps a rank's variables from the program in its container."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Mapping, Sequence

from optuna_mn._cluster.command.mistakes import CommandError
from optuna_mn._cluster.host import gpus

_PROGRAMS = ("apptainer", "singularity")
# The others imply the first. Short options may be joined, as in `-ec`.
_CLEANS = re.compile(r"--cleanenv|--containall|--compat|-[cfinpuw]*[eC][cefinpuwC]*")
_WITH_A_VALUE = re.compile(
    r"-[BHoSW]|--(app|bind|cpus|cwd|env|env-file|home|hostname|memory|mount|network|no-mount"
    r"|overlay|pwd|scratch|security|workdir)"
)
_LACKS_A_RANK = re.compile(
    r"environment variable (RANK|WORLD_SIZE) expected|KeyError: '((LOCAL_)?RANK|WORLD_SIZE)'"
)

ADVICE = (
    "If a container runs the program, it must let the rank's variables in. Apptainer's --cleanenv "
    "removes them, and so do --containall and --compat."
)


def check(argv: Sequence[str], env: Mapping[str, str], ranks: int) -> None:
    """A rank that is alone and has no GPU needs none of its variables."""
    has_gpus = any(each.names for each in gpus.each_list(env))
    if (ranks > 1 or has_gpus) and (option := cleaning_option(argv, env)):
        raise CommandError(
            f"The container's {option} removes RANK, CUDA_VISIBLE_DEVICES and the other variables "
            "that tell a rank its place, so ranks would train alone and share one GPU. Leave "
            f"{option} out. To keep the host's Python packages out, pass `--env PYTHONPATH= --env "
            "PYTHONNOUSERSITE=1` instead."
        )


def cleaning_option(argv: Sequence[str], env: Mapping[str, str]) -> str | None:
    """The option or the variable with which `argv` enters a container that gets no variables."""
    words = list(itertools.dropwhile(lambda word: os.path.basename(word) not in _PROGRAMS, argv))
    if not {"exec", "run"} & set(words):
        return None
    rest = itertools.dropwhile(lambda word: word not in ("exec", "run"), words)
    for before, word in itertools.pairwise(rest):
        if _CLEANS.fullmatch(word):
            return word
        # After the image, the options are the program's.
        if not (word.startswith("-") or _WITH_A_VALUE.fullmatch(before)):
            break
    variables = (f"{program.upper()}_CLEANENV" for program in _PROGRAMS)
    return next((name for name in variables if env.get(name, "").lower() in ("1", "true")), None)


def lacks_its_rank(output: str) -> bool:
    """Whether a program has failed for want of a variable that it was given."""
    return bool(_LACKS_A_RANK.search(output))
