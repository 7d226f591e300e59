"""A trial that grows, and the sizes that it has had."""

import time

import optuna
import pytest

from optuna_mn._cluster.driver import growth
from optuna_mn._search.usage import placements


def sizes(trial):
    return [len(stretch.slots) for stretch in placements.stretches_of(trial, time.time())]


def growing(me, objective, cluster=None, when=lambda: True, study_options=(), **options):
    """One trial that grows whenever it can and `when` allows, however short its epochs are."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(growth, "pays_off", lambda *args: when())
        study = me.study(
            comm=cluster or me.cluster(),
            ranks_per_trial=1,
            grow_to=me.size,
            checkpoint_dir="checkpoints",
            **{"pruner": optuna.pruners.NopPruner()} | dict(study_options),
        )
        study.optimize(objective, **{"total_trials": 1} | options)


def epochs(me, trial, comm):
    latest = trial.checkpoint_dir / "epoch"
    for epoch in range(int(latest.read_text()) if latest.exists() else 0, 5):
        me.note((trial.number, epoch, me.sum(1, comm)))
        time.sleep(0.15)
        if me.rank == 0:
            latest.write_text(str(epoch + 1))
        trial.report(epoch, epoch)
        trial.should_prune()
    return 0
