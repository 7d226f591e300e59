"""Running a finished trial once more, in a copy of its study that is then thrown away."""

from __future__ import annotations

import copy
import datetime
import os
import uuid
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, Trial, TrialState

from optuna_mn._attributes import FAILURE_ATTR, FIXED_PARAMS_ATTR, SEED_ATTR
from optuna_mn._compat import optuna as internals
from optuna_mn._failure import Failure
from optuna_mn._log import logger, quietly
from optuna_mn._options import Callback
from optuna_mn._outcome import Completed, Failed, Outcome, Pruned
from optuna_mn._search.checkpoints import trial_folders
from optuna_mn._search.rerun.rerun_folder import RerunFolder, Run
from optuna_mn._search.search import EndedTrial, RunningTrial, Search
from optuna_mn._search.trials import lookup, trial_calls
from optuna_mn._search.trials.seeds import seed_of
from optuna_mn._search.trials.store import TrialStore
from optuna_mn._search.usage import placements
from optuna_mn._storage.folders import study_folder

_DEFAULT_ROOT = "optuna-mn-checkpoints"


def _chosen_trial(study: optuna.Study, trial: object) -> FrozenTrial:
    """The finished trial to run again: `trial`, or by default the best."""
    if trial is None:
        if len(study.directions) > 1:
            raise ValueError(
                "A study with several objectives has no one best trial. Pass the trial to `rerun`, "
                "such as one of `study.best_trials`."
            )
        try:
            return study.best_trial
        except ValueError as error:
            raise ValueError(
                f"`rerun` takes the best trial, but the study has none. {error} Call `optimize` "
                "first, or pass a finished trial."
            ) from None
    stored = lookup.stored_as(study, trial)
    if not stored.state.is_finished():
        raise ValueError(
            f"`rerun` takes a finished trial, but trial {stored.number} is {stored.state.name}."
        )
    # The user may have changed a parameter in their copy.
    return trial if isinstance(trial, FrozenTrial) and trial.state.is_finished() else stored


def _new_folder(study: optuna.Study, trial: FrozenTrial, root: Path | None) -> Path:
    parent = [*trial_folders.study_folders(study), study_folder(study.study_name)][0]
    name = f"rerun-{trial.number}-{datetime.datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:6]}"
    return (root or Path(_DEFAULT_ROOT).absolute()) / parent / name


class Rerun:
    """One rerun, in the process that answers its trial calls."""

    def __init__(
        self,
        study: optuna.Study,
        trial: object,
        function: object,
        root: Path | None,
        checkpoint_dir: str | os.PathLike[str] | None,
        *,
        resume: bool,
    ) -> None:
        """`root` is the study's ``checkpoint_dir``, and `checkpoint_dir` the rerun's own."""
        self.trial = _chosen_trial(study, trial)
        self.named_folder = None
        if checkpoint_dir is not None:
            run = Run.of(study.study_name, self.trial, function)
            self.named_folder = RerunFolder(checkpoint_dir, run, root, resume=resume)
        named = self.named_folder
        self.folder = named.path if named else _new_folder(study, self.trial, root)
        self.study = _copy_of(study, _MissingParameters(self.trial))
        self.value: Any = None
        """What the objective returned, as far as an outcome carries it."""

    def announce(self, size: int | None) -> None:
        number, had = self.trial.number, placements.size_of(self.trial)
        logger.info(f"Running trial {number} again, with its checkpoints in {self.folder}.")
        if had is not None and size is not None and had != size:
            logger.warning(
                f"Trial {number} had {had} rank(s), and is run again on {size}. The result differs "
                "if the training depends on that, as through the total batch size."
            )

    def search(
        self, store: TrialStore, total: int | None, callbacks: Sequence[Callback], rank: int | None
    ) -> Search:
        return _RerunSearch(self, store, rank)


class _RerunSearch(Search):
    """Its one trial has the original's number. Any end but a result is raised."""

    def __init__(self, rerun: Rerun, store: TrialStore, rank: int | None) -> None:
        super().__init__(store, None, (), rank)
        self._rerun = rerun

    def room(self, beside: Collection[int] = ()) -> float:
        return 1

    def acceptable(self, outcome: Outcome) -> Outcome:
        return outcome

    def begin(self, *, in_turn: bool = False) -> RunningTrial:
        study, original = self._rerun.study, self._rerun.trial
        template = optuna.create_trial(state=TrialState.RUNNING)
        template.params, template.distributions = original.params, original.distributions
        template.user_attrs = {k: v for k, v in original.user_attrs.items() if k != FAILURE_ATTR}
        template.system_attrs = {SEED_ATTR: seed_of(original.number, original.system_attrs)}
        trial_id = internals.storage_of(study).create_new_trial(internals.study_id(study), template)
        trial = _Renumbered(study, trial_id, original.number)
        return RunningTrial(trial, trial_calls.spec_of(trial, self._rerun.folder))

    def finish(
        self, running: RunningTrial, outcome: Outcome, differing_call: str | None = None
    ) -> EndedTrial:
        frozen = copy.copy(self._store.frozen(running.trial))
        frozen.state, frozen.datetime_complete = TrialState.FAIL, datetime.datetime.now()
        match outcome:
            case Completed(value):
                self._rerun.value, frozen.state = value, TrialState.COMPLETE
                if self._rerun.named_folder:
                    self._rerun.named_folder.mark_finished()
                return EndedTrial(frozen, None)
            case Pruned(reason):
                return EndedTrial(frozen, Failure.of(optuna.TrialPruned(reason), self._rank))
            case Failed(failure):
                return EndedTrial(frozen, failure)


class _Renumbered(Trial):
    def __init__(self, study: optuna.Study, trial_id: int, number: int) -> None:
        super().__init__(study, trial_id)
        self._shown_number = number

    @property
    def number(self) -> int:
        return self._shown_number


class _MissingParameters(optuna.samplers.RandomSampler):
    """Draws the parameters that a trial ended before asking for, alike in each of its reruns."""

    def __init__(self, trial: FrozenTrial) -> None:
        super().__init__(seed=trial.number)
        self._trial = trial

    def sample_independent(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        original = self._trial
        if original.state == TrialState.COMPLETE:
            raise ValueError(
                f"The objective asks for the parameter {param_name!r}, but trial {original.number} "
                f"has only {sorted(original.params)}. Give `rerun` the objective that the trial "
                "ran, or set that value in the code."
            )
        enqueued = original.system_attrs.get(FIXED_PARAMS_ATTR, {})
        if param_name in enqueued:
            value, source = enqueued[param_name], "as it was enqueued"
        else:
            value = super().sample_independent(study, trial, param_name, param_distribution)
            source = "drawn at random"
        logger.warning(
            f"Trial {original.number} ended before it had asked for {param_name!r}, so this run "
            f"uses {value!r}, {source}."
        )
        return value


def _copy_of(study: optuna.Study, sampler: optuna.samplers.BaseSampler) -> optuna.Study:
    source, source_id = internals.storage_of(study), internals.study_id(study)
    storage = optuna.storages.InMemoryStorage()
    with quietly():
        study_id = storage.create_new_study(study.directions, study.study_name)
    for key, value in source.get_study_user_attrs(source_id).items():
        storage.set_study_user_attr(study_id, key, copy.deepcopy(value))
    for key, value in source.get_study_system_attrs(source_id).items():
        storage.set_study_system_attr(study_id, key, copy.deepcopy(value))
    for trial in study.get_trials(deepcopy=False):
        storage.create_new_trial(study_id, trial)
    return optuna.Study(study.study_name, storage, sampler, optuna.pruners.NopPruner())
