"""The process groups that objectives train on: the default group of `world`, or the user's own."""

from __future__ import annotations

import contextlib
import functools
import re
import threading
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch.distributed as dist

from optuna_mn._comm.environment import ExportingComm
from optuna_mn._comm.torch import breaking, trainer_hook
from optuna_mn._comm.torch.groups import World, owner_of, transports
from optuna_mn._comm.torch.objective_groups import ObjectiveGroups
from optuna_mn._comm.torch.transport import TorchTransport
from optuna_mn._comm.transport import Transport
from optuna_mn._comm.trial_comm import TrialComm
from optuna_mn._compat import accelerate, dtensor
from optuna_mn._compat import torch as torch_internals
from optuna_mn._placement import Placement

_COLLECTIVE_MODULES = ("torch.distributed", "torch.autograd", "torch.nn.parallel")

_subgroups: weakref.WeakKeyDictionary[Transport, dist.ProcessGroup] = weakref.WeakKeyDictionary()


class _TorchComm(ExportingComm):
    """Trials on a group of the user's. A failure breaks only the groups that the objective made."""

    def __init__(self, comm: object, group: TorchTransport, *, is_whole_job: bool) -> None:
        super().__init__(comm, group, is_whole_job=is_whole_job)
        trainer_hook.correct_every_trainer()
        self._made = ObjectiveGroups(group)
        self._is_rebuilding = False
        self._freeing: list[threading.Thread] = []

    @contextlib.contextmanager
    def in_trial(self, placement: Placement) -> Iterator[None]:
        # Accelerate lets go of the trial's mesh before the groups are looked at.
        with (
            super().in_trial(placement),
            self._made.in_trial(),
            accelerate.for_one_trial(),
        ):
            yield

    def free_peers(self) -> None:
        # In this order, since a rebuild may begin at any moment, and its groups must be spared.
        groups = self._breakable()
        if not self._is_rebuilding:
            disconnect = functools.partial(breaking.disconnect, groups)
            self._freeing.append(breaking.in_background(disconnect))

    def is_secondary(self, error: BaseException) -> bool:
        signs = ("gloo", "pair closure", "connection closed by peer")
        # The group's own timeout is a cause. The one that `breaking` provokes lasts 1 ms.
        if isinstance(error, RuntimeError) and re.search(r"Timed out waiting \d\d+ms", str(error)):
            return False
        return any(
            isinstance(link, RuntimeError) and any(sign in str(link).lower() for sign in signs)
            for link in (error, error.__cause__, error.__context__)
        )

    def rebuild(self) -> None:
        self._is_rebuilding = True
        while self._freeing:
            self._freeing.pop().join()
        breaking.fail_everything(self._breakable())
        self._replace_broken()
        super().rebuild()
        self._is_rebuilding = False

    def _breakable(self) -> breaking.Groups:
        return self._made.alive()

    def _replace_broken(self) -> None:
        self._made.destroy_all()
        dtensor.clear_caches()


class _DefaultGroupComm(_TorchComm):
    """Trials on the default group of `world`, which a failure breaks along with all others."""

    def __init__(self, owner: World, group: TorchTransport) -> None:
        self._owner = owner
        self._group = group
        if group is not owner.job or group.reduce_max((self.needs_rebuild,))[0]:
            owner.make_default(group)
        super().__init__(None, group, is_whole_job=group is owner.job)

    @property
    def comm(self) -> Any:
        return dist.group.WORLD

    @property
    def needs_rebuild(self) -> bool:
        return dist.group.WORLD is None or dist.group.WORLD not in transports

    def operations_begun(self) -> int | None:
        if self._is_rebuilding or self._owner.backend != "gloo":
            return None
        counts = torch_internals.operations_begun(dist.group.WORLD)
        return max(counts) if counts else None

    def is_in_collective(self, innermost: FrameType) -> bool:
        module = innermost.f_globals.get("__name__", "")
        is_point_to_point = innermost.f_code.co_name in ("send", "recv")
        return module.startswith(_COLLECTIVE_MODULES) and not is_point_to_point

    def close(self) -> None:
        if self._group is not self._owner.job:
            self._owner.make_default(self._owner.job)

    def _breakable(self) -> breaking.Groups:
        return breaking.registered()

    def _replace_broken(self) -> None:
        self._owner.make_default(self._group)
        self._made.start_afresh()


def trial_comm_for(comm: World | dist.ProcessGroup, job: Transport, group: Transport) -> TrialComm:
    assert isinstance(group, TorchTransport)
    if owner := owner_of(job):
        return _DefaultGroupComm(owner, group)
    assert isinstance(comm, dist.ProcessGroup)
    if group is job:
        return _TorchComm(comm, group, is_whole_job=True)
    if group not in _subgroups:
        ranks = dist.get_process_group_ranks(comm)[group.first_rank :][: group.size]
        _subgroups[group] = dist.new_group(
            ranks, backend=dist.get_backend(comm), use_local_synchronization=True
        )
        transports[_subgroups[group]] = group
    return _TorchComm(_subgroups[group], group, is_whole_job=False)
