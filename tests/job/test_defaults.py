"""The default sampler and pruner, the baseline and `learn_from`, in real searches."""

import math
import re

import optuna
import pytest

import optuna_mn


def small(trial, comm):
    size = trial.suggest_int("size", 1, 4)
    loss = size + trial.suggest_categorical("share", [0, 0.25, 0.5])
    for epoch in range(6):
        trial.report(loss, epoch)
        if trial.should_prune():
            raise optuna.TrialPruned
    return loss


def test_trials_that_run_at_once_on_the_defaults_repeat_no_point(either_mode):
    def script(me):
        study = optuna_mn.create_study(
            storage=me.url,
            comm=me.cluster() if kind.startswith("cluster") else None,
            ranks_per_trial=2,
            baseline={"size": 4, "share": 0.5},
        )
        study.optimize(small, 12)
        return type(study.sampler).__name__, type(study.pruner).__name__

    kind = either_mode.kind
    job = either_mode(script, 4)

    assert job.value == ("CurveSampler", "HalvingPruner")
    assert len({str(trial.params) for trial in job.trials}) == 12
    assert (job.trials[0].value, "PRUNED" in job.states) == (4.5, True)


def test_a_study_of_the_users_own_keeps_optunas_defaults(mpich):
    def script(me):
        study = optuna_mn.MultiNodeStudy(optuna.create_study())
        return type(study.sampler).__name__, type(study.pruner).__name__

    assert mpich(script, 2).value == ("TPESampler", "MedianPruner")


def test_a_study_learns_from_an_earlier_one_and_a_bad_name_is_an_error_on_every_rank(mpich):
    def script(me):
        old = optuna_mn.create_study()
        old.optimize(lambda trial, comm: trial.suggest_int("size", -1, 8), 10)
        with pytest.raises(ValueError, match="names the study 'old', but this storage holds only"):
            optuna_mn.create_study(storage=me.url, learn_from="old")
        optuna_mn.create_study(storage=me.url, study_name="new")
        study = optuna_mn.load_study(storage=me.url, study_name="new", learn_from=old)
        study.optimize(small, 8)

    job = mpich(script, 2)

    assert job.value is None
    assert [trial.params["size"] for trial in job.trials] == [1, 1, 1, 2, 3, 4, 4, 4]


def test_a_search_beside_a_region_that_fails_reaches_its_total(mpi_cluster):
    def script(me):
        def objective(trial, comm):
            width = trial.suggest_int("width", 64, 4096, log=True)
            lr = trial.suggest_float("lr", 1e-5, 1, log=True)
            if width > 1700:
                raise MemoryError
            return math.nan if lr > 0.1 else (math.log10(lr) + 1.5) ** 2 + 50 / math.sqrt(width)

        study = optuna_mn.create_study(storage=me.url, comm=me.cluster(), ranks_per_trial=1)
        study.optimize(objective, total_trials=100, catch=MemoryError)

    job = mpi_cluster(script, 2)

    assert (job.value, job.states.count("COMPLETE")) == (None, 100)
    # At random, 37% would fail.
    assert job.states.count("FAIL") < 0.25 * len(job.states)


def test_one_line_says_why_no_trial_is_run(either_mode):
    def script(me):
        study = me.study(ranks_per_trial=1)
        for limits in [{"total_trials": 3}, {"total_trials": 2}, {"n_trials": 0}, {"timeout": -1}]:
            study.optimize(lambda trial, comm: 0, **limits)
        return len(study.trials)

    job = either_mode(script, 2)

    assert job.value == 3
    assert re.findall(r"No trial is run, since (.*?)\.", job.output) == [
        "the study already has 3 complete or pruned trial(s), and its total is 2",
        "`n_trials` is 0",
        "`timeout` is -1",
    ]
