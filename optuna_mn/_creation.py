"""Creating or loading a study for all ranks."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import optuna
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler
from optuna.storages import BaseStorage
from optuna.study import StudyDirection

from optuna_mn._cluster.cluster import Cluster
from optuna_mn._cluster.driver import submitted
from optuna_mn._cluster.driver.config import configure, with_growth
from optuna_mn._comm import Transport, or_default, transport_for
from optuna_mn._comm.alone import Alone
from optuna_mn._launched import groups
from optuna_mn._log import logger
from optuna_mn._options import check_number
from optuna_mn._ranks.context import StudyContext
from optuna_mn._ranks.snapshot import share_snapshot
from optuna_mn._sampling.pruner import HalvingPruner
from optuna_mn._sampling.sampler import CurveSampler
from optuna_mn._search.checkpoints import trial_folders
from optuna_mn._search.checkpoints.retention import Keep
from optuna_mn._search.trials.first_trials import FirstTrials
from optuna_mn._search.trials.store import TrialStore
from optuna_mn._storage import opening
from optuna_mn._storage.retries import DEFAULT_MAX_RETRIES, Retry
from optuna_mn._study import MultiNodeStudy, Opened

Direction = Literal["minimize", "maximize"] | StudyDirection


def create_study(
    *,
    storage: str | os.PathLike[str] | BaseStorage | None = None,
    sampler: BaseSampler | None = None,
    pruner: BasePruner | None = None,
    study_name: str | None = None,
    direction: Direction | None = None,
    load_if_exists: bool = False,
    directions: Sequence[Direction] | None = None,
    comm: Any = None,
    ranks_per_trial: int | Callable[[Any], int] | None = None,
    grow_to: int | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    keep_checkpoints: int | None = None,
    heartbeat_interval: float | None = 30,
    max_retries: int = DEFAULT_MAX_RETRIES,
    baseline: Mapping[str, Any] | None = None,
    learn_from: optuna.Study | str | None = None,
) -> MultiNodeStudy:
    """Create a study for all ranks of `comm`.

    Collective: every rank gets the study, or the same error. Arguments that are not listed here
    are those of ``optuna.create_study``.

    Args:
        sampler: By default a `CurveSampler`.
        pruner: By default a `HalvingPruner`.
        storage: A database's URL, an Optuna storage, or the path of a journal file: an
            ``os.PathLike``, or text that ends in ``.journal`` or ``.log``.
        comm: An mpi4py intracommunicator (by default ``COMM_WORLD``), a ChainerMN communicator, a
            torch process group, ``optuna_mn.torch.world()``, or a `Cluster`.
        ranks_per_trial: Split the job into groups of this many ranks, each with its own trials.
            On a `Cluster`, the number of slots that each trial takes, or a function of the trial
            that gives it and may suggest. By default it is the size of the study's earlier trials,
            and in a new study all GPUs.
        grow_to: On a `Cluster`, let the last trials resume on up to this many ranks. The objective
            must save to ``trial.checkpoint_dir`` before each ``should_prune()``, resume from there,
            and train alike on any number of ranks.
        checkpoint_dir: The folder under which each trial gets its ``trial.checkpoint_dir``.
        keep_checkpoints: Delete the folders of finished trials other than this many best ones, or
            with several objectives the Pareto front. By default nothing is deleted.
        heartbeat_interval: Seconds between a running trial's heartbeats, or None for none. After
            five intervals without one, the trial counts as lost. For a URL or a path.
        max_retries: How often a trial is run again that was lost before it reported a new step.
            With 0, no trial is. For a URL or a path, and on a `Cluster` for any storage that has
            no callback of its own for stale trials.
        baseline: The parameters that you run today. That trial runs first and once, no pruner
            ends it, and `keep_checkpoints` spares its folder.
        learn_from: An earlier study, or the name of one in the same storage. Its eight best
            configurations are added once, and run as new trials.
    """
    arguments = {
        "study_name": study_name,
        "sampler": sampler,
        "pruner": pruner,
        "direction": direction,
        "directions": directions,
        "load_if_exists": load_if_exists,
    }
    settings = (comm, ranks_per_trial, grow_to, checkpoint_dir, heartbeat_interval, max_retries)
    return _open(
        opening.create, storage, arguments, *settings, keep_checkpoints, baseline, learn_from
    )


def load_study(
    *,
    study_name: str | None,
    storage: str | os.PathLike[str] | BaseStorage,
    sampler: BaseSampler | None = None,
    pruner: BasePruner | None = None,
    comm: Any = None,
    ranks_per_trial: int | Callable[[Any], int] | None = None,
    grow_to: int | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    keep_checkpoints: int | None = None,
    heartbeat_interval: float | None = 30,
    max_retries: int = DEFAULT_MAX_RETRIES,
    baseline: Mapping[str, Any] | None = None,
    learn_from: optuna.Study | str | None = None,
) -> MultiNodeStudy:
    """Load an existing study for all ranks of `comm`.

    Collective. The arguments are those of ``optuna.load_study`` and `create_study`.
    """
    arguments = {"study_name": study_name, "sampler": sampler, "pruner": pruner}
    settings = (comm, ranks_per_trial, grow_to, checkpoint_dir, heartbeat_interval, max_retries)
    return _open(
        opening.load, storage, arguments, *settings, keep_checkpoints, baseline, learn_from
    )


def _open(
    make: Callable[[BaseStorage | None, dict[str, Any]], optuna.Study],
    storage: opening.Storage | None,
    arguments: dict[str, Any],
    comm: Any,
    ranks_per_trial: Any,
    grow_to: int | None,
    checkpoint_dir: str | os.PathLike[str] | None,
    heartbeat_interval: float | None,
    max_retries: int,
    keep_checkpoints: int | None,
    baseline: Mapping[str, Any] | None,
    learn_from: optuna.Study | str | None,
) -> MultiNodeStudy:
    config = configure(comm, ranks_per_trial) if isinstance(comm, Cluster) else None
    if config:
        config = with_growth(config, grow_to, has_checkpoints=checkpoint_dir is not None)
        config = dataclasses.replace(config, may_exist=arguments.get("load_if_exists", True))
    job = Alone() if config else transport_for(comm)
    group = job if config else groups.split(job, ranks_per_trial, grow_to)
    choices = {
        "sampler": arguments["sampler"] or CurveSampler(),
        "pruner": arguments["pruner"] or HalvingPruner(),
    }
    arguments = arguments | choices
    store = None

    def connect(*, must_exist: bool) -> BaseStorage | None:
        return opening.open_storage(storage, heartbeat_interval, max_retries, must_exist=must_exist)

    def open_first() -> tuple[str, Path | None, Keep | None]:
        nonlocal store
        check_number("heartbeat_interval", heartbeat_interval, above_zero=True)
        check_number("max_retries", max_retries, whole=True, optional=False)
        keep = Keep.checked(keep_checkpoints, has_checkpoints=checkpoint_dir is not None)
        folder = None if checkpoint_dir is None else trial_folders.made(checkpoint_dir)
        with submitted.opening_a_study(storage):
            opened = connect(must_exist=make is opening.load)
            trials = FirstTrials.checked(baseline, learn_from, opened, arguments["study_name"])
            first = make(opened, arguments)
        _check_groups_can_share(first, job, group)
        trials.add_to(first)
        # A driver sees its workers die, so it needs no heartbeats to run their trials again.
        retry = Retry(max_retries) if config else None
        store = TrialStore(first, folder, may_reseed=True, retry=retry, keep=keep)
        return first.study_name, folder, keep

    def reopen() -> optuna.Study:
        return opening.load(connect(must_exist=True), {"study_name": name} | choices)

    def open_for_group() -> None:
        nonlocal store
        if group.rank == 0 and store is None:
            quietly = Keep(keep.count, warns=False) if keep else None
            store = TrialStore(reopen(), root, may_reseed=True, keep=quietly)

    name, root, keep = job.check_in.from_first("create_study", open_first)
    job.check_in.from_all("load_study", open_for_group)
    _, snapshot = share_snapshot(job, store)
    context = StudyContext(
        or_default(comm), job, group, store, snapshot, reopen, checkpoint_dir=root
    )
    return MultiNodeStudy(Opened(name, context, **choices, config=config))  # type: ignore[arg-type]


def _check_groups_can_share(study: optuna.Study, job: Transport, group: Transport) -> None:
    kind = opening.kind_of(study)
    if group is not job and kind in opening.IN_MEMORY:
        raise ValueError(
            f"{job.size // group.size} groups cannot share an in-memory study. Pass a `storage`: "
            "'study.journal', PostgreSQL, or on one host 'sqlite:///study.db'."
        )
    if kind == "sqlite" and len(set(job.hosts[:: group.size])) > 1:
        logger.warning(
            "The groups are on several hosts, and SQLite's locks are not safe on a network file "
            "system. Use PostgreSQL or a journal file."
        )
