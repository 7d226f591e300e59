"""Sending the objective, with all that it needs from the driver's script, to the workers."""

from __future__ import annotations

import functools
import importlib
import inspect
import io
import linecache
import marshal
import os
import pickle
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import cloudpickle

from optuna_mn._cluster.cluster import Setup
from optuna_mn._options import Work

MAX_BYTES = 1 << 30

_CACHED = type(functools.cache(len))
_studies: list[object] = []


class _TooLarge(Exception):
    pass


class _Sink(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MAX_BYTES:
            raise _TooLarge
        return super().write(data)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, sink: _Sink, studies: Sequence[object]) -> None:
        super().__init__(sink)
        self.of_script: list[Any] = []
        """The classes and functions of the script's top level that have been sent."""
        self._studies = studies

    def reducer_override(self, value: Any) -> Any:
        if any(value is study for study in self._studies):
            return _the_study, ()
        if isinstance(value, types.CodeType):
            # Cloudpickle drops the file's name, which tracebacks need. A notebook has no file.
            source = linecache.cache.get(value.co_filename)
            in_memory = None if os.path.exists(value.co_filename) else source
            return _code, (marshal.dumps(value), in_memory)
        if _is_a_special_module(value):
            return importlib.import_module, (value.__name__,)
        if isinstance(value, functools.cached_property):
            return _cached_property, (value.func, value.attrname)
        if isinstance(value, (type, types.FunctionType, _CACHED)):
            named = _lookup(value.__module__, value.__qualname__)
            if value.__module__ == "__main__" and named is value:
                self.of_script.append(value)
            # Such a function is otherwise sent by its name, which the workers lack.
            if isinstance(value, _CACHED) and (
                value.__module__ == "__main__" or named is not value
            ):
                return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def pack(work: Work, studies: Sequence[object], setup: Setup | None = None) -> bytes:
    """The workers' study takes the place of any of `studies`."""
    try:
        return _dumps([setup, Work(work.objective, work.catch, [])], studies)
    except _TooLarge:
        problem, fix = "pickles to over 1 GB", "Load the data inside"
    except Exception as error:
        problem, fix = f"cannot be pickled ({error})", "Make it inside"
    is_setup = not _can_be_sent(setup, studies)
    what = "the `setup` function" if is_setup else "the objective"
    path = _culprit(setup if is_setup else work.objective, studies, set())
    raise TypeError(
        f"{what.capitalize()} is sent to the workers with all that it uses, but "
        f"{', used by '.join(reversed(path)) or 'it'} {problem}. {fix} {what}, or in a function "
        "with `functools.cache`, which each worker then runs once."
    )


def unpack(
    file: IO[bytes], study: object, script: types.ModuleType, run_setup: Callable[[Setup], None]
) -> Work:
    """Load what `pack` made, and call `run_setup` before the objective is loaded.

    The script's classes and functions are set on `script`, which is the process's ``__main__``, so
    that plain pickle finds them.
    """
    _studies[:] = [study]
    unpickler = pickle.Unpickler(file)

    def load() -> tuple[Any, list[Any]]:
        value, definitions = unpickler.load(), unpickler.load()
        vars(script).update({d.__qualname__: d for d in definitions if "." not in d.__qualname__})
        return value, definitions

    setup, definitions = load()
    if setup is not None:
        run_setup(setup)
    # Loading the objective sets its globals to the driver's values, but those of `setup` count.
    scopes = [each.__globals__ for each in definitions if isinstance(each, types.FunctionType)]
    after_setup = [dict(scope) for scope in scopes]
    work: Work = load()[0]
    for scope, values in zip(scopes, after_setup, strict=True):
        scope.update(values)
    return work


def _dumps(values: Sequence[object], studies: Sequence[object]) -> bytes:
    """Each value is followed by the script's definitions so far. Later pickles share objects."""
    sink = _Sink()
    pickler = _Pickler(sink, studies)
    for value in values:
        pickler.dump(value)
        pickler.dump(pickler.of_script[:])
    return sink.getvalue()


def _can_be_sent(value: object, studies: Sequence[object]) -> bool:
    try:
        _dumps([value], studies)
    except Exception:
        return False
    return True


def _culprit(value: object, studies: Sequence[object], seen: set[int]) -> list[str]:
    """The chain of names from `value` to what cannot be sent."""
    seen.add(id(value))
    for name, part in _parts(value):
        if id(part) not in seen and not _can_be_sent(part, studies):
            return [f"`{name}`", *_culprit(part, studies, seen)]
    return []


def _parts(value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, types.FunctionType):
        yield from inspect.getclosurevars(value).nonlocals.items()
        used = _names(value.__code__)
        yield from ((name, part) for name, part in value.__globals__.items() if name in used)
        yield from ((p.name, p.default) for p in inspect.signature(value).parameters.values())
    elif isinstance(value, types.MethodType):
        yield from (("self", value.__self__), (value.__name__, value.__func__))
    elif isinstance(value, functools.partial):
        yield from value.keywords.items()
        yield from ((f"args[{index}]", part) for index, part in enumerate(value.args))
        yield getattr(value.func, "__name__", "func"), value.func
    else:
        yield from getattr(value, "__dict__", {}).items()
        yield type(value).__name__, type(value)


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*inner)


def _lookup(module: str, qualified_name: str) -> object:
    found: object = sys.modules.get(module)
    for name in qualified_name.split("."):
        found = getattr(found, name, None)
    return found


def _is_a_special_module(value: object) -> bool:
    """Cloudpickle does not see that an object such as ``torch.backends.cudnn`` is a module."""
    kind = type(value)
    is_special = issubclass(kind, types.ModuleType) and kind is not types.ModuleType
    return is_special and sys.modules.get(getattr(value, "__name__", "")) is value


def _the_study() -> object:
    return _studies[0]


def _code(marshalled: bytes, source: Any) -> types.CodeType:
    code: types.CodeType = marshal.loads(marshalled)
    if source is not None:
        linecache.cache[code.co_filename] = source
    return code


def _cached(function: Any, parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _cached_property(function: Any, name: str | None) -> object:
    made = functools.cached_property(function)
    made.attrname = name
    return made
