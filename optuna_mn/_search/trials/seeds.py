"""A trial's seed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from optuna_mn._attributes import HISTORY_ATTR, SAVED_ATTR, SEED_ATTR

# Some simulation codes take no seed below 1, or above 900 million. This leaves room to add a rank.
_SEEDS = 2**29 - 1
# It has no factor in common with that, so no two trials get one seed. Neighbours get distant ones.
_STRIDE = 331_804_471


def seed_of(number: int, system_attrs: Mapping[str, Any]) -> int:
    """It follows from the number of the trial's first attempt. A rerun is given its seed."""
    first = [*system_attrs.get(HISTORY_ATTR, ()), system_attrs.get(SAVED_ATTR, number)][0]
    return int(system_attrs.get(SEED_ATTR, (first + 1) * _STRIDE % _SEEDS + 1))


def unused_seed(index: int) -> int:
    """The seeds of ``confirm`` are taken from the far end, which no search reaches."""
    return seed_of(_SEEDS - 2 - index, {})
