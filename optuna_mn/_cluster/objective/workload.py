"""The driver's side of workers that run an objective: loading them, and giving them trials."""

from __future__ import annotations

import dataclasses
import os
import sys
import uuid
import weakref

from optuna_mn._cluster.driver.attempt import Assignment
from optuna_mn._cluster.driver.group import WorkerGroup
from optuna_mn._cluster.host import entry, gpus
from optuna_mn._cluster.objective import preloading
from optuna_mn._cluster.objective.attempt import ObjectiveAttempt
from optuna_mn._cluster.objective.copies import CopiesCheck
from optuna_mn._cluster.sites import environment
from optuna_mn._cluster.sites.environment import Role
from optuna_mn._cluster.wire import messages, protocol, tcp
from optuna_mn._comm import signing
from optuna_mn._options import Limits
from optuna_mn._ranks.rank_loop import Announcement
from optuna_mn._ranks.snapshot import Publisher
from optuna_mn._search.code.files import Parts
from optuna_mn._search.trials.store import TrialStore

_TIME_TO_EXIT = 10.0


@dataclasses.dataclass(frozen=True)
class _Prepared:
    publisher: Publisher
    """It knows what the group's snapshots of the study lack."""
    has_gpus: bool
    modules: Parts = dataclasses.field(default_factory=dict)
    """The user's modules, as the group's ranks have imported them."""


class ObjectiveWorkload:
    role = Role.RANK

    def __init__(
        self,
        load: protocol.Load,
        store: TrialStore,
        limits: Limits,
        *,
        has_default_size: bool = False,
    ) -> None:
        self._copies = CopiesCheck(is_due=has_default_size)
        self.logs = load.logs
        self.preload = preloading.of_this_script()
        self._load = tcp.encode(load)
        self._store = store
        self._limits = limits
        self._prepared = weakref.WeakKeyDictionary[WorkerGroup, _Prepared]()

    def prepare(self, group: WorkerGroup, envs: list[dict[str, str]]) -> None:
        argv, name = [sys.executable, entry.__file__, "worker"], uuid.uuid4().hex[:8]
        ours = environment.import_path() | {signing.SECRET_VARIABLE: signing.new_secret()}
        starts = [
            messages.Start(argv, env | ours, os.getcwd(), self.logs.of_start(name, rank), True)
            for rank, env in enumerate(envs)
        ]
        group.start_ranks(starts)
        for rank in group.ranks:
            assert rank.link is not None
            rank.link.send_encoded(self._load)
        has_gpus = any(found.names for found in map(gpus.listed_in, envs) if found)
        self._prepared[group] = _Prepared(Publisher(self._store.study), has_gpus)

    def begin(self, assignment: Assignment) -> ObjectiveAttempt:
        group, spec = assignment.group, assignment.running.spec
        prepared = self._prepared[group]

        def on_import(modules: Parts) -> None:
            prepared.modules.update(modules)
            assignment.record_code(prepared.modules)

        on_import({})
        for index, rank in enumerate(group.ranks):
            rank.log = self.logs.of_trial(spec.number, index)
        *earlier, last = prepared.publisher.changes()
        for message in (*earlier, Announcement(spec, last)):
            group.tell(0, message)
        return ObjectiveAttempt(
            assignment,
            self._store,
            self._limits,
            on_import,
            self._copies,
            has_gpus=prepared.has_gpus,
        )

    def dismiss(self, group: WorkerGroup) -> None:
        group.tell(0, protocol.Dismissal())
        group.await_exits(_TIME_TO_EXIT)
