"""Turning a user's mistake into one message."""

from __future__ import annotations

import argparse
import contextlib
import difflib
import itertools
import os
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NoReturn

from optuna.exceptions import OptunaError

from optuna_mn._log import printable
from optuna_mn._passwords import scrub

# The library's errors name its arguments, and each of these is an option here.
_ARGUMENT = re.compile(
    r"`(ranks|ranks_per_trial|hosts|backend|launcher|storage|log_dir|checkpoint_dir"
    r"|trials_per_gpu|only|metric_rank|metric_file|value|cwd|learn_from|record|ok_exit)(?=[`=])"
)


class UsageError(Exception):
    """Its message is printed with no traceback, and the exit code is 2."""


class Parser(argparse.ArgumentParser):
    """With `passes_on`, unknown options go to `passed_on`, and what follows ``--`` to `line`."""

    def __init__(self, *, passes_on: bool = False, **settings: Any) -> None:
        self._passes_on = passes_on
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(allow_abbrev=False, formatter_class=formatter, **settings)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """A subcommand refuses unknown options itself, since only it knows the right ones."""
        if self._passes_on:
            split = [*args, "--"].index("--")
            options, unknown = super().parse_known_args(args[:split], namespace)
            vars(options).update(passed_on=unknown, line=args[split + 1 :])
            return options, []
        options, unknown = super().parse_known_args(args, namespace)
        if unknown:
            typed = unknown[0].partition("=")[0].lower().replace("_", "-").lstrip("-")
            names = [each[2:] for each in self._option_string_actions if each.startswith("--")]
            close = difflib.get_close_matches(typed, names, n=1)
            advice = f". The nearest option is --{close[0]}" if close else ""
            self.error(f"unrecognized arguments: {' '.join(unknown)}{advice}")
        return options, unknown

    def error(self, message: str) -> NoReturn:
        if option := re.fullmatch(r"argument (\S+): expected one argument", message):
            message += f". Write one that starts with a dash as {option[1]}=VALUE"
        raise UsageError(f"{message.rstrip('.')}. See `{self.prog} --help`.")


@contextlib.contextmanager
def users_input() -> Iterator[None]:
    """For the steps that check what the user typed, whose errors give the cause and the fix."""
    try:
        yield
    except BrokenPipeError:
        raise
    except (ValueError, OSError, ImportError, RuntimeError, OptunaError) as error:
        raise UsageError(with_options(str(error))) from None


def with_options(message: str) -> str:
    return _ARGUMENT.sub(lambda match: "`--" + match[1].replace("_", "-"), message)


def complain(error: UsageError) -> None:
    print(f"optuna-mn: error: {scrub(str(error))}", file=sys.stderr)


def read_file(option: str, path: str, limit: int, limit_in_words: str) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise UsageError(f"{option} {path} cannot be read: {error.strerror}.") from None
    if len(data) > limit:
        raise UsageError(
            f"{option} {path} is larger than the limit of {limit_in_words}. Move its data to a "
            "file of its own, which the program reads as it is."
        )
    return data


def nearest(typed: str, known: Collection[str]) -> str:
    """A sentence that says what may have been meant."""
    if close := difflib.get_close_matches(typed, known, n=1):
        return f"The nearest is {printable(close[0])}."
    return f"Use one of {printable(', '.join(itertools.islice(known, 30)))}."


def number(text: str) -> int:
    """The type of an argument that names a trial or a rank."""
    if not (text.isdecimal() and len(text) < 10):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number such as 0 or 17")
    return int(text)


def warn(message: str) -> None:
    print(f"optuna-mn: warning: {scrub(message)}", file=sys.stderr)


def attach_values(arguments: Sequence[str], option: str) -> list[str]:
    """Write ``option -x`` as ``option=-x``, since argparse takes the value for another option."""
    attached: list[str] = []
    rest = iter(arguments)
    for argument in rest:
        if argument == "--":
            return [*attached, argument, *rest]
        value = next(rest, None) if argument == option else None
        attached.append(argument if value is None else f"{option}={value}")
    return attached
