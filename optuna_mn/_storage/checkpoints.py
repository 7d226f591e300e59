"""Naming the folders of studies and trials. The layout is in ``docs/stored-format.md``."""

from __future__ import annotations

import hashlib
import re
import uuid

import optuna
from optuna.trial import FrozenTrial

from optuna_mn._storage import internals

_STUDY_ATTR = "optuna_mn:id"
_TRIAL_ATTR = "optuna_mn:checkpoint"
_WELL_FORMED = re.compile(r"[\w-]+/trial-\d+", re.ASCII)


def study_folder(name: str, study_token: str = "") -> str:
    """One safe path component, whatever the study is called."""
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", name)[:40].strip("-") or "study"
    unique = hashlib.sha256(f"{study_token}/{name}".encode(errors="backslashreplace"))
    return f"{readable}-{unique.hexdigest()[:12]}"


def assign_folder(study: optuna.Study, trial: FrozenTrial) -> str:
    """The trial's folder, relative to ``checkpoint_dir``. A retry inherits it as an attribute."""
    inherited = trial.system_attrs.get(_TRIAL_ATTR)
    if isinstance(inherited, str) and _WELL_FORMED.fullmatch(inherited):
        return inherited
    storage, study_id = internals.storage_of(study), internals.study_id(study)
    # The name is not enough: another database, or a study since deleted, may have used it.
    token = storage.get_study_system_attrs(study_id).get(_STUDY_ATTR)
    if token is None:
        token = uuid.uuid4().hex
        storage.set_study_system_attr(study_id, _STUDY_ATTR, token)
    folder = f"{study_folder(study.study_name, token)}/trial-{trial.number}"
    storage.set_trial_system_attr(internals.trial_id(trial), _TRIAL_ATTR, folder)
    return folder
