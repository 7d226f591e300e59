"""A retry whose job has another `checkpoint_dir` than its earlier attempt had."""

import shutil

import optuna
import pytest
from harness.jobs import states
from harness.searching import extended, logged, open_study, searching

from optuna_mn._failure import Failure
from optuna_mn._outcome import Failed
from optuna_mn._storage.retries import Retry
from optuna_mn._trial_spec import TrialCall


def resuming(trial, comm):
    trial.suggest_float("x", 0, 1)
    latest = trial.checkpoint_dir / "epoch"
    first = int(latest.read_text()) if latest.exists() else 0
    for epoch in range(first, 4 if trial.number == 0 else first + 2):
        comm.barrier()
        if trial.rank == 0:
            latest.write_text(str(epoch + 1))
        trial.report(trial.number, epoch)
    if trial.number == 0:
        raise KeyboardInterrupt
    return first


@pytest.mark.parametrize("is_gone", [False, True])
def test_it_finds_the_folder_or_else_starts_a_new_curve(mpich, is_gone):
    def script(me):
        with pytest.raises(KeyboardInterrupt):
            me.study(checkpoint_dir="here/saved").optimize(resuming, 1)
        if is_gone and me.rank == 0:
            shutil.rmtree("here")
        study = me.study(checkpoint_dir="there/saved", load_if_exists=True)
        study.optimize(resuming, 1)
        return study.best_value, study.checkpoint_dir_of(study.best_trial).parts[-4]

    job = mpich(script, 2)

    first, *_, last = job.trials
    assert last.params == first.params
    assert job.output.count("is missing, so its training and its curve start afresh") == is_gone
    if is_gone:
        assert (job.value, job.states) == ((0, "there"), ["FAIL", "FAIL", "COMPLETE"])
        assert last.intermediate_values == {0: 2, 1: 2}
    else:
        assert (job.value, job.states) == ((4, "here"), ["FAIL", "COMPLETE"])
        assert last.intermediate_values == {0: 0, 1: 0, 2: 0, 3: 0, 4: 1, 5: 1}


def lose_after_a_report(study, root, *, makes_folder):
    with searching(study, checkpoint_dir=root, retry=Retry(2)) as (_, search):
        running = search.start()
        running.trial.suggest_float("x", 0, 1)
        if makes_folder:
            running.spec.checkpoint_dir.mkdir(parents=True)
        running.answer(TrialCall("report", (0, running.spec.number)))
        search.finish(running, Failed(Failure.of(KeyboardInterrupt(), 0)))
    return running.trial.params


def test_a_trial_that_never_made_its_folder_keeps_its_curve(tmp_path):
    study = optuna.create_study()

    with logged() as messages:
        for _ in range(2):
            lose_after_a_report(study, tmp_path, makes_folder=False)

    assert list(study.trials[2].intermediate_values) == [0, 1]
    assert not any("afresh" in message for message in messages)


@pytest.mark.parametrize("storage", [None, "s.journal", "sqlite:///s.db", *extended("postgresql")])
def test_a_trial_whose_folder_is_always_lost_is_given_up(tmp_path, monkeypatch, request, storage):
    monkeypatch.chdir(tmp_path)
    storage = request.getfixturevalue("database") if storage == "postgresql" else storage
    study, points = open_study(storage, max_retries=2), []

    for _ in range(4):
        points.append(lose_after_a_report(study, tmp_path / "saved", makes_folder=True))
        shutil.rmtree(tmp_path / "saved")

    assert [point == points[0] for point in points] == [True, True, True, False]
    assert states(study.trials) == ["FAIL"] * 7 + ["WAITING"]
