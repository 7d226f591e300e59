"""A command's arguments as the text that its program gets, and the check that it can start."""

from __future__ import annotations

import decimal
import numbers
import os
import re
import shlex
import shutil

from optuna_mn._cluster.command import launchers

_LONGEST_ARGUMENT = 128 * 1024 - 1  # Linux takes no longer one.


def to_text(value: object) -> str:
    """A float's text reads back as the same float, in Python, YAML, JSON and TOML."""
    if isinstance(value, bytes | os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
        text = repr(float(value))
        # argparse would take "-1e-05" for an option, and PyYAML takes "1e-05" for text.
        if value < 0 and "e-" in text:
            return f"{decimal.Decimal(text):f}"
        if value < 0 and "e" in text:
            return f"{decimal.Decimal(text):.1f}"
        return text if "." in text else text.replace("e", ".0e")
    if isinstance(value, list | tuple | set | dict):
        raise TypeError(
            f"An argument of a command must be text, a number or a path, not {value!r}. Give each "
            "item as an argument of its own, or join them into one string."
        )
    return str(value)


def to_argv(arguments: object, cwd: str = os.curdir, hosts: int | None = None) -> list[str]:
    """What `arguments(trial)` returned, as a command line that can be started in `cwd`.

    `hosts` is the number of the trial's hosts, if the command runs once on each.
    """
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
    launchers.check(argv, hosts)
    _find_program(argv, os.path.abspath(cwd))
    return argv


def _find_program(argv: list[str], cwd: str) -> None:
    program = argv[0]
    # A path may lead out of a folder that is yet to be made.
    path, quoted = os.path.realpath(os.path.join(cwd, program)), shlex.quote(program)
    where = f"Give its path from {cwd}" + ", or an absolute one" * (cwd != os.getcwd())
    if shutil.which(path if os.sep in program else program) is not None:
        script = argv[1] if launchers.is_python(program) and len(argv) > 1 else ""
        is_script = script.endswith(".py") and not script.startswith("-")
        if is_script and not os.path.exists(os.path.realpath(os.path.join(cwd, script))):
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
