"""The process groups that an objective makes, with `new_group` or a device mesh.

torch keeps every group, with its threads and sockets, until it is destroyed.
"""

from __future__ import annotations

import contextlib
import gc
import inspect
import json
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch.distributed import device_mesh

from optuna_mn._comm.torch import breaking
from optuna_mn._comm.transport import Transport
from optuna_mn._compat import dtensor, probing
from optuna_mn._compat import torch as torch_internals

# A script may keep a group or two for good. If this many trials do so, groups are piling up.
_TRIALS_THAT_SHOW_A_LEAK = 3


class ObjectiveGroups:
    """The groups that have been made since this object was."""

    def __init__(self, ranks: Transport) -> None:
        self._ranks = ranks
        self._older = {group.group_name for group in breaking.registered()}
        self._all_made_one = False
        self._trials_that_left_more = 0

    def alive(self) -> breaking.Groups:
        """From any thread."""
        groups = breaking.registered(self._older)
        return {group: kind for group, kind in groups.items() if group is not dist.group.WORLD}

    @contextlib.contextmanager
    def in_trial(self) -> Iterator[None]:
        """Collective: guard the making of groups, and afterwards free those that nobody holds."""
        before = self._names()
        with torch_internals.wrapping_constructors(self._checking_in):
            yield
        if self._all_made_one or self._names() - before:
            with probing.for_reuse():
                self._free_unused()
            self._trials_that_left_more += len(self._names()) > len(before)
            if self._trials_that_left_more == _TRIALS_THAT_SHOW_A_LEAK:
                probing.note_obstacle(
                    "Process groups pile up, as those of a device mesh do before torch 2.13."
                )

    def destroy_all(self) -> None:
        """Collective, after `breaking.fail_everything`."""
        self._destroy(self._names())
        self._all_made_one = False

    def start_afresh(self) -> None:
        """Call this when the default group has been replaced, which destroys all others."""
        self._older.clear()
        self._all_made_one = False

    def _checking_in(self, construct: Callable[..., Any]) -> Callable[..., Any]:
        """A rank that waits to connect to a failed one cannot be freed, so it must never begin."""
        trials_thread = threading.current_thread()

        def guarded(*args: Any, **kwargs: Any) -> Any:
            def make() -> Any:
                torch_internals.make_safe_to_free(group := construct(*args, **kwargs))
                return group

            check_in = self._ranks.check_in
            arguments = inspect.signature(construct).bind(*args, **kwargs).arguments
            may_meet = check_in.in_optimize and threading.current_thread() is trials_thread
            if not (may_meet and self._is_called_by_all(arguments)):
                return make()

            def begin() -> Any:
                self._all_made_one = True
                return make()

            group = check_in.run("new_group", begin)
            # A rank that broke the new group at once would strand those still connecting to it.
            return check_in.run("new_group (connected)", lambda: group)

        return guarded

    def _is_called_by_all(self, arguments: dict[str, Any]) -> bool:
        """Whether torch requires every rank of the trial to make a call with these arguments."""
        callers = dist.get_world_size(arguments.get("parent_pg"))
        if arguments.get("use_local_synchronization") and arguments.get("ranks") is not None:
            callers = len(arguments["ranks"])
        return callers == self._ranks.size == dist.get_world_size()

    def _names(self) -> set[str]:
        return {group.group_name for group in self.alive()}

    def _free_unused(self) -> None:
        dtensor.clear_caches()
        if self._held():
            gc.collect()
        held = self._held()
        if self._all_made_one:
            shares = self._ranks.allgather(json.dumps(sorted(held)).encode())
            held = {name for share in shares for name in json.loads(share)}
        else:
            # Not every rank is here to agree, and NCCL would wait for a rank that keeps its group.
            held |= {group.group_name for group, kind in self.alive().items() if "nccl" in kind}
        self._all_made_one = False
        self._destroy(self._names() - held)

    def _held(self) -> set[str]:
        """The groups to which something other than torch's registry refers."""
        held = torch_internals.held_outside_torch(self.alive)
        # A mesh may know its groups only by name.
        for mesh in gc.get_referrers(device_mesh.DeviceMesh):
            for dimension in range(mesh.ndim) if type(mesh) is device_mesh.DeviceMesh else ():
                # Its groups may have been destroyed, or never made.
                with contextlib.suppress(RuntimeError, ValueError, AssertionError, LookupError):
                    held.add(mesh.get_group(dimension).group_name)
        return held

    def _destroy(self, names: set[str]) -> None:
        # In one order on all ranks, since destroying an NCCL group waits for its other members.
        for group in sorted(self.alive(), key=lambda group: group.group_name):
            if group.group_name in names:
                torch_internals.destroy(group)
