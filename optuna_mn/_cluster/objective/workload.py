"""The driver's side of workers that run an objective: loading them, and giving them trials."""

from __future__ import annotations

import os
import sys
import uuid
import weakref

from optuna_mn._cluster.driver.attempt import Attempt
from optuna_mn._cluster.driver.group import WorkerGroup
from optuna_mn._cluster.host import entry
from optuna_mn._cluster.objective.attempt import ObjectiveAttempt
from optuna_mn._cluster.sites import environment
from optuna_mn._cluster.wire import messages, protocol, tcp
from optuna_mn._options import Limits
from optuna_mn._ranks.rank_loop import Announcement
from optuna_mn._ranks.snapshot import Publisher
from optuna_mn._search.search import RunningTrial
from optuna_mn._search.store import TrialStore

_TIME_TO_EXIT = 10.0


class ObjectiveWorkload:
    def __init__(self, load: protocol.Load, store: TrialStore, limits: Limits) -> None:
        self._logs = load.logs
        self._load = tcp.encode(load)
        self._store = store
        self._limits = limits
        self._publishers: weakref.WeakKeyDictionary[WorkerGroup, Publisher] = (
            weakref.WeakKeyDictionary()
        )

    def prepare(self, group: WorkerGroup, envs: list[dict[str, str]]) -> None:
        def on_message(rank: int, message: object, waited: float) -> None:
            if isinstance(message, protocol.Ready):
                group.become_ready()
            elif isinstance(message, protocol.CannotLoad):
                group.cannot_start(f"Rank {rank} could not load:\n{message.traceback}")

        group.listener = on_message
        argv, name = [sys.executable, entry.__file__, "worker"], uuid.uuid4().hex[:8]
        path = environment.import_path()
        starts = [
            messages.Start(argv, env | path, os.getcwd(), self._logs.of_start(name, rank), True)
            for rank, env in enumerate(envs)
        ]
        group.start(starts)
        for rank in group.ranks:
            assert rank.link is not None
            rank.link.send_encoded(self._load)
        self._publishers[group] = Publisher(self._store.study)

    def begin(self, group: WorkerGroup, running: RunningTrial) -> Attempt:
        for index, rank in enumerate(group.ranks):
            rank.log = self._logs.of_trial(running.spec.number, index)
        group.tell(0, Announcement(running.spec, self._publishers[group].changes()))
        return ObjectiveAttempt(running, group, self._store, self._limits)

    def dismiss(self, group: WorkerGroup) -> None:
        group.tell(0, protocol.Dismissal())
        group.await_exits(_TIME_TO_EXIT)
