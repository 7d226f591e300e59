"""Joining every rank's per-sample results."""

from __future__ import annotations

import dataclasses
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from optuna_mn._comm import Transport, transport_for
from optuna_mn._comm.transport import Bytes, cut
from optuna_mn._evaluation import pickling
from optuna_mn._evaluation.arrays import holds_reals, is_tensor, tensor_bytes, unwrap
from optuna_mn._log import by_rank

Path = tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Column:
    """Describes one rank's list, array or tensor."""

    kind: str
    length: int
    trailing: tuple[int, ...] = ()
    dtype: Any = None
    nbytes: int = 0
    signature: bytes | None = None
    """Only a pickled column has one. It is empty where the transport signs nothing."""

    def __str__(self) -> str:
        if self.kind == "list":
            return f"list of {self.length}"
        return f"{self.kind} of shape {(self.length, *self.trailing)}, {self.dtype}"


@dataclasses.dataclass(frozen=True)
class Pickled:
    """This rank's part of a list or of an array of objects."""

    data: Bytes
    devices: dict[str, Any]


def gather(values: Any, comm: Any, *, indices: Any = None) -> Any:
    """Join every rank's per-sample results, in rank order.

    Collective: every rank gets the whole, as the same kind, or the same error. CuPy and JAX
    arrays come back as NumPy's.

    Args:
        values: A list, array or tensor with one item for each sample, or a dict or tuple of them.
            Items of a list may be anything that can be pickled. A rank with no samples may pass
            an empty list or dict.
        indices: Each sample's index in the dataset. The result is then in index order, with
            every index once, which drops a sampler's padding.

    >>> scores = gather({"truth": labels, "score": model(images)}, comm)
    """
    transport = transport_for(comm)
    mine: dict[Path, Any] = {}

    def describe() -> dict[str, Any]:
        layout = {"values": _take_apart(transport, values, ("values",), mine)}
        if indices is not None:
            lengths = {column.length for column in _columns(layout["values"])}
            layout["indices"] = _take_apart(
                transport, _as_indices(indices, lengths), ("indices",), mine
            )
        return layout

    layouts = transport.check_in.from_all("gather", describe)
    whole = _join(transport, dict(enumerate(layouts)), (), mine)
    if "indices" not in whole:
        return whole["values"]
    _, firsts = np.unique(whole["indices"], return_index=True)
    return _select(whole["values"], firsts)


def _as_indices(indices: Any, lengths: set[int]) -> npt.NDArray[np.int64]:
    indices = indices.cpu().numpy() if is_tensor(indices) else unwrap(indices)
    array = np.asarray(indices if isinstance(indices, np.ndarray) else list(map(unwrap, indices)))
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError("`indices` must be a flat sequence of integers, one for each sample.")
    if (lengths or {0}) != {len(array)}:
        raise ValueError(
            f"There are {len(array)} indices for values of length {sorted(lengths or {0})}. "
            "Give one index for each sample."
        )
    return array.astype(np.int64)


def _take_apart(transport: Transport, value: Any, path: Path, mine: dict[Path, Any]) -> Any:
    """The layout of `value`: its dicts and tuples, around a `Column` for each part."""
    if isinstance(value, Mapping):
        return {
            key: _take_apart(transport, part, (*path, key), mine) for key, part in value.items()
        }
    if isinstance(value, tuple):
        return _like(
            value, [_take_apart(transport, part, (*path, i), mine) for i, part in enumerate(value)]
        )
    value = unwrap(value)
    if isinstance(value, Sequence) and not isinstance(value, (str, bytes)):
        mine[path] = _pickled(list(value), path)
        return _describing(transport, Column("list", len(value)), mine[path])
    if not (is_tensor(value) or isinstance(value, np.ndarray)) or value.ndim == 0:
        raise TypeError(
            f"`gather` joins lists, arrays or tensors with one item for each sample, but "
            f"{_name(path)} is {value!r:.60}. Put a single value in a list, or use `mean`."
        )
    kind = "tensor" if is_tensor(value) else "array"
    column = Column(kind, len(value), tuple(value.shape[1:]), value.dtype)
    if kind == "array" and value.dtype.hasobject:
        mine[path] = _pickled(value, path)
        return _describing(transport, column, mine[path])
    mine[path] = value
    return column


def _describing(transport: Transport, column: Column, pickled: Pickled) -> Column:
    signature = transport.signature(pickled.data.data)
    return dataclasses.replace(column, nbytes=len(pickled.data), signature=signature)


def _pickled(value: Any, path: Path) -> Pickled:
    devices: dict[str, Any] = {}
    try:
        return Pickled(np.frombuffer(pickling.dumps(value, devices), np.uint8), devices)
    except Exception as error:
        raise TypeError(
            f"`gather` cannot send {_name(path)}: {error}. Use plain data, arrays or tensors."
        ) from None


def _like(model: tuple[Any, ...], parts: list[Any]) -> tuple[Any, ...]:
    return type(model)(*parts) if hasattr(model, "_fields") else tuple(parts)


