"""Saving a trial that the database could not take. The format is in ``docs/stored-format.md``."""

from __future__ import annotations

import json
import os
import tempfile
from pathlib import Path

from optuna.distributions import distribution_to_json
from optuna.trial import FrozenTrial, TrialState

from optuna_mn._storage.checkpoints import study_folder


def save(study_name: str, trial: FrozenTrial, folder: Path | None) -> str:
    """Write `trial` to the first folder that takes it, and say where it is."""
    text = json.dumps(
        {
            "format": 1,
            "study_name": study_name,
            "number": trial.number,
            "state": (trial.state if trial.state.is_finished() else TrialState.FAIL).name,
            "values": trial.values,
            "params": trial.params,
            "distributions": {k: distribution_to_json(d) for k, d in trial.distributions.items()},
            "intermediate_values": list(trial.intermediate_values.items()),
            "user_attrs": trial.user_attrs,
            "system_attrs": trial.system_attrs,
        }
    )
    study = study_folder(study_name, str(trial.datetime_start))
    for place in filter(None, (folder, Path(), Path(tempfile.gettempdir()))):
        path = place / f"unstored-{study}-trial-{trial.number}.json"
        try:
            place.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        except OSError:
            continue
        return f"Trial {trial.number} is saved in {os.path.abspath(path)}"
    return f"Trial {trial.number} could not be saved to a file either. It was: {text}"
