"""What every rank of a group does during ``optimize``."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import pickle
from collections.abc import Callable

from optuna.trial import BaseTrial

from optuna_mn._comm import TrialComm, placement_of
from optuna_mn._comm.check_in import BetweenTrials
from optuna_mn._compat import dynamo, wandb
from optuna_mn._lockstep.lockstep import Lockstep, TrialResult
from optuna_mn._lockstep.watchdog.watchdog import Watchdog
from optuna_mn._options import Limits, Work
from optuna_mn._outcome import Failed, Outcome
from optuna_mn._ranks.context import StudyContext
from optuna_mn._ranks.snapshot import Changes
from optuna_mn._trial import TrialContext
from optuna_mn._trial_spec import Answerer, TrialSpec, failure_in


@dataclasses.dataclass(frozen=True)
class Announcement:
    """What the first rank broadcasts to start a trial."""

    spec: TrialSpec
    changes: Changes


class RankLoop:
    """Runs each trial that the group's first rank announces."""

    def __init__(
        self,
        study: object,
        context: StudyContext,
        work: Work,
        limits: Limits,
        trial_comm: TrialComm,
        watchdog: Watchdog,
        on_start: Callable[[TrialSpec], None],
    ) -> None:
        self.spec: TrialSpec | None = None
        """The trial that started last."""
        self.own_error: BaseException | None = None
        """What this rank raised in the last trial, if `optimize` may have to raise it again."""
        self.open_runs: list[object] = []
        """The Weights & Biases runs that the last trial has started and left open."""
        self._study = study
        self._context = context
        self._work = work
        self._limits = limits
        self._trial_comm = trial_comm
        self._watchdog = watchdog
        self._on_start = on_start
        self._placement = placement_of(context.job, context.group)
        self._has_garbage = self._has_failed = False

    def running(self) -> contextlib.AbstractContextManager[None]:
        """Every rank is inside this from before the first trial until after the last."""
        group = self._context.group
        return group.checking_in_with(BetweenTrials(group) if group.size > 1 else group.check_in)

    def follow(self, on_end: Callable[[Outcome], object] = lambda outcome: None) -> None:
        """For the other ranks: run trials until the first rank calls `dismiss`."""
        while pickled := self._context.group.broadcast():
            if isinstance(message := pickle.loads(pickled), Changes):
                self._apply(message)
                continue
            on_end(self._run(message, None, None).outcome)
            self.clean_up()
            self.finish_runs()

    def update(self, changes: Changes) -> None:
        """For the first rank: send ahead what is too much for one announcement."""
        self._context.group.broadcast(pickle.dumps(changes))
        self._apply(changes)

    def lead(
        self, announcement: Announcement, answerer: Answerer, delegate: BaseTrial | None = None
    ) -> TrialResult:
        """For the first rank: run one trial on all ranks. Store its end, then call `clean_up`."""
        message = pickle.dumps(announcement)
        self._context.group.broadcast(message)
        # From the message, so that this rank holds copies like the others.
        return self._run(pickle.loads(message), answerer, delegate)

    def dismiss(self) -> None:
        self._context.group.broadcast(b"")

    def clean_up(self) -> None:
        self._watchdog.end_trial()
        if self._has_garbage:
            gc.collect()

    def finish_runs(self) -> None:
        runs, self.open_runs = self.open_runs, []
        wandb.finish_runs(runs, have_failed=self._has_failed)

    def _apply(self, changes: Changes) -> None:
        if self._context.snapshot is not None:
            self._context.snapshot.apply(changes)

    def _run(
        self, announcement: Announcement, answerer: Answerer | None, delegate: BaseTrial | None
    ) -> TrialResult:
        context, work, spec = self._context, self._work, announcement.spec
        self.spec, self.own_error = spec, None
        self._apply(announcement.changes)
        comm = self._trial_comm.comm
        lockstep = Lockstep(
            context.group, self._trial_comm, self._watchdog.signals, spec.number, work.catch
        )
        shared = TrialContext(
            spec, self._placement, context.group, lockstep, comm, answerer, delegate, self._study
        )
        trial = context.trial_class(shared, comm)  # type: ignore[arg-type]
        self._on_start(spec)
        dynamo.renew_recompile_limit()
        earlier_runs = wandb.open_runs()
        self._watchdog.begin_trial(lockstep, spec.earlier_seconds)
        with self._trial_comm.in_trial(self._placement), context.group.checking_in_with(lockstep):
            result = lockstep.play(functools.partial(work.objective, trial, comm), work.definition)
        self.own_error = result.error
        self.open_runs = [run for run in wandb.open_runs() if run not in earlier_runs]
        self._has_failed = failure_in(result.outcome) is not None
        # After running out of memory, the next trial needs back what reference cycles still hold.
        failed = isinstance(result.outcome, Failed)
        self._has_garbage = self._limits.gc_after_trial or failed or shared.leaves_cycles
        return dataclasses.replace(result, error=None)
