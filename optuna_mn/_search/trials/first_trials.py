"""The trials that a study starts with: the user's baseline, and an earlier study's best ones."""

from __future__ import annotations

import collections
import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import optuna
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState

from optuna_mn._attributes import FIRST_ATTR, FIXED_PARAMS_ATTR, LEARNED_ATTR
from optuna_mn._compat import optuna as internals
from optuna_mn._log import logger
from optuna_mn._sampling import ranking
from optuna_mn._storage import opening, retries
from optuna_mn._storage.write_behind.backends import backend_for
from optuna_mn._storage.write_behind.commands import Create

MOST_LEARNED = 8


def is_baseline(trial: FrozenTrial) -> bool:
    return FIRST_ATTR in trial.system_attrs


def state_in_words(trial: FrozenTrial) -> str:
    """No pruner ends a baseline, so a pruned one was stopped by the user or by its objective."""
    words = {TrialState.FAIL: "failed", TrialState.PRUNED: "stopped"}
    return words.get(trial.state, trial.state.name.lower())


def warn_of_unused_names(trial: FrozenTrial) -> None:
    """Warn of a baseline's parameter that its trial never asked for, as when it is misspelt."""
    given = trial.system_attrs.get(FIXED_PARAMS_ATTR, {}) if is_baseline(trial) else {}
    if unused := sorted(given.keys() - trial.params.keys()):
        logger.warning(
            f"The baseline sets {unused}, which trial {trial.number} never asked for. Its "
            f"parameters are {sorted(trial.params)}."
        )


@dataclasses.dataclass(frozen=True)
class FirstTrials:
    baseline: dict[str, Any]
    source: str | None
    """The name of the study that `learned` is from."""
    learned: list[dict[str, Any]]

    @classmethod
    def checked(
        cls, baseline: object, learn_from: object, storage: BaseStorage | None, name: str | None
    ) -> FirstTrials:
        """For the study of this `name` in `storage`, which need not exist yet."""
        params = _checked_baseline(baseline)
        if learn_from is None:
            return cls(params, None, [])
        earlier = _earlier_study(learn_from, storage, name)
        trials = opening.in_bounded_time(
            internals.storage_of(earlier), lambda: earlier.get_trials(deepcopy=False)
        )
        learned: list[dict[str, Any]] = []
        for trial in ranking.best_first(trials, earlier.directions):
            if trial.params and trial.params not in learned:
                learned.append(trial.params)
            if len(learned) == MOST_LEARNED:
                break
        if not learned:
            raise ValueError(
                f"`learn_from` names the study {earlier.study_name!r}, which has no complete or "
                "pruned trial to learn from. Name another study, or leave it out."
            )
        return cls(params, earlier.study_name, [each for each in learned if each != params])

    def add_to(self, study: optuna.Study) -> None:
        """Jobs that start together give a trial the same mark, so only one of them adds it."""
        if self.baseline or self.learned:
            opening.in_bounded_time(internals.storage_of(study), lambda: self._add_to(study))

    def _add_to(self, study: optuna.Study) -> None:
        trials, backend = study.get_trials(deepcopy=False), backend_for(study)
        # If every trial has failed, the program was probably broken, so these are added again.
        has_worked = any(t.state not in (TrialState.FAIL, TrialState.WAITING) for t in trials)

        def add_once(attr: str, marks: Mapping[str, dict[str, Any]]) -> None:
            """A trial's mark counts its earlier attempts, and ends in one of `marks`' keys."""
            earlier: dict[str, list[FrozenTrial]] = collections.defaultdict(list)
            for trial in trials:
                earlier[trial.system_attrs.get(attr, "").partition(" ")[2]].append(trial)
            if has_worked and earlier.keys() & marks.keys():
                return
            for mark, params in marks.items():
                last = earlier[mark][-1:]
                if all(t.state == TrialState.FAIL and not retries.was_lost(t) for t in last):
                    attrs = {FIXED_PARAMS_ATTR: params, attr: f"{len(earlier[mark])} {mark}"}
                    trial = optuna.create_trial(state=TrialState.WAITING, system_attrs=attrs)
                    backend.create(Create(trial, unique_attr=attr))

        if self.baseline:
            add_once(FIRST_ATTR, {str(sorted(self.baseline.items())): self.baseline})
        add_once(LEARNED_ATTR, {f"{n} {self.source}": each for n, each in enumerate(self.learned)})


def _checked_baseline(baseline: object) -> dict[str, Any]:
    if baseline is None:
        return {}
    if not isinstance(baseline, Mapping) or not all(isinstance(name, str) for name in baseline):
        raise TypeError(
            "`baseline` must be a dict of parameters by name, such as {'lr': 0.001}; "
            f"got {baseline!r}."
        )
    try:
        # NumPy's numbers have `item`, which gives Python's own.
        return dict(json.loads(json.dumps(dict(baseline), default=lambda value: value.item())))
    except (AttributeError, TypeError, ValueError):
        raise TypeError(
            f"`baseline` may hold only None, bool, int, float and str; got {baseline!r}."
        ) from None


def _earlier_study(given: object, storage: BaseStorage | None, name: str | None) -> optuna.Study:
    if isinstance(given, optuna.Study):
        return given
    if not isinstance(given, str):
        raise TypeError(f"`learn_from` must be a study, or the name of one; got {given!r}.")
    if given == name:
        raise ValueError(
            f"`learn_from` names the study {name!r} itself. Give the new study another name."
        )
    if storage is None:
        raise ValueError(
            f"`learn_from` names the study {given!r}, but there is no `storage` to find it in. "
            "Pass the study itself."
        )
    names = opening.in_bounded_time(storage, lambda: optuna.get_all_study_names(storage))
    if given not in names:
        raise ValueError(
            f"`learn_from` names the study {given!r}, but this storage holds only {names}."
        )
    return opening.load(storage, {"study_name": given})
