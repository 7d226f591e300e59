"""Keeping a study to the command and the metrics that it was made for."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import check_distribution_compatibility
from optuna.exceptions import DuplicatedStudyError
from optuna.trial import BaseTrial, TrialState

from optuna_mn._cli.placeholders import Template
from optuna_mn._cli.run_options import Goal
from optuna_mn._cli.usage import UsageError
from optuna_mn._creation import create_study, load_study
from optuna_mn._passwords import scrub
from optuna_mn._storage import internals
from optuna_mn._storage.retries import HISTORY_ATTR
from optuna_mn._study import MultiNodeStudy

PURPOSE_ATTR = "optuna_mn:command"
_FIX = "Choose another name with --study-name"


def open_study(
    goals: Sequence[Goal], template: Template, sample: BaseTrial, **arguments: Any
) -> MultiNodeStudy:
    """Create or load a study, and refuse one whose trials were run for something else.

    `sample` is a trial that `template` has been filled with.
    """
    try:
        study = create_study(directions=[goal.direction for goal in goals], **arguments)
    except DuplicatedStudyError:
        study = load_study(**arguments)
    assert study.delegate is not None
    _claim(study.delegate, goals, template, sample)
    return study


def _claim(
    study: optuna.Study, goals: Sequence[Goal], template: Template, sample: BaseTrial
) -> None:
    storage, study_id = internals.storage_of(study), internals.study_id(study)
    stored = storage.get_study_system_attrs(study_id).get(PURPOSE_ATTR)
    asked = {
        "goals": " ".join(f"--{goal.direction} {shlex.quote(goal.metric)}" for goal in goals),
        "command": scrub(shlex.join(template.without_ranges().arguments)),
    }
    directions = [direction.name.lower() for direction in study.directions]
    if directions != [goal.direction for goal in goals]:
        made_for = stored["goals"] if stored else " ".join(f"--{each}" for each in directions)
        raise _differs(study, "direction or number of metrics", made_for, asked["goals"])
    if stored == asked:
        return
    if _is_in_use(study, sample):
        if stored is None:
            raise UsageError(
                f"The study {study.study_name!r} has trials that `optuna-mn run` did not make. "
                f"{_FIX}."
            )
        part, what = ("goals", "metric") if stored["goals"] != asked["goals"] else ("command",) * 2
        raise _differs(study, what, stored[part], asked[part])
    storage.set_study_system_attr(study_id, PURPOSE_ATTR, asked)


def _is_in_use(study: optuna.Study, sample: BaseTrial) -> bool:
    """Trials that only failed do not count, so that a corrected line can keep its study's name."""
    space = sample.distributions
    for trial in study.get_trials(deepcopy=False):
        if trial.state != TrialState.FAIL:
            is_enqueued = (
                trial.state == TrialState.WAITING and HISTORY_ATTR not in trial.system_attrs
            )
            if not is_enqueued:
                return True
        for name in space.keys() & trial.distributions.keys():
            try:
                check_distribution_compatibility(trial.distributions[name], space[name])
            except ValueError:
                return True
    return False


def _differs(study: optuna.Study, what: str, stored: str, asked: str) -> UsageError:
    return UsageError(
        f"The study {study.study_name!r} was made for another {what}.\n"
        f"  made for:  {stored}\n"
        f"  now:       {asked}\n"
        f"{_FIX}. Only the bounds of a range may change within a study."
    )
