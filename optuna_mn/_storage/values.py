"""Attributes as a storage would give them back, with the errors that storing them would raise."""

from __future__ import annotations

import json
import pickle
from collections.abc import Iterable
from typing import Any


def as_json(key: object, value: Any) -> Any:
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"The attribute {key!r} cannot be stored: {error}. Use JSON's types (numbers, text, "
            "lists, dicts), converting with `float(x)` or `x.tolist()`."
        ) from None


def as_sent(key: object, value: Any) -> Any:
    try:
        return pickle.loads(pickle.dumps(value))
    except Exception as error:
        raise TypeError(
            f"The attribute {key!r} cannot be sent to the other ranks: {error}. "
            "Use plain data, such as numbers, text, lists and dicts."
        ) from None


def advise_on_choices(error: Exception, name: str, choices: Iterable[Any]) -> None:
    """Add the fix to Optuna's error about a categorical parameter whose choices are not plain."""
    if not isinstance(choices, Iterable):
        return
    if containers := [each for each in choices if isinstance(each, (tuple, list, dict))]:
        error.args = (
            f"{str(error).rstrip('.')}. Samplers and storages are sure to take only None, bool, "
            f"int, float and str as choices, not {containers[0]!r}. Keep the choices in a dict, "
            f"and suggest its key: `options[trial.suggest_categorical({name!r}, list(options))]`.",
        )
