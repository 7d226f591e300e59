"""Finding a study's own copy of a trial that the user has passed."""

from __future__ import annotations

import datetime

import optuna
from optuna.trial import BaseTrial, FrozenTrial


def stored_as(study: optuna.Study, trial: object) -> FrozenTrial:
    if not isinstance(trial, BaseTrial):
        raise TypeError(
            "`trial` must be one of the study's trials, such as `study.best_trial` or "
            f"`study.trials[7]`, not {type(trial).__name__}."
        )
    for stored in study.get_trials(deepcopy=False):
        if stored.number == trial.number and _is_same(stored, trial):
            return stored
    raise ValueError(
        f"The study {study.study_name!r} has no trial {trial.number} that started at "
        f"{trial.datetime_start}. Is it another study's? Pass one of `study.trials`."
    )


def _is_same(stored: FrozenTrial, given: BaseTrial) -> bool:
    ours, theirs = stored.datetime_start, given.datetime_start
    if ours is None or theirs is None:
        return stored == given
    if ours.microsecond and theirs.microsecond:
        return ours == theirs
    # Some databases round the time to seconds.
    shared = stored.params.keys() & given.params.keys()
    agrees = all(repr(stored.params[name]) == repr(given.params[name]) for name in shared)
    return agrees and abs(ours - theirs) < datetime.timedelta(seconds=1)
