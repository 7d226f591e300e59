"""The study that every rank holds."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, Trial, TrialState

from optuna_mn._optimize import Parts, Run, prepare
from optuna_mn._options import Callback, Limits, Objective, Work
from optuna_mn._storage.live import LiveStudy
from optuna_mn._storage.snapshot import Changes, Identity, Publisher, Snapshot
from optuna_mn._transport import or_default, transport_for


class MultiNodeStudy(optuna.Study):
    """An Optuna study whose trials are run by several ranks together.

    Making one and `optimize` are collective. Nothing else is: every rank reads the same snapshot,
    and a write acts once, on rank 0, whether all ranks call it or rank 0 alone.

    Args:
        study: The study to run. Only rank 0's is used; the other ranks may pass None.
        comm: An mpi4py intracommunicator (by default ``COMM_WORLD``), a ChainerMN communicator, a
            torch process group, or ``optuna_mn.torch.world()``.
    """

    _parts: Parts
    _run: Run | None = None

    def __init__(self, study: optuna.Study | None, comm: Any = None) -> None:
        job = transport_for(comm)
        job.gate.from_first("MultiNodeStudy", lambda: check_is_plain(study))
        live = LiveStudy(study) if job.rank == 0 and study is not None else None
        choices = {name: getattr(study, name, None) for name in ("sampler", "pruner")}
        self._assemble(Parts(comm, job, job, live), **choices)

    def _assemble(
        self, parts: Parts, sampler: BaseSampler | None, pruner: BasePruner | None
    ) -> None:
        job, live = parts.job, parts.live

        def first_changes() -> tuple[Identity, Changes]:
            assert live is not None
            return Identity.of(live.study), Publisher(live.study).changes()

        identity, changes = job.gate.from_first("snapshot", first_changes)
        snapshot = Snapshot(identity, live, writes=job.rank == 0)
        snapshot.apply(changes)
        self._parts = dataclasses.replace(parts, comm=or_default(parts.comm), snapshot=snapshot)
        if live is not None:
            sampler, pruner = live.study.sampler, live.study.pruner
        super().__init__(identity.name, snapshot, sampler, pruner)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a copy is a plain in-memory study: no communicator, and no database URL."""
        parts = (self.study_name, self.directions, self.sampler, self.pruner, self.user_attrs)
        return _in_memory, (*parts, self.metric_names, self.get_trials(deepcopy=False))

    @property
    def rank(self) -> int:
        """This process's rank in the job."""
        return self._parts.job.rank

    @property
    def local_rank(self) -> int:
        """This process's rank among the job's processes on its host, for choosing a GPU."""
        return self._parts.job.local_rank

    @property
    def comm(self) -> Any:
        """The communicator of the whole job."""
        return self._parts.comm

    @property
    def delegate(self) -> optuna.Study | None:
        """The real study, which reads live: on rank 0 and each group's first rank, else None."""
        return self._parts.live.study if self._parts.live else None

    @property
    def sampler(self) -> BaseSampler:
        return self.delegate.sampler if self.delegate else self._sampler

    @sampler.setter
    def sampler(self, sampler: BaseSampler) -> None:
        self._sampler = sampler
        if self.delegate:
            self.delegate.sampler = sampler

    @property
    def pruner(self) -> BasePruner:
        return self.delegate.pruner if self.delegate else self._pruner

    @pruner.setter
    def pruner(self, pruner: BasePruner) -> None:
        self._pruner = pruner
        if self.delegate:
            self.delegate.pruner = pruner

    def optimize(  # type: ignore[override]
        self,
        func: Objective,
        n_trials: int | None = None,
        timeout: float | None = None,
        catch: Iterable[type[Exception]] | type[Exception] = (),
        *,
        callbacks: Iterable[Callback] | None = None,
        gc_after_trial: bool = False,
        show_progress_bar: bool = False,
        total_trials: int | None = None,
        trial_timeout: float | None = None,
        failure_timeout: float = 30.0,
    ) -> None:
        """Run ``func(trial, comm)`` on every rank, trial after trial.

        Collective. It returns, or raises the same exception, on every rank. Rank 0's limits count,
        for the job as a whole. Arguments that are not listed here are Optuna's.

        Args:
            total_trials: Stop once the study holds this many complete or pruned trials, counting
                those of earlier and other jobs.
            trial_timeout: Fail a trial after this many seconds, with `TrialTimeoutError`.
            failure_timeout: How many seconds the other ranks get to reach a trial call after one
                has failed. Then they are interrupted, and if that fails the job is ended.
        """
        if self._run is not None or self._parts.group.gate.in_trial:
            raise RuntimeError("`optimize` cannot be called from an objective or a callback.")
        limits = Limits(
            n_trials,
            timeout,
            total_trials,
            trial_timeout,
            failure_timeout,
            gc_after_trial,
            show_progress_bar,
        )
        self._run = prepare(self, self._parts, lambda: Work.checked(func, catch, callbacks), limits)
        try:
            self._run()
        finally:
            self._run = None

    def stop(self) -> None:
        """Let the running trials finish, and start no more. Any rank may call it."""
        if self._run is None:
            raise RuntimeError("`stop` is for use inside an objective or a callback.")
        self._run.stop()

    def ask(self, fixed_distributions: dict[str, BaseDistribution] | None = None) -> Trial:
        """For rank 0 alone. `MultiNodeTrial` shares the trial with the other ranks."""
        live = self._for_first_rank("ask")
        with warnings.catch_warnings():
            # The heartbeat that it warns of is our default, not the caller's choice.
            warnings.filterwarnings("ignore", "Heartbeat of storage")
            trial = live.study.ask(fixed_distributions)
        live.count_as_own()
        return trial

    def tell(
        self,
        trial: Trial | int,
        values: float | Sequence[float] | None = None,
        state: TrialState | None = None,
        skip_if_finished: bool = False,
    ) -> FrozenTrial:
        """For rank 0 alone. Other ranks see the result once their snapshots are refreshed."""
        told = self._for_first_rank("tell").study.tell(trial, values, state, skip_if_finished)
        if self._parts.snapshot is not None:
            self._parts.snapshot.show(told)
        return told

    def _for_first_rank(self, method: str) -> LiveStudy:
        live, snapshot = self._parts.live, self._parts.snapshot
        if live is None or (snapshot is not None and not snapshot.writes):
            raise RuntimeError(
                f"`{method}` is for rank 0, which alone opens the database, and this is rank "
                f"{self.rank}. Call it under `if study.rank == 0`, or use `optimize`."
            )
        return live


def check_is_plain(study: object) -> None:
    if not isinstance(study, optuna.Study) or isinstance(study, MultiNodeStudy):
        raise TypeError(
            "`study` must come from `optuna.create_study` or `optuna.load_study`, but it is a "
            f"{type(study).__name__}."
        )


def _in_memory(
    name: str,
    directions: list[StudyDirection],
    sampler: BaseSampler,
    pruner: BasePruner,
    user_attrs: dict[str, Any],
    metric_names: list[str] | None,
    trials: list[FrozenTrial],
) -> optuna.Study:
    storage = optuna.storages.InMemoryStorage()
    study_id = storage.create_new_study(directions, name)
    for trial in trials:
        storage.create_new_trial(study_id, trial)
    study = optuna.Study(name, storage, sampler, pruner)
    for key, value in user_attrs.items():
        study.set_user_attr(key, value)
    if metric_names is not None:
        study.set_metric_names(metric_names)
    return study
