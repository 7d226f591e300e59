"""Choosing the outcome of a trial whose ranks did not all return."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from optuna_mn._comm.check_in import different_calls
from optuna_mn._failure import Catch, Failure
from optuna_mn._log import by_rank
from optuna_mn._outcome import Failed, Outcome, Pruned
from optuna_mn.exceptions import TrialTimeoutError


@dataclasses.dataclass(frozen=True)
class Alarm:
    """One rank tells the others that their trial is over, before they can meet to compare."""

    trial: int
    outcome: Outcome
    secondary: bool = False

    def supersedes(self, other: Alarm | None) -> bool:
        return other is None or (other.secondary and not self.secondary)


@dataclasses.dataclass(frozen=True)
class RankReport:
    """What one rank was doing when the ranks found themselves out of step."""

    rank: int
    call: str
    place: str = ""
    stack: str = ""
    outcome: Outcome | None = None
    """What this rank's own exception amounts to."""
    secondary: bool = False
    """The exception may be a mere effect of what happened on another rank."""
    heard: Outcome | None = None
    """The alarm that had reached this rank before it left."""
    timeout: str | None = None
    """The limit that passed on this rank, worded as `passed_limit` words it."""
    found_deadlock: bool = False
    """This rank broke the objective's communicator, to free ranks that were waiting for it."""


def first_cause(reports: list[RankReport], number: int, catch: Catch) -> Outcome:
    """An error that ends the search is never hidden behind one that does not."""
    failures = [(r, r.outcome.failure) for r in reports if isinstance(r.outcome, Failed)]
    failures.sort(key=lambda pair: _precedence(*pair))
    first_rank = reports[0].rank
    if failures and not failures[0][0].secondary:
        return Failed(failures[0][1])
    if timeout := next((report.timeout for report in reports if report.timeout), None):
        error = timeout_error(number, timeout, ((report.rank, report.stack) for report in reports))
        return Failed(Failure.of(error, first_rank, catch=catch))
    for report in reports:
        if isinstance(report.outcome, Pruned):
            return report.outcome
    if not any(report.found_deadlock for report in reports):
        # The rank that raised the alarm may have caught its error since.
        heard = (report.heard for report in reports if report.heard)
        if outcome := next(heard, None) or (failures and Failed(failures[0][1])):
            return outcome
    calls = ((report.rank, report.call, report.place) for report in reports)
    mismatch = different_calls(f"the ranks of trial {number}", calls)
    return Failed(Failure.of(mismatch, first_rank, catch=catch))


def _precedence(report: RankReport, failure: Failure) -> tuple[int, ...]:
    is_late = report.heard is not None and report.heard != report.outcome
    return (report.secondary, not failure.interrupted, failure.caught, is_late, report.rank)


def timeout_error(number: int, limit: str, stacks: Iterable[tuple[int, str]]) -> TrialTimeoutError:
    where = by_rank((rank, "\n" + stack) for rank, stack in stacks)
    return TrialTimeoutError(
        f"trial {number} {limit}. Raise it if the work is just slow. The ranks were here:\n{where}"
    )
