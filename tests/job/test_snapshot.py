"""A rank loads the study's finished trials only if it reads them."""

import errno
import gc
import os

import optuna
import pytest

import optuna_mn
from optuna_mn._ranks.snapshot import Identity, Publisher, Snapshot

# They are sent in several parts, and are too much to stay in memory.
TRIALS, REPORTS = 150, 1000


def long_trials():
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler())
    for number in range(TRIALS):
        curve = {step: number + step / REPORTS for step in range(REPORTS)}
        study.add_trial(optuna.create_trial(value=-number, intermediate_values=curve))
    return study


def held_trials():
    trials = (each for each in gc.get_objects() if type(each) is optuna.trial.FrozenTrial)
    return sum(len(trial.intermediate_values) == REPORTS for trial in trials)


def test_only_a_rank_that_reads_the_study_holds_its_trials(either_mode):
    def script(me):
        def objective(trial, comm):
            if trial.rank == 1 and trial.number == TRIALS + 1:
                before, trials = held_trials(), trial.study.get_trials(deepcopy=False)
                curve = trials[7].intermediate_values
                me.note((before, held_trials(), [t.number for t in trials], curve[500]))
            return 0

        study = optuna_mn.MultiNodeStudy(long_trials() if me.rank == 0 else None, me.comm)
        study.optimize(objective, 2)
        return study.best_trial.number, len(study.trials)

    job = either_mode.to_the_end(script, 2)

    assert job.value == (TRIALS - 1, TRIALS + 2)
    assert job.notes[1] == [(0, TRIALS, list(range(TRIALS + 2)), 7.5)]


@pytest.mark.parametrize("disk", ["has room", "is full", "fills up"])
def test_unread_trials_leave_memory_unless_the_disk_is_full(monkeypatch, disk):
    def refuse(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    writes = {"has room": os.pwrite, "is full": refuse, "fills up": lambda *args: 1}
    monkeypatch.setattr(os, "pwrite", writes[disk])
    study = long_trials()
    snapshot = Snapshot(Identity.of(study), None)

    for changes in Publisher(study).changes():
        snapshot.apply(changes)

    assert (snapshot._unread._bytes_in_memory <= 1 << 20) == (disk == "has room")
    assert snapshot.get_all_trials(study._study_id) == study.trials
