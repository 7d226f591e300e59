"""Starting, recording and finishing trials, in the same way in a job and in a cluster's driver."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Collection, Iterator

from optuna_mn._compat.probing import VersionError
from optuna_mn._failure import Failure
from optuna_mn._log import logger
from optuna_mn._outcome import Outcome
from optuna_mn._search.search import EndedTrial, RunningTrial, Search
from optuna_mn._search.usage import placements
from optuna_mn._search.usage.placements import Period, Stretch


@dataclasses.dataclass(frozen=True)
class Ending:
    """An error that `optimize` will raise once the other trials have finished."""

    type: str
    could_be_caught: bool

    def announce(self, running: Collection[int]) -> None:
        if not running:
            return
        advice = f" With `catch={self.type}`, the search would have gone on."
        logger.warning(
            f"No more trials will start, because of the {self.type}. It is raised once trial(s) "
            f"{', '.join(map(str, sorted(running)))} have finished, and the other slots stay idle "
            f"until then. Ctrl-C stops those trials too.{advice * self.could_be_caught}"
        )


class Lifecycle:
    """Takes each trial through `start`, `finish` and `call_back`, none of which raises.

    An error of the sampler, the storage or a callback ends the search, but the other trials and
    ranks must first be brought to their end. So the first error is kept, for `optimize` to raise.

    Args:
        rank: Labels the failures that arise here. It is None in a driver.
        is_interrupted: Tells whether a stop signal has come.
        on_error: Hears of each error that is raised here.
    """

    def __init__(
        self,
        search: Search,
        period: Period,
        rank: int | None,
        is_interrupted: Callable[[], bool],
        on_error: Callable[[BaseException], None] = lambda error: None,
    ) -> None:
        self.failure: Failure | None = None
        """What ends the search: an error that was raised here, or a trial's uncaught one."""
        self.own_error: BaseException | None = None
        """The exception behind `failure`, if it was raised here."""
        self.period = period
        self._search = search
        self._rank = rank
        self._is_interrupted = is_interrupted
        self._on_error = on_error

    @property
    def ending(self) -> Ending | None:
        """The error that ends the search, unless that is a signal, which ends every trial."""
        if (failure := self.failure) is None or failure.interrupted:
            return None
        could_be_caught = failure.is_a(Exception) and not failure.is_a(VersionError)
        return Ending(failure.type, self.own_error is None and could_be_caught)

    def fail(self, error: BaseException) -> None:
        self._on_error(error)
        if self.failure is None:
            self.failure, self.own_error = Failure.of(error, self._rank), error

    @contextlib.contextmanager
    def keeping_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.fail(error)

    def room(self, beside: Collection[int] = ()) -> float | None:
        """How many trials may start for now, or None if no more ever may."""
        with self.keeping_errors():
            room = self._search.room(beside)
            return None if self._search.was_told_to_stop() else room
        return None

    def start(self, *, in_turn: bool = False) -> RunningTrial | None:
        """Start a trial for which there is `room`, unless the trials since have used it up."""
        with self.keeping_errors():
            if self._search.still_has_room() and not self._search.was_told_to_stop():
                return self._search.begin(in_turn=in_turn)
        return None

    def place(
        self,
        running: RunningTrial,
        slots: tuple[tuple[str, int], ...],
        startup: tuple[float, float] | None = None,
        logs: str | None = None,
    ) -> None:
        """Record that the trial runs on `slots` from now on. The storage may refuse that."""
        running.stretches.append(Stretch(slots, self.period, time.time(), None, startup, logs))
        placements.record(running.trial, running.stretches)

    def unplace(self, running: RunningTrial) -> None:
        """The trial has left its slots. That is stored only if it is placed again."""
        if running.stretches and (last := running.stretches[-1]).end is None:
            running.stretches[-1] = dataclasses.replace(last, end=time.time())

    def finish(
        self, running: RunningTrial, outcome: Outcome, differing_call: str | None = None
    ) -> EndedTrial | None:
        """Store the trial's end. Return None if that has failed."""
        with self.keeping_errors():
            ended = self._search.finish(running, outcome, differing_call)
            self.failure = self.failure or ended.uncaught
            return ended
        return None

    def call_back(self, ended: EndedTrial) -> None:
        """As in Optuna, callbacks do not hear of a trial whose error ends the search."""
        if not (ended.uncaught or self._is_interrupted()):
            with self.keeping_errors():
                self._search.call_back(ended)
