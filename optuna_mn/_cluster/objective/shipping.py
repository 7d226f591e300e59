"""Sending the objective, with all that it needs from the driver's script, to the workers."""

from __future__ import annotations

import functools
import inspect
import io
import linecache
import marshal
import os
import pickle
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

import cloudpickle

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


def pack(work: Work, studies: Sequence[object]) -> bytes:
    """The workers' study takes the place of any of `studies`."""
    try:
        return _dumps(Work(work.objective, work.catch, []), studies)
    except _TooLarge:
        problem, fix = "pickles to over 1 GB", "Load the data inside the objective"
    except Exception as error:
        problem, fix = f"cannot be pickled ({error})", "Make it inside the objective"
    path = _culprit(work.objective, studies, set())
    raise TypeError(
        f"The objective is sent to the workers with all that it uses, but "
        f"{', used by '.join(reversed(path)) or 'it'} {problem}. {fix}, or in a function with "
        "`functools.cache`, which each worker then runs once."
    )


def unpack(data: bytes, study: object) -> Work:
    """In a worker. The script's classes become ``__main__``'s, so that plain pickle finds them."""
    _studies[:] = [study]
    script = sys.modules["__main__"] = types.ModuleType("__main__")
    unpickler = pickle.Unpickler(io.BytesIO(data))
    work: Work = unpickler.load()
    for value in unpickler.load():
        if "." not in value.__qualname__:
            setattr(script, value.__qualname__, value)
    return work


def _dumps(value: object, studies: Sequence[object]) -> bytes:
    sink = _Sink()
    pickler = _Pickler(sink, studies)
    pickler.dump(value)
    # The second pickle refers to the objects of the first.
    pickler.dump(pickler.of_script[:])
    return sink.getvalue()


def _culprit(value: object, studies: Sequence[object], seen: set[int]) -> list[str]:
    """The chain of names from `value` to what cannot be sent."""
    seen.add(id(value))
    for name, part in _parts(value):
        if id(part) not in seen:
            try:
                _dumps(part, studies)
            except Exception:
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
