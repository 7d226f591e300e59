"""Dividing a dataset among the ranks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from optuna_mn._comm import rank_and_size


class Shard(Sequence[Any]):
    """A lazy view of consecutive samples. It takes integers, slices and lists of indices."""

    def __init__(self, data: Any, indices: range) -> None:
        self._data = data
        self._indices = indices

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[Any]:
        # Not by counting up to an IndexError, which a faulty sample could raise too.
        return map(self._data.__getitem__, self._indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self._data[position] for position in self._indices[index]]
        if isinstance(index, list) or np.ndim(index):
            return [self._data[self._indices[position]] for position in index]
        return self._data[self._indices[index]]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if isinstance(self._data, np.ndarray):
            # An empty shard keeps its trailing shape and its type.
            part = np.asarray(self._data[self._indices.start : self._indices.stop], dtype)
            return part.copy() if copy else part
        return np.array(list(self), dtype)

    def __repr__(self) -> str:
        start, stop = self._indices.start, self._indices.stop
        return f"<shard [{start}:{stop}] of a {type(self._data).__name__}>"


def shard(data: Any, comm: Any) -> Sequence[Any]:
    """This rank's contiguous part of a sequence or map-style dataset, as a lazy view.

    Local. There is no padding: sizes differ by one at most, and may be zero.

    >>> list(shard(range(5), comm))  # on 2 ranks: [0, 1, 2] and [3, 4]
    """
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")) or isinstance(data, dict):
        raise TypeError(
            "`shard` needs a sequence or a map-style dataset, with `len` and integer indices, "
            f"not {type(data).__name__}. Make a list of the samples first."
        )
    rank, size = rank_and_size(comm)
    each, extra = divmod(len(data), size)
    start = rank * each + min(rank, extra)
    # On a pandas object, plain indexing goes by label or by column.
    return Shard(getattr(data, "iloc", data), range(start, start + each + (rank < extra)))
