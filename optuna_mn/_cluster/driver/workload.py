"""What the driver needs from whatever its workers run."""

from __future__ import annotations

from typing import Protocol

from optuna_mn._cluster.driver.attempt import Attempt
from optuna_mn._cluster.driver.group import WorkerGroup
from optuna_mn._search.search import RunningTrial


class Workload(Protocol):
    def prepare(self, group: WorkerGroup, envs: list[dict[str, str]]) -> None:
        """All supervisors have connected. Have `group.become_ready` called, now or later."""

    def begin(self, group: WorkerGroup, running: RunningTrial) -> Attempt:
        """Run a trial on workers that are ready."""

    def dismiss(self, group: WorkerGroup) -> None:
        """Let idle workers exit, and kill them if they do not."""
