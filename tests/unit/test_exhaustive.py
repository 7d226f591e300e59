"""An exhaustive search tries every point once, however it is stopped."""

import itertools
import sqlite3

import optuna
import pytest
from harness.searching import NoTrial, extended, journal, open_study, optimize, searching
from harness.simulation import SimulatedCluster

from optuna_mn._failure import Failure
from optuna_mn._outcome import Completed, Failed
from optuna_mn._trial_spec import TrialCall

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
        assert search.start() is NoTrial.NOT_YET
        search.finish(started[0], Failed(Failure.of(KeyboardInterrupt(), 0)))
        retry = search.start()
        search.finish(retry, Completed(suggest(retry.trial)))

        assert search.start() is NoTrial.TOTAL_REACHED
    assert points(study) == POINTS


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("slots", [2, 4, 5])
def test_trials_that_run_at_once_repeat_no_point(sampler, slots):
    def objective(trial):
        yield 0.5
        for name, values in SPACE.items():
            yield TrialCall("suggest_int", (name, 0, values[-1]))
        yield 10
        return 0

    cluster = SimulatedCluster({"a": slots})
    cluster.study.sampler = SAMPLERS[sampler](0)

    assert cluster.optimize(objective) is None

    assert (points(cluster.study), len(cluster.states)) == (POINTS, len(POINTS))
    # As in Optuna, one more call runs one more trial.
    assert (cluster.optimize(objective), len(cluster.states)) == (None, len(POINTS) + 1)


def test_a_point_that_a_dead_job_with_no_heartbeats_holds_is_still_tried():
    def job():
        return open_study(journal("study.log"), sampler=SAMPLERS["grid"](0))

    with searching(job()) as (_, search):
        search.start()
    optimize(study := job(), suggest)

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
