"""Hiding passwords and tokens in what a study holds, since its files are made to be shared."""

from __future__ import annotations

import functools
from typing import Any

from optuna.trial import FrozenTrial

from optuna_mn._compat import optuna as internals
from optuna_mn._passwords import hide_secrets_in, scrub

HIDDEN = "***"


def redacted_trial(trial: FrozenTrial) -> FrozenTrial:
    copied = internals.copy_of(trial)
    copied.params, copied.user_attrs = redacted(trial.params), redacted(trial.user_attrs)
    return copied


def redacted(value: Any, name: str = "") -> Any:
    """Text is hidden whole if its `name` is that of a secret, such as ``api_key``."""
    if isinstance(value, str):
        return _redacted_text(value, name)
    if isinstance(value, dict):
        return {_redacted_text(str(key), ""): redacted(value[key], str(key)) for key in value}
    if isinstance(value, list | tuple):
        return [redacted(each, name) for each in value]
    return value


@functools.lru_cache(maxsize=4096)
def _redacted_text(text: str, name: str) -> str:
    if name and hide_secrets_in([f"{name}={text}"]) == [f"{name}={HIDDEN}"]:
        return HIDDEN
    return scrub("\0".join(hide_secrets_in([text])))
