"""The pruners of ``optuna-mn run``."""

from __future__ import annotations

import argparse
import dataclasses

import optuna
from optuna import pruners
from optuna.trial import FrozenTrial, TrialState

from optuna_mn._cli.usage import UsageError
from optuna_mn._log import logger
from optuna_mn._sampling.pruner import BracketPruner, HalvingPruner
from optuna_mn._search.trials import external_stop

_OPTUNAS: dict[str, type[pruners.BasePruner]] = {
    "median": pruners.MedianPruner,
    "halving": pruners.SuccessiveHalvingPruner,
    "hyperband": pruners.HyperbandPruner,
}
NAMES = ("none", "auto", *_OPTUNAS)


@dataclasses.dataclass(frozen=True)
class Brackets:
    """The ``early_terminate`` of a sweep file."""

    reports: list[int]
    eta: float
    is_strict: bool


def make_pruner(options: argparse.Namespace) -> pruners.BasePruner:
    name, after, brackets = options.pruner, options.prune_after, options.brackets
    if name == "none" or not (name or brackets):
        if after:
            raise UsageError("--prune-after needs a pruner. Add `--pruner auto`.")
        return pruners.NopPruner()
    if len(options.goals) > 1:
        fix = "Give `--pruner none`" if brackets else "Leave --pruner out"
        raise UsageError(f"Optuna cannot prune with several metrics. {fix}.")
    if not name:
        reports = [each for each in brackets.reports if each >= (after or 1)]
        return BracketPruner(reports, brackets.eta, brackets.is_strict)
    if name != "auto":
        return _held_back(_OPTUNAS[name], after or 0)
    if after == 1:
        raise UsageError(
            "`--pruner auto` never judges a first report, which is often of an untrained model. "
            "Give --prune-after 2 or more."
        )
    return HalvingPruner(after) if after else HalvingPruner()


def _held_back(kind: type[pruners.BasePruner], reports: int) -> pruners.BasePruner:
    # It is a subclass and not a wrapper, since Optuna's samplers recognise Hyperband by its class.
    class HeldBack(kind):  # type: ignore[valid-type, misc]
        def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
            return len(trial.intermediate_values) >= reports and super().prune(study, trial)

    return HeldBack()


class FirstReportWarning:
    """A callback that says, once, that a trial was pruned before it may have learnt anything."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._pruner = options.pruner
        self._is_due = options.pruner in _OPTUNAS and not options.prune_after

    def __call__(self, study: optuna.Study, trial: FrozenTrial) -> None:
        is_pruned = trial.state == TrialState.PRUNED and not external_stop.stop_note(trial)
        if self._is_due and is_pruned and len(trial.intermediate_values) == 1:
            self._is_due = False
            logger.warning(
                f"--pruner {self._pruner} has pruned trial {trial.number} at its first report, "
                "which is often of an untrained model. To judge trials later, add --prune-after N, "
                "or use --pruner auto."
            )
