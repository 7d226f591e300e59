"""Sending what the objective of a rerun has returned, which may be of any type."""

from __future__ import annotations

import contextlib
import io
import pickle
import sys
import types
from typing import Any

import cloudpickle

from optuna_mn._comm import Transport
from optuna_mn._evaluation import pickling


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, *, to_cpu: bool) -> None:
        super().__init__(file)
        self._to_cpu = to_cpu

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (type, types.FunctionType)):
            # The receiver has the script's own classes, which a copy would overwrite.
            with contextlib.suppress(Exception):
                pickle.dumps(value)
                return NotImplemented
        # A parameter hands its data back to this pickler.
        if type(value) is getattr(sys.modules.get("torch"), "Tensor", None):
            devices = {value.device.type: "cpu"} if self._to_cpu else {}
            return pickling.loads, (bytes(pickling.dumps(value, {})), devices)
        return super().reducer_override(value)


def dumps(result: Any, *, to_cpu: bool) -> bytes:
    """Tensors load detached, on the CPU or else on the receiver's own device."""
    file = io.BytesIO()
    try:
        _Pickler(file, to_cpu=to_cpu).dump(result)
    except Exception as error:
        raise TypeError(
            f"`rerun` cannot pass on what the objective returned, a {type(result).__name__}, "
            f"because it cannot be pickled ({error}). Return plain data such as a `state_dict()`, "
            "or save it in `trial.checkpoint_dir` and return the path."
        ) from None
    return file.getvalue()


def share(job: Transport, result: Any) -> Any:
    """Collective: rank 0 keeps its own `result`, and the other ranks get a copy."""
    if job.size == 1:
        return result
    data = job.check_in.from_first("rerun's result", lambda: dumps(result, to_cpu=False))
    results = [result]

    def load() -> None:
        if job.rank != 0:
            results[0] = pickle.loads(data)

    job.check_in.from_all("loading rerun's result", load)
    return results[0]
