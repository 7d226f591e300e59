"""A group's first rank, which takes trials from the search and stores their ends."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable

from optuna.trial import TrialState

from optuna_mn._comm import placement_of
from optuna_mn._comm.messenger import Messenger
from optuna_mn._jobs.running_job import RunningJob
from optuna_mn._launched.turns import AskForTurn, ReleaseTurn, Stop, Turns, TurnServer
from optuna_mn._lockstep.lockstep import TrialResult
from optuna_mn._log import logger
from optuna_mn._options import Limits, Work
from optuna_mn._outcome import Outcome
from optuna_mn._ranks.context import StudyContext
from optuna_mn._ranks.rank_loop import Announcement, RankLoop
from optuna_mn._ranks.snapshot import Changes
from optuna_mn._search.code.files import Parts
from optuna_mn._search.lifecycle import Lifecycle
from optuna_mn._search.progress import Progress
from optuna_mn._search.search import RETRY_PAUSE, RunningTrial
from optuna_mn._search.trials.store import TrialStore
from optuna_mn._search.usage import placements, trial_size


@dataclasses.dataclass(frozen=True)
class Terminate:
    """Each rank is to act as if its launcher had sent it SIGTERM."""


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
        job, snapshot = context.job, context.snapshot
        self._rank = job.rank
        self._job_size = job.size
        self._has_groups = context.group is not job
        self._is_rerun = context.is_rerun
        self._snapshot = snapshot
        self._store = store
        self._limits = limits
        self._objective = work.objective
        self._script: Parts | None = None
        """It stays None for the drop-in and for a rerun, which record no code."""
        self._modules = store.code.modules
        self._messenger = messenger
        self._is_stopping = is_stopping
        placement = placement_of(job, context.group)
        self._slots = tuple(zip(placement.hosts, placement.devices, strict=True))
        self._search = context.make_search(store, limits.total_trials, work.callbacks, job.rank)
        # Only a torch world under NCCL is known to have a GPU for each rank.
        has_gpus = getattr(context.comm, "gpu", None) is not None
        period = placements.Period(began, job.size, job.size * has_gpus)
        self.lifecycle = Lifecycle(self._search, period, job.rank, is_stopping, self._on_error)
        self._running_job = RunningJob(
            store, period, limits, self._on_stop, lambda _: len(self._slots)
        )
        self._progress = Progress(store, limits)
        self._turns = Turns(messenger, job.rank)
        self._publisher = snapshot.publisher(store.study) if snapshot else None
        self._last_publisher = self._publisher
        if snapshot and self._has_groups:
            # Each group's snapshots change on their own, so the last changes count from the start.
            self._last_publisher = snapshot.publisher(store.study)
        self._server = TurnServer(messenger, limits, self._progress) if job.rank == 0 else None
        if server := self._server:
            messenger.subscribe(AskForTurn, server.handle)
            messenger.subscribe(ReleaseTurn, server.handle)
            messenger.subscribe(Stop, server.handle)

    def run(self, ranks: RankLoop, undo: contextlib.ExitStack) -> None:
        """Run trials until the search is over. `undo` closes the study's buffer later."""
        lifecycle = self.lifecycle
        with lifecycle.keeping_errors():
            self._open(undo)
        state = None
        while not lifecycle.failure and (started := self._start(state)):
            running, (*earlier, last) = started
            while earlier:
                ranks.update(earlier.pop(0))
            result = ranks.lead(Announcement(running.spec, last), running.answer, running.trial)
            state = self._finish(running, result, ranks)
            if result.stop_requested or self._search.was_stopped:
                self._messenger.send(0, Stop())
        with lifecycle.keeping_errors():
            self._store.flush()
        if lifecycle.failure or self._is_stopping():
            self._messenger.send(0, Stop(self._rank, lifecycle.ending))
        ranks.dismiss()

    def record(self, outcome: Outcome, patience: float) -> None:
        """From any thread: store the running trial's end, without the sampler."""
        self._store.abandon(self._search.acceptable(outcome), patience)

    def record_and_leave(self, outcome: Outcome, patience: float) -> None:
        """From any thread: every rank is about to be killed, so no retry need wait for this job."""
        deadline = time.monotonic() + patience
        self.record(outcome, patience)
        self._running_job.leave(deadline - time.monotonic())

    def last_changes(self, patience: float) -> list[Changes]:
        """What the snapshots of all groups lack, once every group has finished."""
        assert self._last_publisher is not None
        if self.lifecycle.failure:
            self._store.try_refresh(patience)
        else:
            self._store.refresh()
        return self._last_publisher.changes()

    def _on_error(self, error: BaseException) -> None:
        if isinstance(error, SystemExit) and not error.code:
            error.code, error.args = 1, (1,)
        self._store.abandon_after(error, self._rank)

    def _on_stop(self, is_now: bool) -> None:
        self._messenger.send(0, Stop())
        for rank in reversed(range(self._job_size)) if is_now else ():
            self._messenger.send(rank, Terminate())

    def _open(self, undo: contextlib.ExitStack) -> None:
        undo.enter_context(self._store.optimizing())
        if self._snapshot is not None:
            undo.enter_context(self._snapshot.writing_to(self._store))
            if self._rank == 0 and not self._is_rerun:
                code = self._store.code
                self._script = undo.enter_context(code.of_objective(self._objective, self._limits))
            if self._rank == 0:
                undo.enter_context(self._running_job)
        if self._server:
            if not self._search.say_if_done(self._limits) and not self._has_groups:
                self._warn_of_another_size()
            undo.callback(self._progress.close)
            self._progress.open()
            self._server.open(self._script)

    def _warn_of_another_size(self) -> None:
        """A job cannot choose its size, since the user has launched its ranks."""
        size = None if self._is_rerun else trial_size.established(self._store.study)
        if size not in (None, self._job_size):
            logger.warning(
                f"The study's trials have {size} rank(s), and this job's have {self._job_size}. "
                "They are ranked together, which is wrong if the training depends on that, as "
                f"through the total batch size. Start {size} rank(s), or name a new study."
            )

    def _start(self, last_state: TrialState | None) -> tuple[RunningTrial, list[Changes]] | None:
        with self.lifecycle.keeping_errors():
            if running := self._start_in_turn(last_state):
                # The drop-in, which has no snapshot, stores only what the old integration did.
                if self._snapshot is not None:
                    self.lifecycle.place(running, self._slots)
                self._modules.look()
                if self._record_code(running):
                    # The buffer has begun to store it. An objective that took the GIL now would
                    # halt that transaction, and other ranks would wait for its locks.
                    self._store.flush()
                return running, self._publisher.changes() if self._publisher else [Changes()]
        return None

    def _record_code(self, running: RunningTrial) -> bool:
        """Return whether its version is new to the study."""
        if self._script is None:
            return False
        return self._store.code.record(running.spec.trial_id, self._script | self._modules.parts)

    def _start_in_turn(self, last_state: TrialState | None) -> RunningTrial | None:
        """Take turns until there is room for a trial. Return None if the search is over."""
        while (turn := self._turns.ask(last_state)).granted:
            self._script = turn.script
            room = None if self._is_stopping() else self.lifecycle.room(turn.running)
            running = self.lifecycle.start(in_turn=self._has_groups) if room else None
            self._turns.release(running.spec.number if running else None)
            if room is None or running or self.lifecycle.failure:
                return running
            last_state = None
            time.sleep(RETRY_PAUSE)
        if turn.error:
            raise turn.error
        return None

    def _finish(
        self, running: RunningTrial, result: TrialResult, ranks: RankLoop
    ) -> TrialState | None:
        # If the storage refuses this, it refuses the trial's end too, and that reports it.
        with contextlib.suppress(Exception):
            if self._modules.look():
                self._record_code(running)
        ended = self.lifecycle.finish(running, result.outcome, result.differing_call)
        with self.lifecycle.keeping_errors():
            ranks.clean_up()
            if ended:
                with self._snapshot.reading_live() if self._snapshot else contextlib.nullcontext():
                    self.lifecycle.call_back(ended)
        # Only now, since Optuna's own callback for Weights & Biases logs to the trial's run.
        ranks.finish_runs()
        return ended.frozen.state if ended else None
