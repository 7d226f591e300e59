"""What ``optuna-mn run`` prints of a plan, and of a search that has ended."""

from __future__ import annotations

import argparse
import contextlib
import os
import shlex
import shutil
import warnings
from pathlib import Path

from optuna.trial import FixedTrial, FrozenTrial, TrialState

from optuna_mn._cli.run.command_template import CommandTemplate
from optuna_mn._cli.run.placeholders import Filled, Template
from optuna_mn._cluster.cluster import Cluster
from optuna_mn._cluster.driver.config import slots_for
from optuna_mn._log import printable
from optuna_mn._passwords import hide_remembered, hide_secrets_in, scrub
from optuna_mn._search.checkpoints import trial_folders
from optuna_mn._search.trials.first_trials import is_baseline, state_in_words
from optuna_mn._search.trials.seeds import seed_of
from optuna_mn._search.usage import placements
from optuna_mn._storage import urls
from optuna_mn._storage.journal import file as journal
from optuna_mn._study import MultiNodeStudy

# A program may name its output by {trial}, so a printed command gets a number that no trial has.
_PAST_ALL_TRIALS = 1_000_000


def print_plan(cluster: Cluster, template: Template, sample: Filled) -> None:
    size = template.fixed_size
    found = slots_for(cluster, size or template.size)[0]
    print(f"Slots: {', '.join(f'{count} on {host}' for host, count in found.slots.items())}")
    if found.gpus != found.slots:
        print(f"They share {sum(found.gpus.values())} GPU(s).")
    print(f"Each trial takes {size or 'its own number'} of them.")
    print("Search space:")
    for line in hide_secrets_in(list(map(template.space.describe, template.space))):
        print(f"  {printable(hide_remembered(line))}")
    print("A sample command:")
    _print_command(sample)


def print_best(study: MultiNodeStudy, line: CommandTemplate, options: argparse.Namespace) -> bool:
    """Return whether any trial has completed."""
    trials = study.best_trials
    _print_baseline(study, options)
    if not trials:
        print("No trial has completed.")
        return False
    ended = study.get_trials(False, [TrialState.COMPLETE, TrialState.PRUNED])
    results = [trial.values for trial in ended if trial.values]
    if len(results) > 1 and results.count(results[0]) == len(results):
        print(
            f"All {len(results)} trials have one value, {_values(trials[0], options)}, so none is "
            "the best. Check that the program uses the parameters, and prints enough digits."
        )
        return True
    is_single = len(options.goals) == 1
    if is_single:
        trials = [study.best_trial]
    for trial in trials:
        values = _values(trial, options)
        print(f"{'Best' if is_single else 'Pareto-optimal'} trial {trial.number}: {values}")
        _print_rerun(trial, study, line, options)
    if line.template.uses("trial"):
        print(f"{{trial}} is {_PAST_ALL_TRIALS} higher here, to keep off every trial's files.")
    size = line.template.fixed_size or placements.size_of(trials[0])
    launcher = f"torchrun --standalone --nproc-per-node {size} --no-python"
    if options.per_host:
        launcher = f"env PET_NPROC_PER_NODE={size}"
    elif options.framework == "mpi":
        launcher = f"{shlex.quote(options.launcher or 'mpiexec')} -n {size}"
    print(f"To start its ranks on one machine, put this before it: {launcher}")
    return True


def print_where_to_look(storage: str) -> None:
    url = shlex.quote(scrub(journal.path_in(storage) or urls.with_installed_driver(storage)))
    install = "" if shutil.which("optuna-dashboard") else "pip install optuna-dashboard && "
    print(f"To see every trial: {install}optuna-dashboard {url}")


def _print_baseline(study: MultiNodeStudy, options: argparse.Namespace) -> None:
    if baselines := list(filter(is_baseline, study.get_trials(deepcopy=False))):
        trial = baselines[-1]
        is_complete = trial.state == TrialState.COMPLETE
        result = _values(trial, options) if is_complete else state_in_words(trial)
        print(f"Baseline trial {trial.number}: {result}")


def _values(trial: FrozenTrial, options: argparse.Namespace) -> str:
    pairs = zip(options.goals, trial.values, strict=True)
    return ", ".join(f"{goal.metric}={value!r}" for goal, value in pairs)


def _print_rerun(
    trial: FrozenTrial, study: MultiNodeStudy, line: CommandTemplate, options: argparse.Namespace
) -> None:
    """The command starts afresh in a folder of its own, so it cannot overwrite the model."""
    own = Path(options.checkpoint_dir, trial_folders.folder_of(trial) or "trial").expanduser()
    folder = own.with_name(f"rerun-of-trial-{trial.number}")
    with warnings.catch_warnings():
        # A range may have changed since the trial ran.
        warnings.simplefilter("ignore")
        number, seed = _PAST_ALL_TRIALS + trial.number, seed_of(trial.number, trial.system_attrs)
        filled = line.fill(FixedTrial(trial.params), number, seed, folder)
    _print_command(filled)
    try:
        if line.template.needs_a_folder:
            folder.mkdir(parents=True, exist_ok=True)
            line.write_files(filled, folder)
        os.makedirs(filled.paths.get("cwd", os.curdir), exist_ok=True)
    except OSError as error:
        print(f"  The command's folder cannot be prepared: {error}")
    # The trial had no folder, or that has been deleted since.
    with contextlib.suppress(ValueError, FileNotFoundError):
        print(f"The trial's own files are in {study.checkpoint_dir_of(trial)}")


def _print_command(filled: Filled) -> None:
    if "cwd" in filled.paths:
        print(f"  cd {shlex.quote(os.path.abspath(filled.paths['cwd']))}")
    print(f"  {shlex.join(map(hide_remembered, hide_secrets_in(filled.arguments)))}")
