"""A command's arguments as the text that its program gets, and the check that it can start."""

from __future__ import annotations

import decimal
import numbers
import os
import re
import shlex
import shutil
from collections.abc import Sequence

_LONGEST_ARGUMENT = 128 * 1024 - 1  # Linux takes no longer one.
_PYTHON = re.compile(r"python[\d.]*")
_TORCH_LAUNCHERS = ("torchrun", "torch.distributed.run", "torch.distributed.launch", "deepspeed")
_MPI_LAUNCHERS = re.compile(r"(mpiexec|mpirun)(\.\w+)?|srun")


def to_text(value: object) -> str:
    """A float's text reads back as the same float."""
    if isinstance(value, bytes | os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
        text = repr(float(value))
        # argparse would take "-1e-05" for an option.
        return f"{decimal.Decimal(text):f}" if value < 0 and "e" in text else text
    if isinstance(value, list | tuple | set | dict):
        raise TypeError(
            f"An argument of a command must be text, a number or a path, not {value!r}. Give each "
            "item as an argument of its own, or join them into one string."
        )
    return str(value)


def to_argv(arguments: object, cwd: str = os.curdir) -> list[str]:
    """What `arguments(trial)` returned, as a command line that can be started in `cwd`."""
    if not isinstance(arguments, list | tuple) or not arguments:
        raise TypeError(
            "`arguments(trial)` must return a list such as ['python', 'train.py', '--lr', lr], "
            f"since no shell splits it. It returned {arguments!r}."
        )
    argv = [to_text(argument) for argument in arguments]
    for argument in argv:
        if "\0" in argument or len(os.fsencode(argument)) > _LONGEST_ARGUMENT:
            raise ValueError(
                f"The argument that starts with {argument[:60]!r} holds a null character or "
                f"outgrows {_LONGEST_ARGUMENT} bytes. Put it in a file, and pass the file's path."
            )
    _refuse_launcher(argv)
    _find_program(argv, os.path.abspath(cwd))
    return argv


def python_module(argv: Sequence[str]) -> str | None:
    """The module of a command such as ``python -u -m module``."""
    if match := re.match(r"(?:-[a-zA-Z]+\0)*?-m\0([^\0]+)", "\0".join(argv[1:])):
        return match[1] if _is_python(argv[0]) else None
    return None


def _is_python(program: str) -> bool:
    return _PYTHON.fullmatch(os.path.basename(program)) is not None


def _refuse_launcher(argv: list[str]) -> None:
    name = python_module(argv) or os.path.basename(argv[0])
    if name in _TORCH_LAUNCHERS or [name, *argv[1:2]] == ["accelerate", "launch"]:
        example, framework = "python train.py", "torch"
    elif _MPI_LAUNCHERS.fullmatch(name):
        example, framework = "./program", "mpi"
    else:
        return
    raise ValueError(
        f"The command starts with {name}, but optuna-mn starts the ranks itself. Leave out {name} "
        f"and its options, and write only what one rank runs, such as `{example}`. Give the number "
        f"of ranks as --ranks-per-trial, with --framework {framework} (in Python, "
        f'ranks_per_trial and Cluster("{framework}")).'
    )


def _find_program(argv: list[str], cwd: str) -> None:
    program = argv[0]
    path, quoted = os.path.join(cwd, program), shlex.quote(program)
    where = f"Give its path from {cwd}" + ", or an absolute one" * (cwd != os.getcwd())
    if shutil.which(path if os.sep in program else program) is not None:
        script = argv[1] if _is_python(program) and len(argv) > 1 else ""
        is_script = script.endswith(".py") and not script.startswith("-")
        if is_script and not os.path.exists(os.path.join(cwd, script)):
            raise FileNotFoundError(f"The script {script!r} does not exist. {where}.")
        return
    if not os.path.isfile(path):
        fix = f"{where}, or add its folder to PATH."
        if re.match(r"\w+=", program):
            fix = f"No shell runs the command, so set a variable with `env {quoted} ...`."
        elif " " in program:
            fix = "No shell splits the command, so give each word as an argument of its own."
        raise FileNotFoundError(f"The program {program!r} does not exist. {fix}")
    if program.endswith(".py"):
        fix = f"Write `python {quoted}`."
    elif os.access(path, os.X_OK):
        fix = f"It is not on PATH, so write `./{quoted}`."
    else:
        fix = f"Make it executable: `chmod +x {quoted}`."
    raise ValueError(f"The file {program!r} cannot be run as it is named. {fix}")
