"""Readying the study of ``confirm``'s runs on every rank, and the slots for them."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import optuna

from optuna_mn._cluster.command import Command
from optuna_mn._cluster.driver.config import ClusterConfig
from optuna_mn._cluster.driver.slots import SlotPool
from optuna_mn._compat import optuna as internals
from optuna_mn._options import Objective, check_count
from optuna_mn._ranks.context import StudyContext
from optuna_mn._ranks.snapshot import share_snapshot
from optuna_mn._search.code import files
from optuna_mn._search.confirm import finalists, runs
from optuna_mn._search.confirm.finalists import Finalist
from optuna_mn._search.confirm.result import Confirmation, confirmation_of
from optuna_mn._search.confirm.runs import MOST_RUNS, Runs
from optuna_mn._search.trials.store import TrialStore
from optuna_mn._storage import opening

T = TypeVar("T")


def open_runs(
    context: StudyContext, config: ClusterConfig | None, func: Objective, top: int, seeds: int
) -> tuple[str, StudyContext]:
    """Collective: enqueue the runs that are missing. Return their study's name and context."""
    job, search, opened = context.job, context.store, list[optuna.Study]()

    def enqueue() -> Runs:
        assert search is not None
        counts = (
            check_count("top", top, 1, advice="It is how many of the best trials to train."),
            check_count("seeds", seeds, 1, advice="It is how often each is trained."),
        )
        chosen = _finalists(search.study, *counts)
        _check_sizes(chosen, config, context.group.size)
        opened.append(runs.open_beside(search.study))
        function, files_now = _code_of(func, search)
        return runs.enqueue_missing(opened[0], search.study, chosen, counts[1], function, files_now)

    def open_for_group() -> None:
        if search and not opened:
            opened.append(runs.open_beside(search.study))

    planned = job.check_in.from_first("confirm", lambda: _bounded(search, enqueue))
    job.check_in.from_all("confirm's study", open_for_group)
    store = search and search.for_enqueued(opened[0], planned.includes, planned.rivals_of)
    name, snapshot = share_snapshot(job, store)
    reopen = context.reopen
    return name, dataclasses.replace(
        context,
        store=store,
        snapshot=snapshot,
        reopen=reopen and (lambda: runs.open_beside(reopen())),
        runs=planned,
    )


def config_for_runs(config: ClusterConfig, planned: Runs) -> ClusterConfig:
    """Each run has the size with which its trial began, if that was recorded."""
    given = config.ranks_per_trial

    def size_of(trial: Any) -> int:
        # The user's function may suggest a parameter that the objective then reads.
        default = given(trial) if callable(given) else given
        return planned.finalist_of(trial).ranks or default

    sizes = {finalist.ranks or given for finalist in planned.finalists.values()}
    size = size_of if callable(given) or len(sizes) > 1 else sizes.pop()
    return dataclasses.replace(config, ranks_per_trial=size, grow_to=None, has_default_size=False)


def share_result(context: StudyContext) -> Confirmation:
    """Collective. `context` is that of the runs."""
    store, planned = context.store, context.runs

    def read() -> Confirmation:
        assert store is not None and planned is not None
        chosen = {finalist.number: finalist for finalist in planned.finalists.values()}
        return confirmation_of(store.study, list(chosen.values()))

    return context.job.check_in.from_first("confirm's result", lambda: _bounded(store, read))


def _bounded(store: TrialStore | None, function: Callable[[], T]) -> T:
    assert store is not None
    return opening.in_bounded_time(internals.storage_of(store.study), function)


def _finalists(search: optuna.Study, top: int, seeds: int) -> list[Finalist]:
    chosen = finalists.choose(search.get_trials(deepcopy=False), search.directions, top)
    if len(chosen) * seeds > MOST_RUNS:
        raise ValueError(
            f"{len(chosen)} trial(s) with {seeds} seeds each are more than the limit of "
            f"{MOST_RUNS} runs. Confirm fewer trials, or with fewer seeds."
        )
    return chosen


def _check_sizes(chosen: Sequence[Finalist], config: ClusterConfig | None, in_a_job: int) -> None:
    """A run of another size may train differently, as through the total batch size."""
    pool = config and SlotPool(config.allocation.slots, config.allocation.gpus)
    for finalist in chosen:
        if (size := finalist.ranks) and not (pool.could_fit(size) if pool else size == in_a_job):
            problem = (
                f"These slots cannot hold that. {config.allocation.describe()} Confirm it on more."
                if config
                else f"This job's trials have {in_a_job}. Open the study with "
                f"`ranks_per_trial={size}`, in a job of {size} ranks or a multiple of that."
            )
            raise ValueError(
                f"Trial {finalist.number} had {size} rank(s), and its runs need as many. {problem}"
            )


def _code_of(
    func: Objective, search: TrialStore
) -> tuple[files.Parts, Callable[[Collection[str]], files.Parts]]:
    """The checksums of the function, and a function that gives those of the files it has used."""
    if isinstance(func, Command):
        return search.code.parts_now(vars(func)), functools.partial(files.on_disk, [""])
    # In a launched job, an edit does not reach a module that is loaded.
    loaded = search.code.modules.parts
    return search.code.parts_now(func), lambda names: files.on_disk(sys.path, names) | loaded
