"""A group's first rank, which takes trials from the search and stores their ends."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

from optuna.trial import TrialState

from optuna_mn._comm import placement_of
from optuna_mn._comm.messenger import Messenger
from optuna_mn._failure import Failure
from optuna_mn._job.turns import AskForTurn, ReleaseTurn, Stop, Turns, TurnServer
from optuna_mn._lockstep.lockstep import TrialResult
from optuna_mn._options import Limits, Work
from optuna_mn._outcome import Outcome
from optuna_mn._ranks.context import StudyContext
from optuna_mn._ranks.rank_loop import Announcement, RankLoop
from optuna_mn._ranks.snapshot import Changes
from optuna_mn._search import placements
from optuna_mn._search.budget import Budget
from optuna_mn._search.progress import Progress
from optuna_mn._search.search import RETRY_PAUSE, NoTrial, RunningTrial
from optuna_mn._search.store import TrialStore


class Coordinator:
    def __init__(
        self,
        context: StudyContext,
        store: TrialStore,
        work: Work,
        limits: Limits,
        messenger: Messenger,
        is_stopping: Callable[[], bool],
        began: float,
    ) -> None:
        self.failure: Failure | None = None
        """What ends the search, to be raised on every rank."""
        self.own_error: BaseException | None = None
        """The exception behind `failure`, if it was raised here and outside the objective."""
        job, snapshot = context.job, context.snapshot
        self._rank = job.rank
        self._has_groups = context.group is not job
        self._snapshot = snapshot
        self._store = store
        self._messenger = messenger
        self._is_stopping = is_stopping
        placement = placement_of(job, context.group)
        self._slots = tuple(zip(placement.hosts, placement.devices, strict=True))
        self._period = placements.Period(began, job.size)
        self._search = context.make_search(store, limits.total_trials, work.callbacks, job.rank)
        self._progress = Progress(store, limits)
        self._turns = Turns(messenger, job.rank)
        self._publisher = snapshot.publisher(store.study) if snapshot else None
        self._last_publisher = self._publisher
        if snapshot and self._has_groups:
            # Each group's snapshots change on their own, so the last changes count from the start.
            self._last_publisher = snapshot.publisher(store.study)
        if job.rank == 0:
            server = TurnServer(messenger, Budget(limits, time.monotonic()), self._progress)
            messenger.subscribe(AskForTurn, server.handle)
            messenger.subscribe(ReleaseTurn, server.handle)
            messenger.subscribe(Stop, server.handle)

    def run(self, ranks: RankLoop, undo: contextlib.ExitStack) -> None:
        """Run trials until the search is over. `undo` closes the study's buffer later."""
        with self._ending_the_search_on_error():
            self._open(undo)
        state = None
        while not self.failure and (started := self._start(state)):
            running, announcement = started
            result = ranks.lead(announcement, running.answer, running.trial)
            state = self._finish(running, result, ranks)
            if result.stop_requested or self._search.was_stopped:
                self._messenger.send(0, Stop())
        with self._ending_the_search_on_error():
            self._store.flush()
        if self.failure or self._is_stopping():
            self._messenger.send(0, Stop())
        ranks.dismiss()

    def record(self, outcome: Outcome, patience: float) -> None:
        """From any thread: store the running trial's end, without the sampler."""
        self._store.abandon(self._search.acceptable(outcome), patience)

    def last_changes(self, patience: float) -> Changes | None:
        """What the snapshots of all groups lack, once every group has finished."""
        if self._last_publisher is None:
            return None
        if self.failure:
            self._store.try_refresh(patience)
        else:
            self._store.refresh()
        return self._last_publisher.changes()

    @contextlib.contextmanager
    def _ending_the_search_on_error(self) -> Iterator[None]:
        """An error of the sampler, the storage or a callback is raised later, on every rank."""
        try:
            yield
        except BaseException as error:
            if isinstance(error, SystemExit) and not error.code:
                error.code, error.args = 1, (1,)
            if self.failure is None:
                self.failure, self.own_error = Failure.of(error, self._rank), error
            self._store.abandon_after(error, self._rank)

    def _open(self, undo: contextlib.ExitStack) -> None:
        undo.enter_context(self._store.optimizing())
        if self._snapshot is not None:
            undo.enter_context(self._snapshot.writing_to(self._store))
        if self._rank == 0:
            undo.callback(self._progress.close)
            self._progress.open()

    def _start(self, last_state: TrialState | None) -> tuple[RunningTrial, Announcement] | None:
        with self._ending_the_search_on_error():
            while (started := self._start_in_turn(last_state)) is NoTrial.NOT_YET:
                last_state = None
                time.sleep(RETRY_PAUSE)
            if isinstance(started, RunningTrial):
                # The drop-in, which has no snapshot, stores only what the old integration did.
                if self._snapshot is not None:
                    stretch = placements.Stretch(self._slots, self._period, time.time())
                    placements.record(started.trial, [stretch])
                changes = self._publisher.changes() if self._publisher else None
                return started, Announcement(started.spec, changes)
        return None

    def _start_in_turn(self, last_state: TrialState | None) -> RunningTrial | NoTrial | None:
        turn = self._turns.ask(last_state)
        if turn.error:
            raise turn.error
        if not turn.granted:
            return None
        started = None
        try:
            if not self._is_stopping():
                started = self._search.start(turn.running, in_turn=self._has_groups)
        finally:
            self._turns.release(started.spec.number if isinstance(started, RunningTrial) else None)
        return started

    def _finish(
        self, running: RunningTrial, result: TrialResult, ranks: RankLoop
    ) -> TrialState | None:
        with self._ending_the_search_on_error():
            try:
                ended = self._search.finish(running, result.outcome, result.differing_call)
            finally:
                ranks.clean_up()
            self.failure = ended.uncaught
            if not (self.failure or self._is_stopping()):
                with self._snapshot.reading_live() if self._snapshot else contextlib.nullcontext():
                    self._search.call_back(ended)
            return ended.frozen.state
        return None
