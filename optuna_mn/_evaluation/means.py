"""Weighted means over the ranks."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from optuna_mn._comm import transport_for
from optuna_mn._evaluation.arrays import as_float64, is_tensor
from optuna_mn._log import by_rank

Floats = npt.NDArray[np.float64]


def mean(value: Any, comm: Any, *, weight: Any = 1) -> Any:
    """The weighted mean over the ranks of a number, an array, or a dict of them.

    Collective: every rank gets the same bits, in double precision, or the same error. A rank of
    weight 0 is ignored, whatever its value.

    >>> accuracy = mean(correct / len(part) if part else None, comm, weight=len(part))
    """
    transport = transport_for(comm)

    def share() -> tuple[float, Any]:
        number = _weights(weight, "`weight`")
        if number.size != 1:
            raise TypeError("`weight` must be one number. For per-class weights, use AverageMeter.")
        return number.item(), _in_double(value) if number else None

    shares = transport.check_in.from_all("mean", share)
    counted = {transport.first_rank + rank: pair for rank, pair in enumerate(shares) if pair[0]}
    if not counted:
        raise ValueError(
            "`mean` has nothing to average: the weight is 0 on every rank. Is the dataset empty?"
        )
    weights = [number for number, _ in counted.values()]
    return _average({rank: part for rank, (_, part) in counted.items()}, weights)


def _weights(value: Any, what: str) -> Floats:
    weights = as_float64(value, what)
    if not np.all(np.isfinite(weights) & (weights >= 0)):
        raise ValueError(f"{what} must be finite and 0 or more, not {value!r}.")
    return weights


def _in_double(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _in_double(part) for key, part in value.items()}
    return as_float64(value, "A value to average"), is_tensor(value)


def _average(parts: dict[int, Any], weights: list[float]) -> Any:
    first = next(iter(parts.values()))
    _check_alike("`mean`", {rank: _outline(part) for rank, part in parts.items()})
    if isinstance(first, dict):
        return {
            key: _average({rank: part[key] for rank, part in parts.items()}, weights)
            for key in first
        }
    # Every rank adds in the same order. An allreduce promises no such thing.
    with np.errstate(invalid="ignore"):
        terms = [array * weight for (array, _), weight in zip(parts.values(), weights, strict=True)]
        result = sum(terms[1:], terms[0]) / sum(weights)
    # Ranks that agree already get their value back, without rounding.
    agreed = np.all([array == first[0] for array, _ in parts.values()], axis=0)
    result = np.where(agreed, first[0], result)
    return sys.modules["torch"].from_numpy(result) if first[1] and result.ndim else _plain(result)


def _outline(part: Any) -> str:
    return f"keys {sorted(map(repr, part))}" if isinstance(part, dict) else f"shape {part[0].shape}"


def _check_alike(who: str, outlines: dict[int, str]) -> None:
    if len(set(outlines.values())) > 1:
        raise ValueError(
            f"{who} cannot average values that differ in form.\n{by_rank(outlines.items())}\n"
            "Give the same keys and shapes on every rank."
        )


def _plain(array: Any) -> Any:
    return array if np.ndim(array) else float(array)


def _ratio(total: Any, count: Any) -> Any:
    return _plain(np.divide(total, count, out=np.zeros(np.shape(total)), where=count > 0))


class AverageMeter:
    """A running weighted mean of a number or of a per-class array.

    Attributes:
        val: The last value.
        sum: The sum of each value times its count.
        count: The sum of the counts.
        avg: This rank's mean, which is 0 where nothing was counted.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.val: Any = 0.0
        self.sum: Any = 0.0
        self.count: Any = 0.0
        self.avg: Any = 0.0

    def update(self, val: Any, n: Any = 1) -> None:
        """Local: add `val`, a mean over `n` samples. Where `n` is 0, `val` may be NaN."""
        values, counts = as_float64(val, "`val`"), _weights(n, "`n`")
        total = self.sum + np.where(counts > 0, values, 0.0) * counts
        self.val, self.sum, self.count = _plain(values), _plain(total), _plain(self.count + counts)
        self.avg = _ratio(self.sum, self.count)

    def global_avg(self, comm: Any) -> Any:
        """The mean of all ranks' updates.

        Collective: every rank gets the same bits, or the same error.
        """
        transport = transport_for(comm)
        shares = transport.check_in.from_all("global_avg", lambda: (self.sum, self.count))
        counted = {
            transport.first_rank + rank: pair for rank, pair in enumerate(shares) if np.any(pair[1])
        }
        if not counted:
            raise ValueError(
                "`global_avg` has nothing to average: no rank has counted a sample. "
                "Is the dataset empty?"
            )
        shapes = {rank: f"shape {np.shape(total)}" for rank, (total, _) in counted.items()}
        _check_alike("`global_avg`", shapes)
        totals, counts = zip(*counted.values(), strict=True)
        return _ratio(sum(totals), sum(counts))
