"""Tensors and GPU arrays as NumPy arrays, without importing their frameworks."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from optuna_mn._transport import is_a


def is_tensor(value: object) -> bool:
    return is_a(value, "torch", "Tensor")


def unwrap(value: Any) -> Any:
    """A Chainer variable's or a CuPy array's data on the host; anything else as it is."""
    if is_a(value, "chainer", "Variable"):
        value = value.array
    if is_a(value, "cupy", "ndarray"):
        value = value.get()
    return value


def as_float64(value: Any, what: str) -> npt.NDArray[np.float64]:
    value = value.detach().cpu().double().numpy() if is_tensor(value) else unwrap(value)
    try:
        array = np.asarray(value)
        if array.dtype.kind in "biuf" or (array.dtype == object and None not in array):
            return array.astype(np.float64)
    except (TypeError, ValueError):
        pass
    raise TypeError(f"{what} must be a real number or an array of them, not {value!r:.80}.")
