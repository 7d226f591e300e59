"""DTensor's caches, which keep meshes alive and answer for an equal mesh with the old groups."""

from __future__ import annotations

import functools
import sys

import torch

from optuna_mn._compat.probing import for_reuse
from optuna_mn._compat.torch import RELEASE

_PACKAGE = "torch.distributed.tensor"
_CACHE = type(functools.cache(len))


def clear_caches() -> None:
    if _PACKAGE not in sys.modules:
        return
    for name, module in list(sys.modules.items()):
        if name.startswith(_PACKAGE):
            classes = [value for value in vars(module).values() if isinstance(value, type)]
            for owner in (module, *classes):
                _clear_cached_functions(owner)
    getattr(sys.modules.get(f"{_PACKAGE}._redistribute"), "_planner_cache", {}).clear()
    _clear_this_threads()
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        # The backward pass runs on a thread for each GPU, and only a hook gets there.
        with torch.inference_mode(False), torch.enable_grad():
            leaf = torch.zeros((), device="cuda", requires_grad=True)
            leaf.register_hook(lambda _: _clear_this_threads())  # type: ignore[no-untyped-call]
            (leaf + 1).backward()  # type: ignore[no-untyped-call]


def _clear_cached_functions(owner: object) -> None:
    for value in vars(owner).values():
        function = value.__func__ if isinstance(value, staticmethod) else value
        if isinstance(function, _CACHE):
            function.cache_clear()


@for_reuse()
def _clear_this_threads() -> None:
    if RELEASE > (2, 10):
        from torch.distributed.tensor.debug import _clear_sharding_prop_cache

        _clear_sharding_prop_cache()  # type: ignore[no-untyped-call]
        return
    propagator = sys.modules[_PACKAGE].DTensor._op_dispatcher.sharding_propagator
    propagator.propagate_op_sharding.cache.cache_clear()
    if RELEASE == (2, 10):
        torch._C._clear_DTensor_sharding_propagator_cache()


def forget_meshes() -> None:
    """After all groups are destroyed. An older torch has tables of all slices and flattenings."""
    tables = getattr(sys.modules.get("torch.distributed.device_mesh"), "_mesh_resources", None)
    for name in ("child_to_root_mapping", "root_to_flatten_mapping", "flatten_name_to_root_dims"):
        getattr(tables, name, {}).clear()
