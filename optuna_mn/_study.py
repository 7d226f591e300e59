"""The study that every rank holds, and the two functions that make one."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

import optuna
from optuna.distributions import BaseDistribution
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler
from optuna.storages import BaseStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, Trial, TrialState

from optuna_mn import _groups
from optuna_mn._log import logger
from optuna_mn._optimize import Parts, Run, prepare
from optuna_mn._options import Callback, Limits, Objective, Work, check_number
from optuna_mn._storage import opening
from optuna_mn._storage.live import LiveStudy
from optuna_mn._storage.snapshot import Changes, Identity, Publisher, Snapshot
from optuna_mn._transport import Transport, or_default, transport_for

Direction = Literal["minimize", "maximize"] | StudyDirection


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
        """For rank 0 alone. The other ranks see the result after the next `optimize` begins."""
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


def create_study(
    *,
    storage: str | BaseStorage | None = None,
    sampler: BaseSampler | None = None,
    pruner: BasePruner | None = None,
    study_name: str | None = None,
    direction: Direction | None = None,
    load_if_exists: bool = False,
    directions: Sequence[Direction] | None = None,
    comm: Any = None,
    ranks_per_trial: int | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    heartbeat_interval: float | None = 30,
    max_retries: int = 3,
) -> MultiNodeStudy:
    """Create a study for all ranks of `comm`.

    Collective: every rank gets the study, or the same error. Arguments that are not listed here
    are those of ``optuna.create_study``.

    Args:
        comm: An mpi4py intracommunicator (by default ``COMM_WORLD``), a ChainerMN communicator, a
            torch process group, or ``optuna_mn.torch.world()``.
        ranks_per_trial: Split the job into groups of this many ranks, each with its own trials.
        checkpoint_dir: The folder under which each trial gets its ``trial.checkpoint_dir``.
        heartbeat_interval: Seconds between a running trial's heartbeats, or None for none. After
            five intervals without one, the trial counts as lost. For a storage given as a URL.
        max_retries: How often a lost trial is run again. For a storage given as a URL.
    """
    arguments = {
        "study_name": study_name,
        "sampler": sampler,
        "pruner": pruner,
        "direction": direction,
        "directions": directions,
        "load_if_exists": load_if_exists,
    }
    settings = (comm, ranks_per_trial, checkpoint_dir, heartbeat_interval, max_retries)
    return _open(opening.create, storage, arguments, *settings)


def load_study(
    *,
    study_name: str | None,
    storage: str | BaseStorage,
    sampler: BaseSampler | None = None,
    pruner: BasePruner | None = None,
    comm: Any = None,
    ranks_per_trial: int | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    heartbeat_interval: float | None = 30,
    max_retries: int = 3,
) -> MultiNodeStudy:
    """Load an existing study for all ranks of `comm`.

    Collective. The arguments are those of ``optuna.load_study`` and `create_study`.
    """
    arguments = {"study_name": study_name, "sampler": sampler, "pruner": pruner}
    settings = (comm, ranks_per_trial, checkpoint_dir, heartbeat_interval, max_retries)
    return _open(opening.load, storage, arguments, *settings)


def _open(
    make: Callable[[BaseStorage | None, dict[str, Any]], optuna.Study],
    storage: str | BaseStorage | None,
    arguments: dict[str, Any],
    comm: Any,
    ranks_per_trial: int | None,
    checkpoint_dir: str | os.PathLike[str] | None,
    heartbeat_interval: float | None,
    max_retries: int,
) -> MultiNodeStudy:
    job = transport_for(comm)
    group = _groups.split(job, ranks_per_trial)
    choices = {"sampler": arguments["sampler"], "pruner": arguments["pruner"]}
    live = None

    def connect(*, must_exist: bool) -> BaseStorage | None:
        return opening.open_storage(storage, heartbeat_interval, max_retries, must_exist=must_exist)

    def open_first() -> tuple[str, Path | None]:
        nonlocal live
        check_number("heartbeat_interval", heartbeat_interval, above_zero=True)
        check_number("max_retries", max_retries, whole=True, optional=False)
        folder = None if checkpoint_dir is None else _checkpoint_root(checkpoint_dir)
        first = make(connect(must_exist=make is opening.load), arguments)
        _check_groups_can_share(first, job, group)
        live = LiveStudy(first, folder, may_reseed=True)
        return first.study_name, folder

    def reopen() -> optuna.Study:
        return opening.load(connect(must_exist=True), {"study_name": name} | choices)

    def open_for_group() -> None:
        nonlocal live
        if group.rank == 0 and live is None:
            live = LiveStudy(reopen(), root, may_reseed=True)

    name, root = job.gate.from_first("create_study", open_first)
    job.gate.from_all("load_study", open_for_group)
    study = MultiNodeStudy.__new__(MultiNodeStudy)
    study._assemble(Parts(comm, job, group, live, reopen=reopen), **choices)
    return study


def _checkpoint_root(checkpoint_dir: str | os.PathLike[str]) -> Path:
    folder = Path(checkpoint_dir).expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise type(error)(
            f"`checkpoint_dir` must be a folder that you may write, but {folder} cannot be made: "
            f"{error.strerror}."
        ) from None
    return folder


def _check_groups_can_share(study: optuna.Study, job: Transport, group: Transport) -> None:
    kind = opening.kind_of(study)
    if group is not job and kind in opening.IN_MEMORY:
        raise ValueError(
            f"{job.size // group.size} groups cannot share an in-memory study. Pass a `storage`: "
            "PostgreSQL, a journal file, or on one host 'sqlite:///study.db'."
        )
    if kind == "sqlite" and len(set(job.hosts[:: group.size])) > 1:
        logger.warning(
            "The groups are on several hosts, and SQLite's locks are not safe on a network file "
            "system. Use PostgreSQL or a journal file."
        )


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
