"""Pruning from a Chainer Trainer."""

from __future__ import annotations

import math
import sys
from typing import Any

import chainer
import optuna
from chainer.training import triggers
from optuna.trial import BaseTrial

from optuna_mn._evaluation.arrays import as_float64
from optuna_mn._trial import MultiNodeTrial, context_of
from optuna_mn._trial_spec import Answer


class ChainerPruningExtension(chainer.training.Extension):  # type: ignore[misc]
    """Reports an observation to the trial, and raises ``TrialPruned`` when the pruner says so.

    Add it to the Trainer on every rank. Only rank 0 needs to have the observation. If training
    ends and rank 0 never had it, a ``ValueError`` lists the keys that it did have. It never
    prunes at the last report before the Trainer's end.

    Args:
        trial: The objective's trial.
        observation_key: Such as ``"validation/accuracy"``.
        pruner_trigger: When to report: a tuple such as ``(1, "epoch")``, an ``IntervalTrigger``
            or a ``ManualScheduleTrigger``. The step is the count of its unit.
    """

    def __init__(self, trial: BaseTrial, observation_key: str, pruner_trigger: Any) -> None:
        is_pair = isinstance(pruner_trigger, (tuple, list))
        trigger = triggers.IntervalTrigger(*pruner_trigger) if is_pair else pruner_trigger
        if not isinstance(trigger, (triggers.IntervalTrigger, triggers.ManualScheduleTrigger)):
            raise TypeError(
                "`pruner_trigger` must be a tuple such as (1, 'epoch'), an IntervalTrigger or a "
                f"ManualScheduleTrigger, not {type(pruner_trigger).__name__}."
            )
        self._trial = trial
        self._key = observation_key
        self._trigger = trigger
        self._has_reported = False
        self._other_keys: set[str] | None = None
        self._error_outside: BaseException | None = None

    def initialize(self, trainer: Any) -> None:
        self._error_outside = sys.exc_info()[1]

    def __call__(self, trainer: Any) -> None:
        if not self._trigger(trainer):
            return

        def observe() -> float | set[str]:
            if self._key not in trainer.observation:
                return set(trainer.observation)
            return float(as_float64(trainer.observation[self._key], repr(self._key)).item())

        # Rank 0 decides for all: a rank that skipped the report would fall out of step.
        trial = self._trial
        if isinstance(trial, MultiNodeTrial):
            value = context_of(trial).ask_first("observation", lambda: Answer(observe(), {}))
        else:
            value = observe()
        if isinstance(value, set):
            self._other_keys = value | (self._other_keys or set())
            return
        self._has_reported = True
        step = getattr(trainer.updater, self._trigger.unit)
        trial.report(value, step)
        if not self._is_last(trainer) and trial.should_prune():
            raise optuna.TrialPruned(f"Trial was pruned at {self._trigger.unit} {step}.")

    def _is_last(self, trainer: Any) -> bool:
        """Whether the Trainer is known to end before the trigger fires again."""
        if not hasattr(trainer.stop_trigger, "get_training_length"):
            return False
        trigger, now = self._trigger, _progress(trainer, self._trigger.unit)
        if isinstance(trigger, triggers.ManualScheduleTrigger):
            next_report = min((point for point in trigger.points if point > now), default=math.inf)
        else:
            next_report = (now // trigger.period + 1) * trigger.period
        length, unit = trainer.stop_trigger.get_training_length()
        end = length * now / _progress(trainer, unit)
        return bool(next_report > end and not math.isclose(next_report, end))

    def serialize(self, serializer: Any) -> None:
        self._trigger.serialize(serializer["trigger"])
        self._has_reported = bool(serializer("has_reported", self._has_reported))

    def finalize(self) -> None:
        # The Trainer also calls this on its way out of a failure, which must not be masked.
        is_failing = sys.exc_info()[1] is not self._error_outside
        if self._other_keys is not None and not self._has_reported and not is_failing:
            raise ValueError(
                f"The observation {self._key!r} was never there when `pruner_trigger` fired, so "
                f"nothing could be pruned. Rank 0 had: {sorted(self._other_keys)}. Use one of "
                "these, or give the evaluator the same trigger."
            )


def _progress(trainer: Any, unit: str) -> float:
    return float(trainer.updater.epoch_detail if unit == "epoch" else trainer.updater.iteration)
