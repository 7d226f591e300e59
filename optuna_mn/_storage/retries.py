"""Running a lost trial again."""

from __future__ import annotations

import dataclasses

import optuna
from optuna.trial import FrozenTrial, TrialState

from optuna_mn._log import logger
from optuna_mn._storage import internals


@dataclasses.dataclass(frozen=True)
class Retry:
    """A storage's stale-trial callback. It keeps the same history as Optuna's own does."""

    max_retries: int

    def __call__(self, study: optuna.Study, lost: FrozenTrial) -> None:
        history = [*lost.system_attrs.get("retry_history", ()), lost.number]
        if len(history) > self.max_retries:
            logger.warning(
                f"Trial {lost.number} is given up: its parameters were lost {len(history)} "
                f"time(s), and max_retries={self.max_retries}."
            )
            return
        # A constraint can be set only once, so the retry must start without any.
        attrs = {
            key: value
            for key, value in lost.system_attrs.items()
            if not key.startswith(internals.CONSTRAINTS_KEY)
        }
        attrs["fixed_params"] = attrs.get("fixed_params", {}) | lost.params
        attrs["failed_trial"] = history[0]
        attrs["retry_history"] = history
        study.add_trial(
            optuna.create_trial(
                state=TrialState.WAITING, user_attrs=lost.user_attrs, system_attrs=attrs
            )
        )
        logger.info(f"Trial {lost.number} was interrupted. It will be run again.")
