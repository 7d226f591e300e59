"""Evaluation whose metric sees every rank's results."""

from __future__ import annotations

import copy
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import chainer

from optuna_mn._comm import transport_for
from optuna_mn._evaluation import gather
from optuna_mn._options import check_number


class MultiNodeAggregationEvaluator(chainer.training.Extension):  # type: ignore[misc]
    """Evaluates each rank's shard, and computes the metric once, from all the results.

    Add it to the Trainer on every rank, or call it alone as ``evaluator(None)``. A call is
    collective. Subclasses override `preprocess`, `postprocess` and `aggregate`.

    Args:
        comm: The objective's ``comm``, or any other communicator.
        iterator: Over this rank's shard, which may be empty.
        target: The link to evaluate.
        device: Where the default `preprocess` sends a batch.
        converter: Turns a batch into arrays. By default ``concat_examples``.
        eval_func: Called in place of `target`.
        max_batches: How many batches each rank evaluates at most.
        progress_hook: Called with each of rank 0's batches, after it is evaluated.
    """

    trigger = (1, "epoch")
    default_name = "validation"
    priority = chainer.training.PRIORITY_WRITER
    name = None

    def __init__(
        self,
        comm: Any,
        iterator: Any,
        target: Any,
        device: Any = None,
        converter: Callable[..., Any] | None = None,
        eval_func: Callable[..., Any] | None = None,
        *,
        max_batches: int | None = None,
        progress_hook: Callable[[Any], object] | None = None,
    ) -> None:
        check_number("max_batches", max_batches, whole=True)
        if max_batches is None and getattr(iterator, "repeat", getattr(iterator, "_repeat", False)):
            raise ValueError(
                "This iterator repeats for ever, so the evaluation would never end. "
                "Make it with `repeat=False`, or pass `max_batches`."
            )
        if inspect.isgenerator(iterator):
            raise TypeError(
                "A generator would be empty from the second evaluation on. "
                "Pass a Chainer iterator or a list of batches."
            )
        self.comm = comm
        self.iterator = iterator
        self.target = target
        self.device = device
        self.converter = converter or chainer.dataset.concat_examples
        self.eval_func = target if eval_func is None else eval_func
        self._max_batches = None if max_batches is None else int(max_batches)
        self._progress_hook = progress_hook

    def preprocess(self, batch: Any) -> tuple[Any, Any]:
        """Split a batch into ``(in_values, rest_values)``.

        By default, `eval_func` gets as many of the converter's arrays as it takes, and the rest,
        such as the labels, are kept beside its results. A dict's arrays are passed by name.
        """
        device = None if self.device is None else chainer.get_device(self.device)
        # This gives an old-style converter an integer, and a new-style one a Device.
        values = chainer.dataset.convert._call_converter(self.converter, batch, device)
        count, names = _arguments_of(self.eval_func)
        if isinstance(values, Mapping):
            taken = {k: v for k, v in values.items() if names is None or k in names}
            return taken, {k: v for k, v in values.items() if k not in taken}
        if not isinstance(values, tuple):
            return (values,), ()
        return values[:count], values[len(values) if count is None else count :]

    def postprocess(self, in_values: Any, results: Any, rest_values: Any) -> Any:
        """Return what is kept of a batch: by default ``(results, rest_values)`` as host arrays."""
        return _on_host((results, rest_values))

    def aggregate(self, results: Iterator[Any]) -> Any:
        """Compute the metric, on rank 0, from what every rank kept, batch by batch in rank order.

        What it returns is returned on every rank. A dict is also reported to the Trainer, as
        ``validation/<key>``. By default it returns the batches as a list.
        """
        return list(results)

    def __call__(self, trainer: Any = None) -> Any:
        transport = transport_for(self.comm)
        kept: list[Any] = []
        errors: list[Exception] = []
        try:
            kept = self._evaluate_shard(is_first=transport.rank == 0)
        except Exception as error:
            # A trial tells the other ranks itself, and sooner.
            if transport.check_in.in_optimize:
                raise
            errors.append(error)

        def raise_own_error() -> None:
            if errors:
                raise errors.pop()

        transport.check_in.from_all("evaluator", raise_own_error)
        everything = gather(kept, self.comm)
        result = transport.check_in.from_first(
            "aggregate", lambda: self.aggregate(iter(everything))
        )
        if isinstance(result, Mapping):
            prefix = self.name or self.default_name
            chainer.report({f"{prefix}/{key}": value for key, value in result.items()})
        return result

    def _evaluate_shard(self, *, is_first: bool) -> list[Any]:
        kept = []
        with _Deaf(), chainer.using_config("train", False), chainer.no_backprop_mode():
            for batch in itertools.islice(self._batches(), self._max_batches):
                in_values, rest_values = self.preprocess(batch)
                if isinstance(in_values, Mapping):
                    results = self.eval_func(**in_values)
                else:
                    results = self.eval_func(*in_values)
                kept.append(self.postprocess(in_values, results, rest_values))
                if is_first and self._progress_hook is not None:
                    self._progress_hook(batch)
        return kept

    def _batches(self) -> Any:
        # Chainer's own iterators crash on an empty dataset.
        dataset = getattr(self.iterator, "dataset", None)
        if hasattr(dataset, "__len__") and len(self.iterator.dataset) == 0:
            return ()
        if hasattr(self.iterator, "reset"):
            self.iterator.reset()
            return self.iterator
        return copy.copy(self.iterator)


class _Deaf(chainer.Reporter):  # type: ignore[misc]
    """Keeps what a ``Classifier`` reports here from overwriting training's ``main/loss``."""

    def report(self, values: Any, observer: Any = None) -> None:
        pass


def _arguments_of(function: Any) -> tuple[int | None, set[str] | None]:
    """How many arguments `function` takes by position, and which by name; None means any."""
    while isinstance(function, chainer.Sequential) and len(function):
        function = function[0]
    if isinstance(function, chainer.Link) and type(function).__call__ is chainer.Link.__call__:
        # Chainer's own layers have options after their input, which a label must not fill.
        if type(function).__module__.startswith("chainer.links.connection"):
            return 1, None
        function = getattr(function, "forward", function)
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None, None
    kinds = [parameter.kind for parameter in parameters]
    count = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
    return (
        None if inspect.Parameter.VAR_POSITIONAL in kinds else count,
        None if inspect.Parameter.VAR_KEYWORD in kinds else {p.name for p in parameters},
    )


def _on_host(value: Any) -> Any:
    if isinstance(value, chainer.Variable):
        value = value.array
    if isinstance(value, chainer.get_array_types()):
        return chainer.backend.CpuDevice().send(value)
    if isinstance(value, dict):
        return {key: _on_host(part) for key, part in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(_on_host, value))
    return value
