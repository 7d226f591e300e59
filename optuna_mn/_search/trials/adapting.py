"""What a search adds to Optuna's own trial.

``ask`` makes its own trial, so this cannot be a subclass. It replaces methods on the object.
"""

from __future__ import annotations

import functools
from typing import cast

from optuna.trial import FrozenTrial, Trial

from optuna_mn._compat import optuna as internals
from optuna_mn._search.trials import resumed, suggestions
from optuna_mn._search.trials.first_trials import is_baseline


def adapt(trial: Trial) -> Trial:
    resumed.continue_curve(trial)
    internals.set_suggest(trial, functools.partial(suggestions.suggest, trial))
    if is_baseline(cast(FrozenTrial, internals.held_by(trial))):
        vars(trial)["should_prune"] = _never
    return trial


def _never() -> bool:
    return False
