"""Tensors and GPU arrays as NumPy arrays, without importing their frameworks."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import numpy.typing as npt

from optuna_mn._comm import is_a


def is_tensor(value: object) -> bool:
    return is_a(value, "torch", "Tensor")


def unwrap(value: Any) -> Any:
    """The data of a Chainer variable, or of a CuPy or JAX array, on the host; else `value`."""
    if is_a(value, "chainer", "Variable"):
        value = value.array
    if is_a(value, "cupy", "ndarray"):
        value = value.get()
    if is_a(value, "jax", "Array"):
        value = np.asarray(value)
    return value


def tensor_bytes(contiguous: Any) -> npt.NDArray[np.uint8]:
    """A CPU tensor's memory. By way of bytes, since NumPy lacks types such as bfloat16."""
    flat = contiguous.as_strided((contiguous.numel(),), (1,))
    view: npt.NDArray[np.uint8] = flat.view(sys.modules["torch"].uint8).numpy()
    return view


def holds_reals(dtype: Any) -> bool:
    """Also true of the types that JAX adds to NumPy, such as bfloat16."""
    return bool(np.can_cast(dtype, np.float64, "same_kind"))


def as_float64(value: Any, what: str) -> npt.NDArray[np.float64]:
    value = value.detach().cpu().double().numpy() if is_tensor(value) else unwrap(value)
    try:
        array = np.asarray(value)
        if holds_reals(array.dtype) or (array.dtype == object and None not in array):
            return array.astype(np.float64)
    except (TypeError, ValueError):
        pass
    raise TypeError(f"{what} must be a real number or an array of them, not {value!r:.80}.")
