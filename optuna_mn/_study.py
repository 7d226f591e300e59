"""The study that every rank holds."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import optuna
from optuna.distributions import BaseDistribution
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, Trial, TrialState

from optuna_mn import _confirming
from optuna_mn._cluster.cluster import Cluster
from optuna_mn._cluster.command import NEEDS_CLUSTER, Command
from optuna_mn._cluster.driver import submitted
from optuna_mn._cluster.driver.config import ClusterConfig, config_for_rerun, configure
from optuna_mn._cluster.driver.run import ClusterRun
from optuna_mn._cluster.objective.results import SendingResult, sent_result
from optuna_mn._comm import or_default, transport_for
from optuna_mn._comm.alone import Alone
from optuna_mn._compat import optuna as internals
from optuna_mn._launched.run import JobRun
from optuna_mn._options import Callback, Limits, Objective, Work, check_number
from optuna_mn._ranks import results
from optuna_mn._ranks.context import StudyContext
from optuna_mn._ranks.snapshot import share_snapshot
from optuna_mn._search.checkpoints import trial_folders
from optuna_mn._search.confirm.result import Confirmation
from optuna_mn._search.confirm.runs import Runs
from optuna_mn._search.rerun.reruns import Rerun
from optuna_mn._search.trials import adapting, lookup, suggestions
from optuna_mn._search.trials.store import TrialStore
from optuna_mn._stack import is_in_a_call_out
from optuna_mn._storage.retries import DEFAULT_MAX_RETRIES, Retry

Method = TypeVar("Method", bound=Callable[..., Any])

_SEVERAL_AT_ONCE = "To run several trials at once, open the study with `ranks_per_trial`."


@dataclasses.dataclass(frozen=True)
class Opened:
    """A study that is open on this rank, with the sampler and pruner that this rank was given."""

    name: str
    context: StudyContext
    sampler: BaseSampler | None
    pruner: BasePruner | None
    config: ClusterConfig | None = None
    """Only a cluster's driver has one."""
    on_stop: Callable[[], None] | None = None
    """In a cluster's worker, this tells the driver of a call of ``stop``."""


def _wrap(study: optuna.Study | None, comm: Any) -> Opened:
    config = configure(comm, None) if isinstance(comm, Cluster) else None
    job = Alone() if config else transport_for(comm)
    job.check_in.from_first("MultiNodeStudy", lambda: check_is_plain(study))
    retry = Retry(DEFAULT_MAX_RETRIES) if config else None
    store = TrialStore(study, retry=retry) if job.rank == 0 and study is not None else None
    name, snapshot = share_snapshot(job, store)
    context = StudyContext(or_default(comm), job, job, store, snapshot)
    sampler, pruner = getattr(study, "sampler", None), getattr(study, "pruner", None)
    return Opened(name, context, sampler, pruner, config)


def _in_worker(
    checkpoint_dir: Path | None,
    runs: Runs | None,
    name: str,
    context: StudyContext,
    on_stop: Callable[[], None],
) -> MultiNodeStudy:
    context = dataclasses.replace(context, checkpoint_dir=checkpoint_dir, runs=runs)
    return MultiNodeStudy(Opened(name, context, None, None, on_stop=on_stop))  # type: ignore[arg-type]


def _one_at_a_time(method: Method) -> Method:
    """Refuse the ways in which plain Optuna runs several trials in one process."""

    @functools.wraps(method)
    def guarded(self: MultiNodeStudy, *args: Any, **kwargs: Any) -> Any:
        name = method.__name__
        if "n_jobs" in kwargs:
            raise TypeError(f"`{name}` takes no `n_jobs`. {_SEVERAL_AT_ONCE}")
        is_in_use = self._on_stop is not None or self._context.group.check_in.in_optimize
        if is_in_use or not self._running.acquire(blocking=False):
            if is_in_a_call_out():
                raise RuntimeError(f"`{name}` cannot be called from an objective or a callback.")
            raise RuntimeError(
                f"`{name}` was called while another thread is in `optimize` or `rerun`, and a "
                f"process runs one search at a time. {_SEVERAL_AT_ONCE}"
            )
        try:
            return method(self, *args, **kwargs)
        finally:
            self._running.release()

    return cast(Method, guarded)


