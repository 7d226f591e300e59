"""What the driver needs from whatever its workers run."""

from __future__ import annotations

from typing import Protocol

from optuna_mn._cluster.driver.attempt import Assignment
from optuna_mn._cluster.driver.group import WorkerGroup
from optuna_mn._cluster.driver.results import Finished
from optuna_mn._cluster.driver.states import Attempt
from optuna_mn._cluster.host.logs import Logs
from optuna_mn._cluster.sites.environment import Role
from optuna_mn._cluster.wire.messages import Preload


class Workload(Protocol):
    role: Role
    logs: Logs
    preload: Preload
    """What an agent may import for the ranks."""

    def prepare(self, group: WorkerGroup, envs: list[dict[str, str]]) -> None:
        """All supervisors have connected. This leads to `BecameReady`, now or later."""

    def begin(self, assignment: Assignment) -> Attempt | Finished:
        """Run a trial on an idle group. The trial may finish before any rank has heard of it."""

    def dismiss(self, group: WorkerGroup) -> None:
        """Let a group's ranks exit, and kill them if they do not."""
