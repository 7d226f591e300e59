"""The installed package's public names, signatures and options, as plain data."""

import argparse
import importlib
import inspect
from unittest import mock

import optuna

from optuna_mn import _cli

ADAPTERS = ("chainer", "torch", "lightning", "transformers")
MODULES = ("optuna_mn", *(f"optuna_mn.{name}" for name in ADAPTERS))
# The old ChainerMN integration had these, so scripts use them despite their spelling.
PUBLIC_ANYWAY = ("__call__", "_call_with_mpi", "_trial_id")


def parameters(function):
    """Each parameter's name, kind and default."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def ours(cls):
    return [base for base in cls.__mro__ if base.__module__.startswith("optuna_mn")]


def members(cls):
    names = {name for base in ours(cls) for name in vars(base)}
    if issubclass(cls, optuna.Study):
        names |= set(vars(optuna.Study))
    return sorted(name for name in names if not name.startswith("_") or name in PUBLIC_ANYWAY)


def surface():
    """For each public name, its parameters, or None if it is not a function."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            is_error = isinstance(value, type) and issubclass(value, Exception)
            found[path] = parameters(value) if callable(value) and not is_error else None
            for member in members(value) if isinstance(value, type) else ():
                attribute = getattr(value, member)
                is_ours = inspect.isfunction(attribute) and "optuna_mn" in attribute.__module__
                found[f"{path}.{member}"] = parameters(attribute) if is_ours else None
    return found


def options_of(parser, prefix):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subcommand in action.choices.items():
                yield from options_of(subcommand, f"{prefix} {name}")
            continue
        facts = {
            "values": action.nargs,
            "repeats": isinstance(action, argparse._AppendAction),
            "required": action.required,
            "default": None if action.default is argparse.SUPPRESS else action.default,
            "choices": action.choices and sorted(action.choices),
        }
        for spelling in action.option_strings or [action.dest]:
            yield f"{prefix} {spelling}", facts


def command_line():
    """For each option of `optuna-mn` and its subcommands, what it takes and its default."""
    with mock.patch.object(_cli.Parser, "parse_args", autospec=True) as parse_args:
        _cli.execute([], "")
    return dict(options_of(parse_args.call_args.args[0], "optuna-mn"))
