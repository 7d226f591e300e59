"""The runs of Weights & Biases that a trial leaves open. It is not imported here."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from optuna_mn._compat.probing import for_reuse
from optuna_mn._log import logger


def open_runs() -> list[Any]:
    if setup := sys.modules.get("wandb.sdk.wandb_setup"):
        with for_reuse():
            return list(setup._singleton._active_runs) if setup._singleton else []
    return []


def finish_runs(runs: Iterable[Any], *, have_failed: bool) -> None:
    """Lightning's logger, like `wandb.init`, would otherwise go on with the last trial's run."""
    for run in runs:
        try:
            if run in open_runs():
                run.finish(exit_code=int(have_failed))
        except Exception as error:
            logger.warning(f"A trial's Weights & Biases run could not be finished: {error}")
