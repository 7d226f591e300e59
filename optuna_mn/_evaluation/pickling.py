"""Pickling items that may hold tensors.

torch's own pickle of a view carries the whole tensor behind it, and a GPU tensor comes back on the
sender's device, which belongs to another rank.
"""

from __future__ import annotations

import functools
import io
import pickle
import sys
from collections.abc import Mapping
from typing import Any

from optuna_mn._evaluation.arrays import is_tensor, tensor_bytes


def dumps(items: Any, devices: dict[str, Any]) -> memoryview:
    """Pickle `items`, and note in `devices` the device that their tensors use, by its type."""
    buffer = io.BytesIO()
    _Pickler(buffer, devices).dump(items)
    return buffer.getbuffer()


def loads(data: memoryview, devices: Mapping[str, Any]) -> Any:
    """Tensors go to this rank's own device of their type: that in `devices`, or the current one."""
    return _Unpickler(io.BytesIO(data), devices).load()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, devices: dict[str, Any]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._devices = devices

    def reducer_override(self, value: Any) -> Any:
        # A parameter hands its data back to this pickler.
        if not is_tensor(value) or type(value) is sys.modules["torch"].nn.Parameter:
            return NotImplemented
        torch, kind = sys.modules["torch"], value.device.type
        self._devices.setdefault(kind, value.device)
        is_dense = value.layout == torch.strided and not (value.is_quantized or value.is_nested)
        if type(value) is not torch.Tensor or not is_dense:
            return _restore, (kind, pickle.dumps(value.detach().to("cpu", copy=True)))
        data = tensor_bytes(value.detach().cpu().resolve_conj().resolve_neg().contiguous())
        return _restore, (kind, bytearray(data), value.dtype, tuple(value.shape))


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, devices: Mapping[str, Any]) -> None:
        super().__init__(file)
        self._devices = devices

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return functools.partial(_restore, devices=self._devices) if found is _restore else found


def _restore(
    kind: str, data: Any, dtype: Any = None, shape: Any = (), *, devices: Mapping[str, Any]
) -> Any:
    import torch

    if dtype is None:
        tensor = pickle.loads(data)
    else:
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        tensor_bytes(tensor)[:] = memoryview(data)
    return tensor.to(devices.get(kind, kind))
