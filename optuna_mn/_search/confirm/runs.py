"""Opening the study of the runs, and enqueueing those that it lacks."""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, Trial, TrialState

from optuna_mn._attributes import FINALISTS_ATTR, FIXED_PARAMS_ATTR, LINES_ATTR, RUN_ATTR, SEED_ATTR
from optuna_mn._compat import optuna as internals
from optuna_mn._log import logger
from optuna_mn._sampling import ends
from optuna_mn._search.code import versions
from optuna_mn._search.code.files import Parts, checksum
from optuna_mn._search.confirm.finalists import Finalist, latest_attempts
from optuna_mn._search.trials import seeds, trial_calls
from optuna_mn._search.trials.store import COUNTED
from optuna_mn._storage import opening
from optuna_mn._storage.write_behind.backends import backend_for
from optuna_mn._storage.write_behind.commands import Create

MOST_RUNS = 5000


@dataclasses.dataclass(frozen=True)
class Runs:
    """The runs of one call of ``confirm``. Its study may hold those of other calls too."""

    finalists: dict[str, Finalist]
    """By the name of each run."""
    total: int
    """How many of the study's trials will count as done, if no more runs fail."""

    @property
    def checksum(self) -> str:
        return checksum(" ".join(self.finalists).encode())

    def includes(self, trial: FrozenTrial) -> bool:
        return trial.system_attrs.get(RUN_ATTR) in self.finalists

    def finalist_of(self, trial: Trial) -> Finalist:
        return self.finalists[trial_calls.system_attrs_of(trial)[RUN_ATTR]]

    def rivals_of(self, trial: FrozenTrial) -> tuple[str, bool]:
        """It is equal for the runs of which `keep_checkpoints` keeps one."""
        return trial.system_attrs.get(RUN_ATTR, "").partition(" ")[0], self.includes(trial)


def open_beside(search: optuna.Study) -> optuna.Study:
    """The study of the runs, which is made if the search's storage lacks it."""
    arguments = {
        "study_name": search.study_name + opening.CONFIRM_SUFFIX,
        "direction": search.direction,
        "directions": None,
        "load_if_exists": True,
        "sampler": _NoSampler(),
        "pruner": optuna.pruners.NopPruner(),
    }
    return opening.create(internals.storage_of(search), arguments)


def enqueue_missing(
    study: optuna.Study,
    search: optuna.Study,
    finalists: Sequence[Finalist],
    seed_count: int,
    function: Parts,
    files_now: Callable[[set[str]], Parts],
) -> Runs:
    """Jobs that do this together give a run the same name, so only one of them adds it.

    `function` is what the objective uses from the script. `files_now` gives the checksums that the
    named files have now, since a run's files are known only once it has started.
    """
    trials = study.get_trials(deepcopy=False)
    stored = latest_attempts(trials)
    if "" in stored:
        raise ValueError(
            f"`confirm` keeps its runs in the study {study.study_name!r}, but that has trials of "
            "its own. Copy one of the two studies to another name, with `optuna.copy_study`."
        )
    storage, study_id = internals.storage_of(study), internals.study_id(study)
    attrs = storage.get_study_system_attrs(study_id)
    used = {code for trial in stored.values() for code in versions.versions_of(trial)}
    files = files_now({name for code in used for name in versions.stored_parts(attrs, code)})
    prefixes = {each.number: _prefix(each, function) for each in finalists}
    own = [run for name, run in stored.items() if name.partition(" ")[0] in prefixes.values()]
    # If every run has failed, the program or its data was probably broken, and has been mended.
    has_worked = any(run.state not in (TrialState.FAIL, TrialState.WAITING) for run in own)

    def name_for(finalist: Finalist, seed: int) -> str:
        """That of a stored run which still counts, or else a new one."""
        for repeat in itertools.count():
            if not (run := stored.get(name := f"{prefixes[finalist.number]} {seed} {repeat}")):
                break
            is_void = ends.teaches_nothing(run) or (run.state == TrialState.FAIL and not has_worked)
            if not (is_void or versions.differing(attrs, versions.versions_of(run), files)):
                break
        return name

    new_seeds = list(map(seeds.unused_seed, range(seed_count)))
    finalists = [
        dataclasses.replace(each, runs=[name_for(each, seed) for seed in new_seeds])
        for each in finalists
    ]
    _take_over_attrs(study, search)
    storage.set_study_system_attr(study_id, FINALISTS_ATTR, [*map(dataclasses.asdict, finalists)])
    backend = backend_for(study)
    # One seed after another, so that a call which is cut short leaves runs that can be compared.
    for (index, seed), finalist in itertools.product(enumerate(new_seeds), finalists):
        if (name := finalist.runs[index]) not in stored:
            marks = {RUN_ATTR: name, SEED_ATTR: seed, FIXED_PARAMS_ATTR: finalist.params}
            run = optuna.create_trial(state=TrialState.WAITING, system_attrs=marks)
            backend.create(Create(run, unique_attr=RUN_ATTR))
    by_name = {name: finalist for finalist in finalists for name in finalist.runs}
    left = sum(not (name in stored and stored[name].state.is_finished()) for name in by_name)
    logger.info(
        f"Confirming trial(s) {', '.join(map(str, prefixes))} with {seed_count} seed(s), in the "
        f"study {study.study_name!r}. {left} of {len(by_name)} run(s) are left to do."
    )
    return Runs(by_name, left + sum(trial.state in COUNTED for trial in trials))


def _prefix(finalist: Finalist, function: Parts) -> str:
    """The value tells the finalist from one of a deleted search that had the same name."""
    identity = [function, finalist.params, finalist.value, finalist.ranks]
    return f"{finalist.number}-{checksum(json.dumps(identity, sort_keys=True).encode())}"


def _take_over_attrs(study: optuna.Study, search: optuna.Study) -> None:
    """An objective may read the study's user attributes, and a command is read as it was before."""
    storage, known = internals.storage_of(study), study.user_attrs
    for key, value in search.user_attrs.items():
        if key not in known or known[key] != value:
            study.set_user_attr(key, value)
    if lines := storage.get_study_system_attrs(internals.study_id(search)).get(LINES_ATTR):
        storage.set_study_system_attr(internals.study_id(study), LINES_ATTR, lines)


class _NoSampler(optuna.samplers.RandomSampler):
    """A run with a value of our choosing would not be a run of its finalist."""

    def sample_independent(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        number, known = trial.system_attrs[RUN_ATTR].partition("-")[0], FIXED_PARAMS_ATTR
        raise ValueError(
            f"The objective asks for the parameter {param_name!r}, but trial {number} has only "
            f"{sorted(trial.system_attrs[known])}. Confirm it with the objective that it ran, or "
            "set that value in the code."
        )
