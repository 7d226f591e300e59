"""Creating or loading a study for all ranks."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import optuna
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler
from optuna.storages import BaseStorage
from optuna.study import StudyDirection

from optuna_mn import _groups
from optuna_mn._log import logger
from optuna_mn._optimize import Parts
from optuna_mn._options import check_number
from optuna_mn._storage import opening
from optuna_mn._storage.live import LiveStudy
from optuna_mn._study import MultiNodeStudy
from optuna_mn._transport import Transport, transport_for

Direction = Literal["minimize", "maximize"] | StudyDirection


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
