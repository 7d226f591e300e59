"""What a rerun needs on a cluster: its size, and a way back for the objective's result."""

from __future__ import annotations

import dataclasses
import pickle
from typing import Any

from optuna_mn._cluster.driver.config import Deployment, does_not_fit
from optuna_mn._cluster.driver.slots import SlotPool
from optuna_mn._options import Objective
from optuna_mn._ranks import results
from optuna_mn._search import placements
from optuna_mn._search.rerun import Rerun
from optuna_mn._stack import call_out
from optuna_mn._storage import internals
from optuna_mn._trial import MultiNodeTrial, context_of

_RESULT_ATTR = "optuna_mn:result"


def deployment_for(rerun: Rerun, deployment: Deployment, ranks: int | None) -> Deployment:
    size = ranks or placements.size_of(rerun.trial) or deployment.ranks_per_trial
    pool = SlotPool(deployment.allocation.slots)
    if not callable(size) and not pool.could_fit(size := int(size)):
        raise ValueError(does_not_fit(size, pool).replace("`ranks_per_trial`", "`ranks`"))
    rerun.announce(None if callable(size) else size)
    # The original trial's logs stay as they are.
    log_dir = deployment.log_dir / "reruns"
    return dataclasses.replace(deployment, ranks_per_trial=size, grow_to=None, log_dir=log_dir)


class SendingResult:
    """Wraps an objective. An outcome holds only numbers, so the result goes to the study's copy."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective

    def __call__(self, trial: MultiNodeTrial, comm: Any) -> None:
        result = call_out(self.objective, trial, comm)
        if context_of(trial).transport.rank == 0:
            data: Any = results.dumps(result, to_cpu=True)
            study_id = internals.study_id(trial.study)
            trial.storage.set_study_system_attr(study_id, _RESULT_ATTR, data)


def sent_result(rerun: Rerun) -> Any:
    storage, study_id = internals.storage_of(rerun.study), internals.study_id(rerun.study)
    return pickle.loads(storage.get_study_system_attrs(study_id)[_RESULT_ATTR])
