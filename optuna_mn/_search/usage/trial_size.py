"""The size that a study's trials have had, which a job with no `ranks_per_trial` keeps to."""

from __future__ import annotations

import optuna
from optuna.trial import TrialState

from optuna_mn._search.usage import placements
from optuna_mn._storage import retries


def established(study: optuna.Study) -> int | None:
    """That of the first complete trial, or until there is one, of the first that will be ranked.

    Trials that have failed by their own doing set no size, since more ranks may be the cure.
    """
    trials = study.get_trials(deepcopy=False)
    complete = (trial for trial in trials if trial.state == TrialState.COMPLETE)
    ranked = (
        trial
        for trial in trials
        if trial.intermediate_values and (trial.state != TrialState.FAIL or retries.was_lost(trial))
    )
    for candidates in (complete, ranked):
        if size := next(filter(None, map(placements.first_size_of, candidates)), None):
            return size
    return None
