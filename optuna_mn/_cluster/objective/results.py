"""Bringing what the objective of a rerun has returned from its first rank to the driver."""

from __future__ import annotations

import pickle
from typing import Any

from optuna_mn._attributes import RESULT_ATTR
from optuna_mn._compat import optuna as internals
from optuna_mn._options import Objective
from optuna_mn._ranks import results
from optuna_mn._search.rerun.reruns import Rerun
from optuna_mn._stack import call_out
from optuna_mn._trial import MultiNodeTrial, context_of


class SendingResult:
    """Wraps an objective. An outcome holds only numbers, so the result goes to the study's copy."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective

    def __call__(self, trial: MultiNodeTrial, comm: Any) -> None:
        result = call_out(self.objective, trial, comm)
        if context_of(trial).transport.rank == 0:
            data: Any = results.dumps(result, to_cpu=True)
            study_id = internals.study_id(trial.study)
            trial.storage.set_study_system_attr(study_id, RESULT_ATTR, data)


def sent_result(rerun: Rerun) -> Any:
    storage, study_id = internals.storage_of(rerun.study), internals.study_id(rerun.study)
    return pickle.loads(storage.get_study_system_attrs(study_id)[RESULT_ATTR])
