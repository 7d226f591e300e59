"""Deciding what became of a trial whose ranks did not all return."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from optuna_mn._failure import Catch, Failure
from optuna_mn._log import by_rank
from optuna_mn._transport.gate import different_calls
from optuna_mn.exceptions import TrialTimeoutError


@dataclasses.dataclass(frozen=True)
class Verdict:
    """The trial failed, or else it was pruned."""

    failure: Failure | None = None
    reason_for_pruning: str = ""


@dataclasses.dataclass(frozen=True)
class Note:
    """What one rank was doing when the ranks found themselves out of step."""

    rank: int
    call: str
    place: str
    stack: str
    verdict: Verdict | None = None
    """What this rank's own exception amounts to."""
    echo: bool = False
    """The exception may be a mere effect of what happened on another rank."""
    late: bool = False
    """This rank had already heard of trouble elsewhere."""
    timed_out: bool = False
    found_deadlock: bool = False
    """This rank broke the objective's communicator, to free ranks that were waiting for it."""


def judge(notes: list[Note], number: int, trial_timeout: float | None, catch: Catch) -> Verdict:
    """Pick the first cause. An error that ends the job is never hidden behind one that does not."""
    failures = sorted(
        (note.echo, not failure.interrupted, failure.caught, note.late, note.rank, failure)
        for note in notes
        if note.verdict and (failure := note.verdict.failure)
    )
    if failures and not failures[0][0]:
        return Verdict(failures[0][-1])
    if any(note.timed_out for note in notes):
        error = timeout_error(number, trial_timeout, ((note.rank, note.stack) for note in notes))
        return Verdict(Failure.of(error, notes[0].rank, catch=catch))
    for note in notes:
        if note.verdict and not note.verdict.failure:
            return note.verdict
    if failures and not any(note.found_deadlock for note in notes):
        return Verdict(failures[0][-1])
    calls = ((note.rank, note.call, note.place) for note in notes)
    mismatch = different_calls(f"the ranks of trial {number}", calls)
    return Verdict(Failure.of(mismatch, notes[0].rank, catch=catch))


def timeout_error(
    number: int, seconds: float | None, stacks: Iterable[tuple[int, str]]
) -> TrialTimeoutError:
    where = by_rank((rank, "\n" + stack) for rank, stack in stacks)
    return TrialTimeoutError(
        f"trial {number} outlasted trial_timeout={seconds:g} s. Raise it if the work is just "
        f"slow. The ranks were here:\n{where}"
    )