class MultiNodeStudy(optuna.Study):
    """An Optuna study whose trials are run by several ranks together.

    Making one, `optimize`, `confirm` and `rerun` are collective. Nothing else is: every rank reads
    the same snapshot, and a write acts once, on rank 0, whether all ranks call it or rank 0 alone.

    Args:
        study: The study to run. Only rank 0's is used; the other ranks may pass None.
        comm: An mpi4py intracommunicator (by default ``COMM_WORLD``), a ChainerMN communicator, a
            torch process group, ``optuna_mn.torch.world()``, or a `Cluster`.
    """

    def __init__(self, study: optuna.Study | None, comm: Any = None) -> None:
        # `create_study` and `load_study` pass what they have opened in the study's place.
        given: object = study
        opened = given if isinstance(given, Opened) else _wrap(study, comm)
        self._context = opened.context
        self._config = opened.config
        self._on_stop = opened.on_stop
        """It is set while ``optimize`` runs."""
        self._running = threading.Lock()
        assert opened.context.snapshot is not None
        source = self.delegate or opened
        super().__init__(opened.name, opened.context.snapshot, source.sampler, source.pruner)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a copy is a plain in-memory study: no communicator, and no database URL."""
        parts = (self.study_name, self.directions, self.sampler, self.pruner, self.user_attrs)
        return _in_memory, (*parts, self.metric_names, self.get_trials(deepcopy=False))

    @property
    def rank(self) -> int:
        """This process's rank in the job."""
        return self._context.job.rank

    @property
    def local_rank(self) -> int:
        """This process's rank among the job's processes on its host, for choosing a GPU."""
        return self._context.job.local_rank

    @property
    def comm(self) -> Any:
        """The communicator of the whole job."""
        return self._context.comm

    @property
    def delegate(self) -> optuna.Study | None:
        """The real study, which reads live: on rank 0 and each group's first rank, else None."""
        return self._context.store.study if self._context.store else None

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

    @_one_at_a_time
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
        stall_timeout: float | None = None,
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
            stall_timeout: Fail a trial that goes this many seconds without a trial call, with
                `TrialTimeoutError`. The time that a call waits for its answer does not count.
        """
        limits = Limits(
            n_trials,
            timeout,
            total_trials,
            trial_timeout,
            failure_timeout,
            gc_after_trial,
            show_progress_bar,
            stall_timeout,
        )
        check_work = functools.partial(Work.checked, func, catch, callbacks)
        run: JobRun | ClusterRun
        if config := self._config:
            in_worker = functools.partial(
                _in_worker, self._context.checkpoint_dir, self._context.runs
            )
            run = ClusterRun(self, self._context, config, check_work(), limits.check(), in_worker)
        elif isinstance(func, Command):
            raise TypeError(NEEDS_CLUSTER)
        elif not self._context.is_rerun and (job := submitted.job_to_share()):
            submitted.refuse(job, "It needs a `Cluster`. Pass one as `comm`, under plain `python`.")
        else:
            run = JobRun(self, self._context, check_work, limits)
        self._on_stop = run.stop
        try:
            run.run()
        finally:
            self._on_stop = None

    @_one_at_a_time
    def confirm(
        self,
        func: Objective,
        top: int = 1,
        *,
        seeds: int = 5,
        catch: Iterable[type[Exception]] | type[Exception] = (),
        timeout: float | None = None,
        trial_timeout: float | None = None,
        failure_timeout: float = 30.0,
        stall_timeout: float | None = None,
    ) -> Confirmation:
        """Train the `top` best trials and the baseline again, each with the same new seeds.

        Collective. The best value of a search is partly luck, and the mean of these runs is not.
        They are the trials of the study ``<name>-confirm``, in the same storage, so a later call
        runs only those that are missing. Rank 0's `top` and `seeds` count. The other arguments are
        those of `optimize`.

        Args:
            func: The objective. It must seed its training with ``trial.seed``.
            seeds: How many values of ``trial.seed`` each trial is trained with.

        Returns:
            A result that prints as a table, and whose ``rows`` have the best trial first.
        """
        limits: dict[str, Any] = {
            "timeout": timeout,
            "trial_timeout": trial_timeout,
            "failure_timeout": failure_timeout,
            "stall_timeout": stall_timeout,
        }
        caught = tuple(catch) if isinstance(catch, Iterable) else catch
        check_in = self._context.job.check_in
        check_in.from_all("confirm", lambda: self._check_work(func, caught, Limits(**limits)))
        name, context = _confirming.open_runs(self._context, self._config, func, top, seeds)
        assert context.runs is not None
        config = self._config and _confirming.config_for_runs(self._config, context.runs)
        with self._standing_in(name, context, config) as stand_in:
            stand_in.optimize(func, catch=caught, total_trials=context.runs.total, **limits)
        return _confirming.share_result(context)

    @_one_at_a_time
    def rerun(
        self,
        func: Objective,
        trial: FrozenTrial | None = None,
        *,
        ranks: int | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        resume: bool = False,
        trial_timeout: float | None = None,
        stall_timeout: float | None = None,
    ) -> Any:
        """Run ``func(trial, comm)`` once with a finished trial's parameters, and store nothing.

        Collective. Every rank gets what rank 0's `func` returned, or the same exception. Rank 0's
        `trial` and `checkpoint_dir` count.

        Args:
            trial: One of this study's finished trials, by default the best.
            ranks: On a `Cluster`, how many ranks to use, by default as many as that trial had.
                A job uses all of its ranks.
            checkpoint_dir: The run's ``trial.checkpoint_dir``, by default a new folder. If it holds
                an earlier rerun, that is renamed aside, unless it is this very run and was cut
                short.
            resume: Go on from any rerun of this trial in `checkpoint_dir`, as to train for longer.
            trial_timeout: As in `optimize`. `TrialTimeoutError` is raised.
            stall_timeout: Likewise.
        """
        context, config, job = self._context, self._config, self._context.job
        limits = Limits(trial_timeout=trial_timeout, stall_timeout=stall_timeout)
        job.check_in.from_all("rerun", lambda: self._check_rerun(func, ranks, limits))
        rerun = None

        def prepare() -> None:
            nonlocal rerun
            if resume not in (True, False) or (resume and checkpoint_dir is None):
                raise ValueError(
                    "`resume` must be False, or True together with the `checkpoint_dir` of the "
                    f"rerun to go on from; got {resume!r} and {checkpoint_dir!r}."
                )
            function = vars(func) if isinstance(func, Command) else func
            rerun = Rerun(
                self, trial, function, context.checkpoint_dir, checkpoint_dir, resume=resume
            )

        job.check_in.from_first("rerun", prepare)
        if rerun and config:
            config = config_for_rerun(rerun, config, ranks)
            func = func if isinstance(func, Command) else SendingResult(func)
        elif rerun:
            rerun.announce(job.size)
        with self._standing_in(*self._context_for(rerun), config) as stand_in:
            stand_in.optimize(func, 1, trial_timeout=trial_timeout, stall_timeout=stall_timeout)
        if rerun and isinstance(func, SendingResult):
            return sent_result(rerun)
        return results.share(job, rerun.value if rerun else None)

    def _check_work(self, func: Objective, catch: object, limits: Limits) -> None:
        Work.checked(func, catch, None)
        limits.check()
        if self._config is None and isinstance(func, Command):
            raise TypeError(NEEDS_CLUSTER)

    def _check_rerun(self, func: Objective, ranks: int | None, limits: Limits) -> None:
        self._check_work(func, (), limits)
        check_number("ranks", ranks, whole=True, above_zero=True)
        size = self._context.job.size
        if self._config is None and ranks not in (None, size):
            raise ValueError(
                f"In a job, `rerun` uses all {size} rank(s), so it cannot take ranks={ranks}. "
                "Leave that out, or open the study on a `Cluster`."
            )

    def _context_for(self, rerun: Rerun | None) -> tuple[str, StudyContext]:
        """Collective: the name and the context of a study that runs rank 0's `rerun`."""
        job = self._context.job
        store = TrialStore(rerun.study) if rerun else None
        name, snapshot = share_snapshot(job, store)
        return name, dataclasses.replace(
            self._context,
            group=job,
            store=store,
            snapshot=snapshot,
            reopen=None,
            make_search=rerun.search if rerun else self._context.make_search,
        )

    @contextlib.contextmanager
    def _standing_in(
        self, name: str, context: StudyContext, config: ClusterConfig | None
    ) -> Iterator[MultiNodeStudy]:
        """Another study runs trials for this one, which meanwhile has no search to stop."""
        originals = (self, self.delegate) if self.delegate else (self,)
        opened = Opened(name, dataclasses.replace(context, copy_of=originals), None, None, config)
        self._on_stop = lambda: None
        try:
            yield MultiNodeStudy(opened)  # type: ignore[arg-type]
        finally:
            self._on_stop = None

    def checkpoint_dir_of(self, trial: FrozenTrial) -> Path:
        """Local: the folder that was a stored trial's ``checkpoint_dir``.

        Raises:
            ValueError: If the trial is another study's, or never had a folder.
            FileNotFoundError: If its folder has been deleted, or was never used.
        """
        stored = lookup.stored_as(self, trial)
        return trial_folders.existing_folder(stored, self._context.checkpoint_dir)

    def stop(self) -> None:
        """Let the running trials finish, and start no more. Any rank may call it."""
        if self._on_stop is None:
            raise RuntimeError("`stop` is for use inside an objective or a callback.")
        # An objective that ends its search at a good value must not cut its confirmation short.
        if self._context.runs is None:
            self._on_stop()

    def ask(self, fixed_distributions: dict[str, BaseDistribution] | None = None) -> Trial:
        """For rank 0 alone. `MultiNodeTrial` shares the trial with the other ranks."""
        store = self._for_first_rank("ask")
        with warnings.catch_warnings():
            # The heartbeat that it warns of is our default, not the caller's choice.
            warnings.filterwarnings("ignore", "Heartbeat of storage")
            trial = adapting.adapt(store.study.ask())
        store.count_as_own()
        for name, distribution in (fixed_distributions or {}).items():
            suggestions.suggest(trial, name, distribution)
        if folder := store.assign_folder(internals.trial_id(trial)):
            folder.mkdir(parents=True, exist_ok=True)
            vars(trial)["checkpoint_dir"] = folder
        return trial

    def tell(
        self,
        trial: Trial | int,
        values: float | Sequence[float] | None = None,
        state: TrialState | None = None,
        skip_if_finished: bool = False,
    ) -> FrozenTrial:
        """For rank 0 alone. Other ranks see the result once their snapshots are refreshed."""
        store = self._for_first_rank("tell")
        told = store.study.tell(trial, values, state, skip_if_finished)
        store.delete_checkpoints()
        if self._context.snapshot is not None:
            self._context.snapshot.show(told)
        return told

    def _for_first_rank(self, method: str) -> TrialStore:
        store, snapshot = self._context.store, self._context.snapshot
        if store is None and snapshot is not None and snapshot.writes:
            raise RuntimeError(f"`{method}` is for the driver, which alone holds the sampler.")
        if store is None or (snapshot is not None and not snapshot.writes):
            raise RuntimeError(
                f"`{method}` is for rank 0, which alone opens the database, and this is rank "
                f"{self.rank}. Call it under `if study.rank == 0`, or use `optimize`."
            )
        return store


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
