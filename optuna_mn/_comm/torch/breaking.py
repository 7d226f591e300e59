"""Making the unfinished operations of process groups fail, so that nothing waits for them."""

from __future__ import annotations

import contextlib
import datetime
import functools
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
import torch.distributed as dist

from optuna_mn._compat import torch as torch_internals

Groups = Mapping[dist.ProcessGroup, str]
"""Process groups, each with its backends, such as "cpu:gloo,cuda:nccl"."""

_UNUSED_TAG = 0x6F6D6E


def registered(except_names: Collection[str] = ()) -> Groups:
    """From any thread: the groups that torch knows on this rank."""
    groups = torch_internals.registered_groups()
    return {group: kind for group, kind in groups.items() if group.group_name not in except_names}


def disconnect(groups: Groups) -> None:
    """Fail every gloo operation of `groups`, on this rank and on its peers."""
    # Destroying a group frees nobody while a DDP model refers to it. A receive that times out
    # makes gloo close the connection, which fails every operation on both of its ends.
    group: Any
    for group, backends in groups.items():
        peers = set(range(group.size())) - {group.rank()} if "cpu:gloo" in backends else ()
        for peer in peers:
            with contextlib.suppress(RuntimeError):
                receive = group.recv([torch.zeros(1, device="cpu")], peer, _UNUSED_TAG)
                receive.wait(datetime.timedelta(milliseconds=1))


def aborts(groups: Groups) -> list[Callable[[], None]]:
    """The calls that cancel NCCL's queued kernels. Each can block, for as long as a peer likes."""
    of_nccl = (group for group, backends in groups.items() if "nccl" in backends)
    return [functools.partial(torch_internals.abort, group) for group in of_nccl]


def fail_everything(groups: Groups) -> None:
    """Collective: let `groups` be destroyed, which otherwise waits for their operations.

    NCCL is aborted only here, when every rank has left the objective. A rank that an abort set
    free would train on with corrupt tensors, and could save them as a checkpoint.
    """
    disconnect(groups)
    # All at once, since one communicator's abort can wait for another's kernels.
    for thread in [in_background(abort) for abort in aborts(groups)]:
        thread.join()


def in_background(action: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=action, name="optuna_mn-breaking", daemon=True)
    thread.start()
    return thread
