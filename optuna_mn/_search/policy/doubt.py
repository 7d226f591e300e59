"""When a search gives up.

Trials are counted in the order of their starts. In the order of their ends, the quick failures of
a large healthy search would all come before its first result.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping

from optuna_mn._attributes import FAILURE_ATTR
from optuna_mn._search.policy import events
from optuna_mn._search.policy.events import Crashed, LostWithHost, Raised

MAX_FAILURES = 20
MAX_CRASHES_AT_FIRST = 5

Strike = Raised | Crashed | LostWithHost


@dataclasses.dataclass(frozen=True)
class Tally:
    trials: Mapping[int, Strike | None] = dataclasses.field(default_factory=dict)
    """The trials that started after every successful one, in order. A running one has None."""
    has_progress: bool = False
    """Whether any trial of the study has reported, completed or been pruned."""
    doubt: tuple[Strike, ...] = ()
    """The failures in a row that have put the search in doubt."""

    def error(self) -> BaseException:
        failures = [strike.failure for strike in self.doubt if not isinstance(strike, Raised)]
        if len(failures) == len(self.doubt):
            return failures[0].rebuild()
        return RuntimeError(
            f"{MAX_FAILURES} trials in a row have failed, so `total_trials` may never be reached. "
            f"Each trial's user attribute {FAILURE_ATTR!r} gives its cause."
        )


def step(tally: Tally, event: events.Event) -> Tally:
    trials = tally.trials
    match event:
        case events.Started(trial):
            return dataclasses.replace(tally, trials={**trials, trial: None})
        case events.Reported() | events.ProgressElsewhere() if not tally.has_progress:
            if 0 < len(tally.doubt) < MAX_FAILURES:
                return _afresh(trials.items())
            return dataclasses.replace(tally, has_progress=True)
        case events.Succeeded(trial):
            done = list(trials).index(trial) + 1 if trial in trials else 0
            later = itertools.islice(trials.items(), done, None)
            return _afresh(later) if tally.doubt else Tally(dict(later), has_progress=True)
        case Raised(trial) | Crashed(trial) | LostWithHost(trial) if trial in trials:
            updated = {**trials, trial: event}
            if not event.counts:
                del updated[trial]
            return Tally(updated, tally.has_progress, _doubt(updated, tally.has_progress))
    return tally


def _afresh(trials: Iterable[tuple[int, Strike | None]]) -> Tally:
    return Tally({trial: None for trial, strike in trials if strike is None}, has_progress=True)


def _doubt(trials: Mapping[int, Strike | None], has_progress: bool) -> tuple[Strike, ...]:
    failures = _in_a_row(trials.values(), MAX_FAILURES, bool)
    if failures or has_progress:
        return failures
    for strike in trials.values():
        # The name is probably misspelt, and each further trial would be a whole training.
        if isinstance(strike, Crashed) and strike.lacks_metric:
            return (strike,)
    return _in_a_row(trials.values(), MAX_CRASHES_AT_FIRST, lambda s: isinstance(s, Crashed))


def _in_a_row(
    strikes: Iterable[Strike | None], count: int, is_of_kind: Callable[[object], bool]
) -> tuple[Strike, ...]:
    for fits, run in itertools.groupby(strikes, is_of_kind):
        if fits and len(first := tuple(filter(None, itertools.islice(run, count)))) == count:
            return first
    return ()
