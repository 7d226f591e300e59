"""The reasons, other than its output, to doubt a command's number. They live in the driver."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from optuna.trial import Trial

from optuna_mn._cluster.command import copies
from optuna_mn._cluster.command.metric_lines import MetricLines
from optuna_mn._cluster.command.mistakes import UnsureResultError
from optuna_mn._cluster.command.shared_files import Rewrites
from optuna_mn._cluster.wire import messages
from optuna_mn._metrics import Reading, Watch


@dataclasses.dataclass
class Findings:
    """What the trials of one search have found out together."""

    lines: MetricLines
    running: set[int] = dataclasses.field(default_factory=set)
    stop: UnsureResultError | None = None
    spoils_results: bool = False
    """Whether `stop` also holds for a trial whose command has already ended."""
    ranks_connect: bool = False
    """Once the ranks of one trial have, the others are not looked at."""
    completed: int = 0
    _topics: set[str] = dataclasses.field(default_factory=set)

    def is_first(self, topic: str) -> bool:
        """Whether no other trial has logged this topic."""
        is_first = topic not in self._topics
        self._topics.add(topic)
        return is_first


class ResultChecks:
    """`ranks` is the number of those that may be copies, or 0."""

    def __init__(self, findings: Findings, trial: Trial, watch: Watch, ranks: int) -> None:
        self.has_a_problem = False
        """Whether this trial has given a reason to stop."""
        self._findings = findings
        self._number = trial.number
        self._watch = watch
        self._ranks = ranks
        self._rewrites = Rewrites(trial, findings.running)
        self._peers: dict[int, messages.Peers] = {}
        self._libraries: dict[str, str] = {}
        self._launcher: str | None = None

    def may_be_copies(self, peers: dict[int, messages.Peers]) -> bool:
        return bool(self._ranks) and copies.are_copies(peers, self._ranks, has_ended=True)

    def on_message(self, rank: int, message: object) -> None:
        match message:
            case messages.Ambiguous(problem):
                self._stop_if(problem)
            case messages.Latest(values):
                self._stop_if(self._findings.lines.problem(self._watch, values))
            case messages.LoadedMpi(libraries):
                self._libraries = libraries
            case messages.StartedLauncher(name):
                self._launcher = name
            case messages.Peers():
                self._peers[rank] = message
                self._findings.ranks_connect |= copies.are_connected(self._peers)
                self._check_copies(has_ended=False)
            case messages.Rewrote():
                self._rewrites.add(message)
                self._stop_if(self._rewrites.problem(), spoils_results=True)

    def on_success(self, values: Sequence[Reading | None], problem: str | None) -> None:
        """Every rank has exited with 0. `problem` is that of the output."""
        self._check_copies(has_ended=True)
        self._stop_if(self._rewrites.problem(), spoils_results=True)
        self._stop_if(problem or self._findings.lines.problem(self._watch, values))

    def _check_copies(self, *, has_ended: bool) -> None:
        if self._ranks and copies.are_copies(self._peers, self._ranks, has_ended=has_ended):
            self._stop_if(
                copies.advice(self._ranks, self._libraries, self._launcher), spoils_results=True
            )

    def _stop_if(self, problem: str | None, *, spoils_results: bool = False) -> None:
        if problem:
            self.has_a_problem = True
            self._findings.stop = self._findings.stop or UnsureResultError.of(self._number, problem)
            self._findings.spoils_results |= spoils_results