def _parts(layout: Any) -> dict[Any, Any]:
    return layout if isinstance(layout, dict) else dict(enumerate(layout))


def _columns(layout: Any) -> list[Column]:
    if isinstance(layout, Column):
        return [layout]
    return [column for part in _parts(layout).values() for column in _columns(part)]


def _name(path: Path) -> str:
    return f"`{path[0]}{''.join(f'[{key!r}]' for key in path[1:])}`" if path else "the arguments"


def _join(transport: Transport, layouts: dict[int, Any], path: Path, mine: dict[Path, Any]) -> Any:
    # A rank with no samples cannot know the keys, shapes or types, so it has no say in them.
    filled = {rank: at for rank, at in layouts.items() if any(c.length for c in _columns(at))}
    first = next(iter(filled.values())) if filled else max(layouts.values(), key=_detail)
    if len({_outline(layout) for layout in filled.values()}) > 1:
        sides = by_rank((transport.first_rank + rank, _show(at)) for rank, at in filled.items())
        raise ValueError(
            f"`gather` cannot join {_name(path)}, because the ranks' parts differ.\n{sides}\n"
            "Give the same kinds, keys and trailing shapes on every rank. Items of different "
            "shapes go in a list."
        )
    if isinstance(first, Column):
        return _join_columns(transport, first, filled, mine.get(path))
    joined = {
        key: _join(
            transport,
            {rank: _parts(layout)[key] for rank, layout in (filled or {0: first}).items()},
            (*path, key),
            mine,
        )
        for key in _parts(first)
    }
    return joined if isinstance(first, dict) else _like(first, list(joined.values()))


def _detail(layout: Any) -> tuple[int, int]:
    return len(_columns(layout)), sum(column.kind != "list" for column in _columns(layout))


def _outline(layout: Any) -> object:
    if isinstance(layout, Column):
        is_number = layout.kind != "array" or layout.dtype.kind == "c" or holds_reals(layout.dtype)
        family = "number" if is_number else layout.dtype.names or layout.dtype.kind
        return layout.kind, layout.trailing, family
    return isinstance(layout, dict), frozenset(_parts(layout))


def _show(layout: Any) -> str:
    if isinstance(layout, dict):
        return f"dict with the keys {list(layout)}"
    return str(layout) if isinstance(layout, Column) else f"tuple of {len(layout)}"


def _join_columns(transport: Transport, first: Column, filled: dict[int, Column], own: Any) -> Any:
    columns = [filled.get(rank, Column(first.kind, 0)) for rank in range(transport.size)]
    has_part = transport.rank in filled
    if first.signature is not None:
        sizes = [column.nbytes for column in columns]
        whole = np.empty(sum(sizes), np.uint8)
        _exchange(transport, own.data if has_part else None, whole, sizes)
        devices = own.devices if has_part else {}
        parts = []
        for column, data in zip(columns, cut(whole, sizes), strict=True):
            if column.signature is not None:
                transport.verify(data.data, column.signature)
                parts.append(pickling.loads(data.data, devices))
        if first.kind == "array":
            return np.concatenate(parts or [np.empty((0, *first.trailing), first.dtype)])
        return [item for part in parts for item in part]

    shape = (sum(column.length for column in columns), *first.trailing)
    dtype = first.dtype
    if first.kind == "array":
        dtype = np.result_type(dtype, *(column.dtype for column in filled.values()))
        result: Any = np.empty(shape, dtype)
        part = np.ascontiguousarray(own, dtype) if has_part else None
    else:
        torch = sys.modules["torch"]
        for column in filled.values():
            dtype = torch.promote_types(dtype, column.dtype)
        result = torch.empty(shape, dtype=dtype, device="cpu")
        part = own.detach().to("cpu", dtype).resolve_conj().contiguous() if has_part else None
    row = math.prod(first.trailing) * dtype.itemsize
    if shape[0] * row:
        sizes = [column.length * row for column in columns]
        _exchange(transport, None if part is None else _bytes(part), _bytes(result), sizes)
    return result.to(own.device) if is_tensor(own) and is_tensor(result) else result


def _bytes(contiguous: Any) -> Bytes:
    if is_tensor(contiguous):
        return tensor_bytes(contiguous)
    view: Bytes = contiguous.reshape(-1).view(np.uint8)
    return view


def _exchange(transport: Transport, part: Bytes | None, whole: Bytes, sizes: list[int]) -> None:
    # Another check-in, since a rank may have run out of memory while preparing.
    sent = whole[:0].copy() if part is None else part
    transport.check_in.run("gather (data)", lambda: transport.allgather_into(sent, whole, sizes))


def _select(whole: Any, rows: npt.NDArray[np.intp]) -> Any:
    if isinstance(whole, dict):
        return {key: _select(part, rows) for key, part in whole.items()}
    if isinstance(whole, tuple):
        return _like(whole, [_select(part, rows) for part in whole])
    return [whole[row] for row in rows] if isinstance(whole, list) else whole[rows]
