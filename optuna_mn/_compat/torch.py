"""The private and recent names of ``torch.distributed``. Importing this refuses an old torch."""

from __future__ import annotations

import contextlib
import datetime
import socket
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from optuna_mn._compat import probing

probing.check_torch(torch.__version__)
RELEASE = probing.release(torch.__version__)

_c10d: Any = dist.distributed_c10d
Constructor = Callable[..., Any]


def _require(*paths: str) -> None:
    probing.require("torch", torch.__version__, "2.6 to 2.13", *paths)


def serving_store(
    host: str, port: int, timeout: datetime.timedelta, listener: socket.socket | None
) -> dist.TCPStore:
    """With `listener`, the store takes that socket over."""
    return dist.TCPStore(
        host,
        listener.getsockname()[1] if listener else port,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        # The script may call `init_process_group` on this address after the search.
        multi_tenant=True,
        master_listen_fd=listener.detach() if listener else None,
        use_libuv=listener is None or RELEASE >= (2, 8),
    )


def connect_again(store: dist.Store, timeout: datetime.timedelta) -> dist.Store:
    """The store below all of `store`'s prefixes, through a connection of its own if it has one.

    ``Store.clone`` would do, but is new in torch 2.8.
    """
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore):
        return dist.TCPStore(store.host, store.port, timeout=timeout)
    return store


def store_of(group: dist.ProcessGroup) -> dist.Store:
    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    _require("torch.distributed.distributed_c10d:_get_process_group_store")
    store: dist.Store = _c10d._get_process_group_store(group)
    return store


def gloo_of(group: dist.ProcessGroup) -> object:
    """The group's own connections, or None if they are not gloo's or cannot be had."""
    if "cpu:gloo" in dist.get_backend_config(group):
        with probing.for_reuse():
            return group._get_backend(torch.device("cpu"))
    return None


def make_safe_to_free(group: object) -> None:
    """Before torch 2.8, freeing a group can hang: it holds the GIL, which gloo's threads may need.

    Freeing its gloo backend releases the GIL, so that is kept until just after the group has gone.
    """
    if RELEASE >= (2, 8) or not isinstance(group, dist.ProcessGroup):
        return
    if (backend := gloo_of(group)) is not None:
        weakref.finalize(group, lambda backend: None, backend).atexit = False


def abort(group: Any) -> None:
    """Cancel NCCL's queued kernels. Before torch 2.7, only the backend has the method."""
    with probing.for_reuse():
        (group if hasattr(group, "abort") else group._get_backend(torch.device("cuda"))).abort()


def operations_begun(group: Any) -> list[int] | None:
    """From any thread: a count for each of the group's backends, if they all keep one."""
    try:
        backends = map(group._get_backend, group._device_types)
        return [backend._get_sequence_number_for_group() for backend in backends]
    except (AttributeError, RuntimeError):
        return None


def registered_groups() -> dict[dist.ProcessGroup, str]:
    """From any thread: this rank's groups, each with its backends, such as "cpu:gloo"."""
    with probing.for_reuse():
        return dict(_c10d._world.pg_backend_config)
    return {}


def held_outside_torch(groups: Callable[[], Iterable[dist.ProcessGroup]]) -> set[str]:
    """The names of the groups to which something other than torch's registry refers.

    They come from a function, so that the caller holds none of them meanwhile.
    """
    world = _c10d._world
    registries = [world.pg_map, world.pg_names, world.pg_group_ranks]
    registries += [world.pg_backend_config, world.pg_to_tag, *world.tags_to_pg.values()]
    # The first object shows how many references the counting itself adds.
    counted: list[Any] = [object(), *groups()]
    overhead, *counts = [sys.getrefcount(group) for group in counted]
    return {
        group.group_name
        for group, count in zip(counted[1:], counts, strict=True)
        if count - overhead > sum(group in registry for registry in registries)
    }


def destroy(group: dist.ProcessGroup) -> None:
    """Destroy the group, and keep its place among torch's names until the default one goes.

    torch derives some names from the number of groups. A name that came up again would find the
    old group's addresses in the store.
    """
    with probing.for_reuse():
        names, name = _c10d._world.pg_names, group.group_name
        dist.destroy_process_group(group)
        names[dist.ProcessGroup(dist.HashStore(), 0, 1)] = name


@contextlib.contextmanager
def wrapping_constructors(wrap: Callable[[Constructor], Constructor]) -> Iterator[None]:
    """Meanwhile, every new group is made through what `wrap` returns."""
    places = [(dist.device_mesh, "split_group"), (dist, "split_group")]
    with contextlib.ExitStack() as undo:
        for module, name in (*places, (_c10d, "_new_group_with_tag")):
            with probing.for_reuse():
                undo.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, wrap(getattr(module, name)))
        yield


def without_subclasses() -> contextlib.AbstractContextManager[object]:
    """Within it, a tensor's ``__torch_function__`` is not called."""
    _require("torch._C:DisableTorchFunctionSubclass")
    return torch._C.DisableTorchFunctionSubclass()
