"""An exhaustive search tries every point once, however it is stopped."""

import itertools
import sqlite3

import optuna
import pytest
from harness.searching import NoTrial, extended, open_study, optimize, searching

from optuna_mn._failure import Failure
from optuna_mn._outcome import Completed, Failed

SPACE = {"a": [0, 1], "b": [0, 1, 2]}
POINTS = list(itertools.product(*SPACE.values()))
SAMPLERS = {
    "brute force": lambda seed: optuna.samplers.BruteForceSampler(seed),
    "grid": lambda seed: optuna.samplers.GridSampler(SPACE),
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def suggest(trial, how_many=2):
    return sum(trial.suggest_int(name, 0, SPACE[name][-1]) for name in list(SPACE)[:how_many])


def points(study):
    complete = study.get_trials(states=[optuna.trial.TrialState.COMPLETE])
    return sorted((trial.params["a"], trial.params["b"]) for trial in complete)


def let_heartbeats_lapse():
    with sqlite3.connect("study.db") as database:
        database.execute("UPDATE trial_heartbeats SET heartbeat = '2020-01-01 00:00:00'")
    database.close()


@pytest.mark.parametrize("suggestions", [0, 1, 2])
@pytest.mark.parametrize("signal", ["SIGTERM", "SIGKILL"])
@pytest.mark.parametrize("before", [2, *extended(4)])
@pytest.mark.parametrize("sampler", ["brute force", *extended("grid")])
def test_it_resumes_in_full(sampler, before, signal, suggestions):
    def job(seed):
        return open_study("sqlite:///study.db", 0.3, sampler=SAMPLERS[sampler](seed))

    optimize(job(0), suggest, before)
    with searching(job(1)) as (store, search):
        running = search.start()
        suggest(running.trial, suggestions)
        store.flush()
        if signal == "SIGTERM":
            search.finish(running, Failed(Failure.of(KeyboardInterrupt(), 0)))

    def lapse_when_only_that_point_is_left(study, trial):
        if len(points(study)) >= 5:
            let_heartbeats_lapse()

    study = job(2)
    optimize(study, suggest, total_trials=6, callbacks=[lapse_when_only_that_point_is_left])

    assert points(study) == POINTS


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_it_does_not_end_while_one_of_its_trials_may_be_lost(sampler):
    study = open_study("sqlite:///study.db", sampler=SAMPLERS[sampler](0))
    with searching(study) as (_, search):
        started = [search.start() for _ in POINTS]
        values = [suggest(running.trial) for running in started]
        for running, value in zip(started[1:], values[1:], strict=True):
            search.finish(running, Completed(value))
        if sampler == "brute force":
            assert search.start() is NoTrial.NOT_YET
        search.finish(started[0], Failed(Failure.of(KeyboardInterrupt(), 0)))
        retry = search.start()
        search.finish(retry, Completed(suggest(retry.trial)))

        assert search.start() is NoTrial.TOTAL_REACHED
    assert points(study) == POINTS


def test_a_trial_that_was_given_up_between_two_suggestions_does_not_break_later_runs():
    def interrupted(trial):
        suggest(trial, 1)
        raise KeyboardInterrupt

    def job(seed):
        return open_study(
            "sqlite:///study.db", max_retries=0, sampler=SAMPLERS["brute force"](seed)
        )

    optimize(job(0), suggest, 5)
    optimize(job(1), interrupted)
    optimize(study := job(2), suggest)

    assert points(study) == POINTS
