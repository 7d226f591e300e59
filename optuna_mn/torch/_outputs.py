"""Bringing tensors from all ranks together."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from optuna_mn._comm import transport_for
from optuna_mn._evaluation import gather


class EpochOutputs:
    """Collects the tensors of each validation step, for a metric over the whole set.

    >>> outputs = EpochOutputs()
    >>> for x, y in loader:
    ...     outputs.add(score=model(x), truth=y)
    >>> whole = outputs.gather(comm)
    """

    def __init__(self) -> None:
        self._batches: dict[str, list[Any]] = {}

    def add(self, **tensors: Any) -> None:
        """Local: keep detached CPU copies of tensors, and copies of lists of text.

        A 0-d tensor or a single string counts as a batch of one.
        """
        if self._batches and tensors.keys() != self._batches.keys():
            raise ValueError(
                f"This step gave {sorted(tensors)}, but earlier ones gave {sorted(self._batches)}. "
                "Give the same keys in every step, so that the rows stay aligned."
            )
        copies = {key: _as_batch(value) for key, value in tensors.items()}
        for key, copy in copies.items():
            earlier = next(filter(len, self._batches.get(key, [])), copy)
            if len(copy) and _form(copy) != _form(earlier):
                raise ValueError(
                    f"The samples of {key!r} have the shape {_form(copy)}, but earlier ones had "
                    f"{_form(earlier)}. Pad them to one shape, or pass a list to "
                    "`optuna_mn.gather`."
                )
        for key, copy in copies.items():
            self._batches.setdefault(key, []).append(copy)

    def gather(self, comm: Any, *, indices: str | None = None) -> dict[str, Any]:
        """Return the whole validation set's tensors and lists of text, and start afresh.

        Collective: every rank gets the same tensors.

        Args:
            indices: The key that holds each sample's index. Rows are then in index order, and a
                sampler's padding is dropped. A key with one row for each step, such as a loss,
                stays in rank order.
        """
        whole: dict[str, Any] = gather(
            {key: _joined(batches) for key, batches in self._batches.items()}, comm
        )
        if whole and indices is not None:
            if indices not in whole:
                raise KeyError(
                    f"`indices` must be one of the keys {sorted(whole)}, not {indices!r}."
                )
            order = whole[indices]
            if isinstance(order, list) or order.ndim != 1 or order.is_floating_point():
                raise TypeError(f"{indices!r} must hold one integer for each sample.")
            _, firsts = np.unique(order.numpy(), return_index=True)
            whole = {
                k: _picked(rows, firsts) if len(rows) == len(order) else rows
                for k, rows in whole.items()
            }
        self._batches = {}
        return whole


def distributed_all_gather(
    tensor_list: Sequence[torch.Tensor],
    valid_batch_size: int | None = None,
    out_numpy: bool = False,
    world_size: int | None = None,
    no_barrier: bool = False,
    is_valid: Any = None,
    *,
    comm: Any = None,
) -> list[list[Any]]:
    """For each tensor, the list of every rank's tensor. Shapes may differ between ranks.

    Collective. `no_barrier` is accepted and has no effect: the ranks always meet first.

    Args:
        valid_batch_size: Keep only the first so many ranks.
        out_numpy: Return NumPy arrays.
        world_size: If given, it must be the size of `comm`.
        is_valid: Without `valid_batch_size`, keep only the ranks that passed true.
        comm: By default torch's default process group, or this process alone if there is none.
    """
    keep = valid_batch_size is not None or is_valid is None or bool(is_valid)
    # A clone, because pickling a view would send the whole tensor behind it.
    mine = (keep, [tensor.detach().to("cpu").clone() for tensor in tensor_list])
    if comm is None and not dist.is_initialized():
        shares = [mine]
    else:
        transport = transport_for(dist.group.WORLD if comm is None else comm)
        shares = transport.check_in.from_all("distributed_all_gather", lambda: mine)
    if world_size not in (None, len(shares)):
        raise ValueError(
            f"world_size={world_size}, but the group has {len(shares)} rank(s). Leave it out."
        )
    counts = [len(tensors) for _, tensors in shares]
    if len(set(counts)) > 1:
        raise ValueError(f"The ranks gave {counts} tensors. Give the same number on every rank.")
    if valid_batch_size is not None:
        shares = shares[: max(0, int(valid_batch_size))]
    kept = [tensors for is_kept, tensors in shares if is_kept]
    return [
        [_as_numpy(theirs[i]) if out_numpy else theirs[i].to(own.device) for theirs in kept]
        for i, own in enumerate(tensor_list)
    ]


def _is_text(value: Any) -> bool:
    """Whether it is text, or lists of it, such as several references for each sample."""
    if isinstance(value, list | tuple):
        return any(map(_is_text, value))
    return isinstance(value, str | bytes)


def _as_batch(value: Any) -> torch.Tensor | list[Any]:
    if isinstance(value, np.ndarray) and value.dtype.kind in "OSU":
        value = value.tolist()
    if _is_text(value):
        return [value] if isinstance(value, str | bytes) else deepcopy(list(value))
    copy = torch.as_tensor(value).detach().to("cpu", copy=True)
    return copy if copy.ndim else copy[None]


def _form(batch: Any) -> object:
    return "text" if isinstance(batch, list) else tuple(batch.shape[1:])


def _joined(batches: list[Any]) -> Any:
    # An empty list does not show whether it is one of text.
    filled = list(filter(len, batches)) or batches[:1]
    if isinstance(filled[0], list):
        return [item for batch in filled for item in batch]
    return torch.cat(filled)


def _picked(rows: Any, positions: Any) -> Any:
    return [rows[position] for position in positions] if isinstance(rows, list) else rows[positions]


def _as_numpy(tensor: torch.Tensor) -> Any:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
