"""What a study is made of on one rank."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import optuna

from optuna_mn._comm import Transport
from optuna_mn._ranks.snapshot import Snapshot
from optuna_mn._search.confirm.runs import Runs
from optuna_mn._search.search import Search
from optuna_mn._search.trials.store import TrialStore
from optuna_mn._trial import MultiNodeTrial


@dataclasses.dataclass(frozen=True)
class StudyContext:
    comm: Any
    job: Transport
    group: Transport
    store: TrialStore | None
    """Only the first rank of each group has one."""
    snapshot: Snapshot | None
    """None for the drop-in, whose ranks each read the database."""
    reopen: Callable[[], optuna.Study] | None = None
    """Opens the study from this rank's own arguments, as a last resort."""
    trial_class: type[MultiNodeTrial] = MultiNodeTrial
    checkpoint_dir: Path | None = None
    make_search: Callable[..., Search] = Search
    copy_of: tuple[object, ...] = ()
    """In a rerun and in ``confirm``, the studies for which this one stands in."""
    runs: Runs | None = None
    """What ``confirm`` is to run, if this is the study of its runs."""

    @property
    def is_rerun(self) -> bool:
        return bool(self.copy_of) and self.runs is None
