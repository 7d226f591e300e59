"""The public names and signatures of the installed package, as plain data."""

import importlib
import inspect

import optuna

MODULES = ("optuna_mn", "optuna_mn.chainer", "optuna_mn.torch", "optuna_mn.lightning")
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
