"""What the driver needs from whatever its workers run."""

from __future__ import annotations

from typing import Protocol

from optuna_mn._cluster.driver.attempt import Attempt
from optuna_mn._cluster.driver.group import Workers
from optuna_mn._search.search import RunningTrial


class Workload(Protocol):
    def prepare(self, workers: Workers, envs: list[dict[str, str]]) -> None:
        """All supervisors have connected. Have `workers.become_ready` called, now or later."""

    def begin(self, workers: Workers, running: RunningTrial) -> Attempt:
        """Run a trial on workers that are ready."""

    def dismiss(self, workers: Workers) -> None:
        """Let idle workers exit, and kill them if they do not."""
