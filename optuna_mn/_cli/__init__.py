"""The ``optuna-mn`` command.

A subcommand is a module with `add_parser(subparsers)`, which sets the default `execute`: a function
that takes the options and returns the exit code, or raises `UsageError`.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from optuna_mn._cli import export, logs, run, status, stop, submit
from optuna_mn._cli.usage import Parser, UsageError, attach_values, complain

_SUBCOMMANDS = (run, submit, status, logs, stop, export)


def execute(argv: Sequence[str], version: str) -> int:
    parser = Parser(
        prog="optuna-mn",
        description="Optuna for trials that are trained by many processes on many nodes.",
        epilog=run.EXAMPLE,
    )
    parser.add_argument("--version", action="version", version=f"optuna-mn {version}")
    subparsers = parser.add_subparsers(required=True, dest="subcommand")
    for subcommand in _SUBCOMMANDS:
        subcommand.add_parser(subparsers)
    try:
        options = parser.parse_args(attach_values(argv, "--launcher-arg"))
        code: int = options.execute(options)
    except UsageError as error:
        complain(error)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Python would try to write again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return code
