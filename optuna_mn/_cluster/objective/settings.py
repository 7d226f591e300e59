"""What a script's top level has set for its whole process, in a form that a worker can take on."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import logging
import multiprocessing
import operator
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

# Each of these also sets some of those after it. Torch 2.8 lacks the `fp32_precision` ones.
_IN_TORCH_BACKENDS = (
    "cudnn.benchmark cudnn.deterministic cudnn.enabled cudnn.allow_tf32 cuda.matmul.allow_tf32 "
    "fp32_precision cuda.matmul.fp32_precision cudnn.fp32_precision cudnn.conv.fp32_precision "
    "cudnn.rnn.fp32_precision mkldnn.matmul.fp32_precision mkldnn.conv.fp32_precision "
    "mkldnn.rnn.fp32_precision"
)
_STYLES: dict[type, str] = {logging.StrFormatStyle: "{", logging.StringTemplateStyle: "$"}


@dataclasses.dataclass(frozen=True)
class Settings:
    levels: dict[str, int]
    """The level of each logger. The root logger's name is empty."""
    disabled_up_to: int
    root_handler: _Handler | None
    start_method: str | None
    """How `multiprocessing` starts processes, if that has been fixed."""
    torch: dict[str, Any]
    """Torch's switches, or nothing if it has not been imported."""

    @classmethod
    def of_this_process(cls) -> Settings:
        manager, torch = logging.root.manager, sys.modules.get("torch")
        loggers = {"": logging.root} | manager.loggerDict
        levels = {k: v.level for k, v in loggers.items() if isinstance(v, logging.Logger)}
        values = {name: _value(get) for name, get, _ in _switches(torch)} if torch else {}
        start_method = multiprocessing.get_start_method(allow_none=True)
        return cls(levels, manager.disable, _Handler.of_root(), start_method, values)

    def apply(self) -> None:
        for name, level in self.levels.items():
            # A library that is imported later may want to make its logger of its own class.
            is_needed = level or not name or name in logging.root.manager.loggerDict
            if is_needed and level != (logger := logging.getLogger(name)).level:
                logger.setLevel(level)
        logging.disable(self.disabled_up_to)
        if self.root_handler:
            self.root_handler.add_to_root()
        # This one takes the records of a logger whose own handler has stayed in the driver.
        assert logging.lastResort is not None
        logging.lastResort.setLevel(logging.NOTSET)
        if self.start_method not in (None, multiprocessing.get_all_start_methods()[0]):
            multiprocessing.set_start_method(self.start_method, force=True)
        if self.torch:
            for name, get, set_to in _switches(importlib.import_module("torch")):
                if self.torch[name] not in (None, _value(get)):
                    set_to(self.torch[name])


@dataclasses.dataclass(frozen=True)
class _Handler:
    """One handler that writes to the rank's log in place of all of the root logger's."""

    level: int
    format: str
    date_format: str | None
    style: Any

    @classmethod
    def of_root(cls) -> _Handler | None:
        if not (handlers := logging.root.handlers):
            return None
        found = next((each.formatter for each in handlers if each.formatter), logging.Formatter())
        style = _STYLES.get(type(getattr(found, "_style", None)), "%")
        text, dates = getattr(found, "_fmt", None) or "%(message)s", getattr(found, "datefmt", None)
        return cls(min(handler.level for handler in handlers), text, dates, style)

    def add_to_root(self) -> None:
        """It is left out if one of the user's modules has set up logging as it was imported."""
        # The format may name fields that only a filter or a formatter of the driver's supplies.
        blanks = dict.fromkeys(re.findall(r"\w+", self.format), "")
        handler = logging.StreamHandler()
        handler.setLevel(self.level)
        handler.setFormatter(
            logging.Formatter(self.format, self.date_format, self.style, False, defaults=blanks)
        )
        logging.basicConfig(handlers=[handler])


def _switches(torch: Any) -> Iterator[tuple[str, Callable[[], Any], Callable[[Any], None]]]:
    """The name of each, and the functions that read it and set it."""
    yield "dtype", torch.get_default_dtype, torch.set_default_dtype
    yield "precision", torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    yield (
        "determinism",
        lambda: (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        ),
        lambda mode: torch.use_deterministic_algorithms(mode[0], warn_only=mode[1]),
    )
    for name in _IN_TORCH_BACKENDS.split():
        path = f"backends.{name}"
        yield (
            name,
            functools.partial(operator.attrgetter(path), torch),
            functools.partial(_set, torch, path),
        )


def _set(torch: Any, path: str, value: object) -> None:
    owner, _, name = path.rpartition(".")
    setattr(operator.attrgetter(owner)(torch), name, value)


def _value(get: Callable[[], Any]) -> Any:
    """None if torch lacks the switch, or refuses to read an old one after a new one was set."""
    with contextlib.suppress(AttributeError, RuntimeError):
        return get()
    return None
