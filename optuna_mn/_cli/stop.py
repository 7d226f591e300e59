"""``optuna-mn stop``: ending trials, or a whole search, through the storage."""

from __future__ import annotations

import argparse
import socket
import time
from collections.abc import Collection
from typing import Any

import psutil
from optuna.exceptions import UpdateFinishedTrialError
from optuna.trial import TrialState

from optuna_mn._cli import study_selection
from optuna_mn._cli.study_selection import Chosen
from optuna_mn._cli.usage import UsageError, complain, number, warn
from optuna_mn._jobs import liveness, notes, registry, slurm
from optuna_mn._search.trials import external_stop
from optuna_mn._search.usage import placements
from optuna_mn._storage import retries
from optuna_mn._storage.write_behind.backend import Backend


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "stop",
        help="stop some trials, or the whole search",
        description="Stop these trials, which become PRUNED. With none, stop the search:\nevery "
        "job lets its trials finish and starts no more, and queued jobs are cancelled.",
    )
    add = parser.add_argument
    add("trials", type=number, nargs="*", metavar="TRIAL", help="a trial's number")
    add("--now", action="store_true", help="interrupt the running trials too, as SIGTERM does")
    study_selection.add_options(parser)
    parser.set_defaults(execute=execute)


def execute(options: argparse.Namespace) -> int:
    if options.trials and options.now:
        raise UsageError("--now is for the whole search, so leave it out or name no trial.")
    try:
        with study_selection.opened(options) as chosen:
            print(chosen.title, flush=True)
            if options.trials:
                stopped = [_stop_trial(chosen, each) for each in dict.fromkeys(options.trials)]
                return 0 if all(stopped) else 2
            # The search's own jobs have left it by the time that they confirm its best trials.
            runs = chosen.running_confirmation()
            if runs is None or study_selection.has_jobs(chosen.backend):
                _stop_search(chosen.backend, options)
            if runs is not None:
                print(study_selection.title_of(runs.study_name, chosen.storage))
                _stop_search(runs, options)
    except study_selection.NoStudyError:
        # The jobs that would make the study may all be in the queue.
        here = notes.submissions_in()
        tasks = [] if options.trials or study_selection.is_named(options) else _tasks_of(here)
        if not tasks or any(here[task.submission].from_all_jobs("searched") for task in tasks):
            raise
        _stop_tasks(tasks, are_searching=False)
    return 0


def _who() -> str:
    return f"{psutil.Process().username()} on {socket.gethostname()}"


def _stop_trial(chosen: Chosen, number: int) -> bool:
    """One trial that cannot be stopped does not keep the others running."""
    try:
        trial = chosen.trial(number)
        external_stop.stop_trial(chosen.backend, trial, _who())
    except UsageError as error:
        complain(error)
        return False
    except UpdateFinishedTrialError:
        trial = chosen.trial(number)
        retry = ", and any retry of it has a number of its own" * retries.was_lost(trial)
        complain(UsageError(f"Trial {number} has finished already, as {trial.state.name}{retry}."))
        return False
    stretches = placements.stretches_of(trial, 0)
    is_in_a_job = trial.state == TrialState.RUNNING and stretches and not stretches[-1].logs
    effect = " Its ranks leave it at their next trial call." if is_in_a_job else ""
    print(f"Trial {number} is stopped.{effect}")
    return True


def _stop_search(backend: Backend, options: argparse.Namespace) -> None:
    here = notes.submissions_in()
    before = registry.read(backend)
    tasks = _tasks_of({*before.submissions, *here})
    known = [task for task in tasks if task.submission in before.submissions]
    # We learn which study a submission opens only when one of its jobs runs. That job exits if the
    # study was stopped.
    unstarted = {name for name in here if not here[name].from_all_jobs("searched")}
    unknown = [task for task in tasks if task.submission in unstarted - before.submissions.keys()]
    alive = liveness.alive_in(before, backend.direct, time.time())
    if unknown == tasks and not (alive or study_selection.is_named(options)):
        # Nothing else can be meant.
        known, unknown = unknown, []
    # This comes first, so that no queued job starts on the nodes that the others leave.
    _stop_tasks(known, are_searching=bool(alive))
    # This is stored even if no job shows, since one may only be paused, or have a wrong clock.
    after = registry.change(backend, lambda old: old.stopping(_who(), here, is_now=options.now))
    alive = liveness.alive_in(after, backend.direct, time.time())
    if not (alive or known or unknown):
        raise UsageError(_why_not(backend))
    if alive:
        effect = (
            "interrupt their trials" if options.now else "finish their trials, and start no more"
        )
        print(f"{len(alive)} running job(s) will {effect}.")
    if unknown:
        print(
            f"{len(unknown)} job(s) of this folder have opened no study yet, and are left. Each "
            f"exits at once if it opens this one. To cancel them: scancel {_arrays(unknown)}"
        )


def _why_not(backend: Backend) -> str:
    if left := backend.direct.get_n_trials(backend.study_id, TrialState.RUNNING):
        return (
            f"No job of this search can be reached: its {left} RUNNING trial(s) are those of a "
            "killed job, a ChainerMNStudy, an earlier release or plain Optuna."
        )
    return "This search is not running, so there is nothing to stop."


def _tasks_of(submissions: Collection[str]) -> list[slurm.Task]:
    try:
        return slurm.tasks_of(submissions)
    except slurm.SlurmError as error:
        warn(f"Slurm's queue cannot be read here, so this command cancels no job. {error}")
        return []


def _stop_tasks(tasks: list[slurm.Task], *, are_searching: bool) -> None:
    submissions = {task.submission for task in tasks}
    notes.mark_stopped(submissions)
    if queued := [task for task in tasks if task.is_queued]:
        try:
            slurm.cancel_queued(queued)
        except slurm.SlurmError as error:
            warn(f"The queued jobs could not be cancelled, and will exit as they start. {error}")
        else:
            print(f"{len(queued)} queued job(s) are cancelled.")
    if not are_searching and (running := [task for task in tasks if not task.is_queued]):
        print(
            f"{len(running)} running job(s) are outside `optimize`. They will start no search, and "
            f"are not queued again. To end them now: scancel {_arrays(running)}"
        )


def _arrays(tasks: list[slurm.Task]) -> str:
    """The arguments with which scancel ends these jobs' arrays."""
    clusters = sorted({task.cluster for task in tasks if task.cluster})
    options = [f"--clusters={','.join(clusters)}"] if clusters else []
    return " ".join([*options, *sorted({task.id.partition("_")[0] for task in tasks})])
