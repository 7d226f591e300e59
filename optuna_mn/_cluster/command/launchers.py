"""Recognising a program that starts ranks of its own, in a command or among its processes."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Sequence

import psutil

_PYTHON = re.compile(r"python[\d.]*")
_TORCHRUN = ("torchrun", "torch.distributed.run", "torch.distributed.launch")
_FOR_ONE_HOST = ("deepspeed", "accelerate-launch", "accelerate.commands.launch")
_FOR_MPI = re.compile(r"(mpiexec|mpirun)(\.\w+)?|srun")


def is_python(program: str) -> bool:
    return _PYTHON.fullmatch(os.path.basename(program)) is not None


def python_module(argv: Sequence[str]) -> str | None:
    """The module of a command such as ``python -u -m module``."""
    if match := re.match(r"(?:-[a-zA-Z]+\0)*?-m\0([^\0]+)", "\0".join(argv[1:])):
        return match[1] if is_python(argv[0]) else None
    return None


def torch_launcher(argv: Sequence[str]) -> str | None:
    """The launcher that `argv` starts, as a message would name it."""
    name = python_module(argv) or os.path.basename(argv[0])
    if name in _TORCHRUN:
        return name + " --standalone" * ("--standalone" in argv)
    if [name, *argv[1:2]] == ["accelerate", "launch"]:
        return "accelerate launch"
    return name if name in _FOR_ONE_HOST else None


def running() -> str | None:
    """A torch launcher among this process's descendants."""
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            argv = process.cmdline()
            # An installed script runs as an argument of its interpreter.
            for line in filter(None, (argv, argv[1:] if argv and is_python(argv[0]) else [])):
                if found := torch_launcher(line):
                    return found
    return None


def problem_with(launcher: str, hosts: int | None) -> str | None:
    """`hosts` is the number of a trial's hosts if the command runs once on each, or else None."""
    if hosts is None:
        return (
            f"{launcher} starts ranks of its own, so each of ours would run a whole job. Pass "
            "--per-host (`per_host=True` in Python), which starts the line once on each host."
        )
    if hosts > 1 and launcher not in _TORCHRUN:
        return (
            f"{launcher} would run a whole job on each of a trial's {hosts} hosts. Give a trial "
            "a number of ranks that divides a host's slots, or use a plain torchrun."
        )
    return None


def check(argv: Sequence[str], hosts: int | None) -> None:
    if (launcher := torch_launcher(argv)) and (problem := problem_with(launcher, hosts)):
        raise ValueError(f"The command cannot run as it is: {problem}")
    if _FOR_MPI.fullmatch(name := os.path.basename(argv[0])):
        raise ValueError(
            f"The command starts with {name}, but optuna-mn starts the ranks itself. Leave out "
            f"{name} and its options, and write only what one rank runs, such as `./program`. Give "
            "the number of ranks as --ranks-per-trial, with --framework mpi (in Python, "
            'ranks_per_trial and Cluster("mpi")).'
        )
