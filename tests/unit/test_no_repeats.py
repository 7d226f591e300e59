"""Our samplers repeat no point while the space has another."""

import collections
import itertools
import random

import optuna
import pytest
from harness.searching import NoTrial, extended, open_study, optimize, searching
from harness.simulation import SimulatedCluster
from optuna.distributions import FloatDistribution, IntDistribution

from optuna_mn import CurveSampler
from optuna_mn._failure import Failure
from optuna_mn._outcome import Completed, Failed
from optuna_mn._sampling import planning
from optuna_mn._sampling.grid import Grid
from optuna_mn._sampling.points import is_met
from optuna_mn._trial_spec import TrialCall


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def flat(trial, most=3):
    kind = trial.suggest_categorical("kind", ["a", "b", None])
    size = trial.suggest_int("size", 1, most, log=True)
    return (kind == "a") + size + trial.suggest_float("share", 0, 0.3, step=0.1)


def conditional(trial):
    if trial.suggest_categorical("optimizer", ["adam", "sgd"]) == "adam":
        return 0
    layers = trial.suggest_int("layers", 1, 3)
    return sum(trial.suggest_int(f"width{n}", 1, 3) for n in range(layers))


def dependent(trial):
    low = trial.suggest_int("low", 1, 7)
    return trial.suggest_int("high", low, 7)


def counts(study):
    return collections.Counter(str(trial.params) for trial in study.trials)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("objective", "size"), [(flat, 36), (conditional, 40), (dependent, 28)])
def test_a_small_space_is_used_up_before_any_point_is_repeated(objective, size, seed):
    study = optuna.create_study(sampler=CurveSampler(seed))

    study.optimize(objective, size)
    assert len(counts(study)) == size

    study.optimize(objective, 5)
    assert max(counts(study).values()) == 2


@pytest.mark.parametrize("seed", range(3))
def test_a_wider_range_is_used_up_too_in_any_later_process(seed):
    study = optuna.create_study(sampler=CurveSampler(seed))
    study.optimize(flat, 36)
    for _ in range(6):
        study.sampler = CurveSampler(seed)
        study.optimize(lambda trial: flat(trial, 5), 4)

    assert len(counts(study)) == 60


def test_the_corner_of_a_continuous_space_is_tried_once_and_just_inside_it():
    study = optuna.create_study(sampler=CurveSampler(0))
    study.optimize(
        lambda t: t.suggest_float("x", 0, 1) + t.suggest_float("y", 1e-3, 1, log=True), 60
    )

    assert (len(counts(study)), study.best_value) == (60, pytest.approx(1e-3, rel=0.01))
    assert min(trial.params["x"] for trial in study.trials) > 0


def test_a_failed_point_is_the_last_to_be_repeated():
    def objective(trial):
        return 1 / (trial.suggest_int("x", 0, 5) % 2)

    study = optuna.create_study(sampler=CurveSampler(0))
    study.optimize(objective, 15, catch=ZeroDivisionError)

    assert [counts(study)[str({"x": x})] for x in range(6)] == [1, 4] * 3


def test_the_points_of_a_call_in_which_all_failed_are_tried_again():
    def objective(trial):
        x = yield TrialCall("suggest_int", ("x", 1, 6))
        yield 1
        return x / divisor

    cluster, divisor = SimulatedCluster({"a": 1}), 0
    cluster.study.sampler = CurveSampler(0)
    cluster.optimize(objective, 5, catch=(ZeroDivisionError,))
    assert len(counts(cluster.study)) == 5

    divisor = 1
    cluster.optimize(objective, 6)
    assert sorted(trial.value for trial in cluster.study.trials[5:]) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("slots", [5, 24])
def test_trials_whose_suggestions_take_turns_repeat_no_point(slots):
    def objective(trial):
        total = 0
        for name, high in (("a", 2), ("b", 4), ("c", 3)):
            total += yield TrialCall("suggest_int", (name, 1, high))
        yield rng.uniform(5, 10)
        return total

    cluster, rng = SimulatedCluster({"a": slots}), random.Random(0)
    cluster.study.sampler = CurveSampler(0)

    assert cluster.optimize(objective, 24) is None
    assert len(counts(cluster.study)) == 24


@pytest.mark.parametrize("seed", range(3))
def test_the_branch_of_a_trial_that_is_slow_to_ask_is_not_taken_for_full(seed):
    study = optuna.create_study(sampler=CurveSampler(seed))
    slow = study.ask()
    slow.suggest_categorical("kind", ["a", "b", None])

    study.optimize(flat, 35)
    flat(slow)

    assert len(counts(study)) == 36


@pytest.fixture(params=["study.journal", "sqlite:///study.db", *extended("postgresql")])
def storage(request):
    return request.getfixturevalue("database") if request.param == "postgresql" else request.param


def test_jobs_with_one_seed_and_old_views_of_each_other_share_no_point(storage):
    one, other = (open_study(storage, sampler=CurveSampler(0)) for _ in range(2))

    with searching(one) as (_, here), searching(other) as (_, there):
        for _ in range(18):
            started = [(search, search.start()) for search in (here, there)]
            values = [flat(running.trial) for _, running in started]
            for (search, running), value in zip(started, values, strict=True):
                search.finish(running, Completed(value))

    assert len(counts(open_study(storage))) == 36


def test_a_job_plans_again_if_another_has_taken_its_point_meanwhile(storage, monkeypatch):
    one, other = (open_study(storage, sampler=CurveSampler(0)) for _ in range(2))
    proposals = itertools.chain([1, 1], itertools.repeat(2))
    monkeypatch.setattr(planning.Planner, "propose", lambda *args: {"x": next(proposals)})

    with searching(one) as (_, here), searching(other) as (_, there):
        trials = [here.start().trial, there.start().trial]
        assert [trial.suggest_int("x", 1, 9) for trial in trials] == [1, 2]


def grid_job(high=2):
    space = {"a": IntDistribution(0, high), "b": FloatDistribution(0.1, 0.3, step=0.1)}
    return open_study("study.journal", sampler=Grid(space))


def run_grid(high=2, fails=lambda a, b: False):
    """The points that one more run of the line tries."""
    tried = []
    with searching(grid_job(high)) as (_, search):
        while (running := search.start()) is not NoTrial.TOTAL_REACHED:
            a = running.trial.suggest_int("a", 0, high)
            tried.append((a, running.trial.suggest_float("b", 0.1, 0.3, step=0.1)))
            failure = Failed(Failure.of(MemoryError(), 0, catch=(MemoryError,)))
            search.finish(running, failure if fails(*tried[-1]) else Completed(0))
    return sorted(tried)


def rows(*values):
    return list(itertools.product(values, [0.1, 0.2, 0.3]))


def test_a_grid_runs_only_the_points_that_are_new_or_had_failed():
    assert run_grid(fails=lambda a, b: a == 1) == rows(0, 1, 2)
    assert run_grid(fails=lambda a, b: (a, b) == (1, 0.3)) == rows(1)
    assert run_grid(high=4) == [(1, 0.3), *rows(3, 4)]
    assert run_grid(high=4) == run_grid(high=1) == []


@pytest.mark.parametrize("suggestions", [0, 1, 2])
def test_a_grid_takes_up_its_interrupted_and_its_enqueued_trials(suggestions):
    def interrupted(trial):
        for name, distribution in list(study.sampler._space.items())[:suggestions]:
            trial._suggest(name, distribution)
        raise KeyboardInterrupt

    optimize(study := grid_job(), interrupted)
    study.enqueue_trial({"a": 0, "b": 0.3} if study.trials[0].params.get("a") else {"a": 2})

    assert run_grid() == rows(0, 1, 2)


@pytest.mark.parametrize("slots", [2, 5, 20])
def test_a_grid_fills_its_slots_at_once_and_ends_when_it_is_used_up(slots):
    def objective(trial):
        yield 0.5
        for name in "ab":
            yield TrialCall("suggest_int", (name, 0, 2))
        yield 10
        return 0

    cluster = SimulatedCluster({"a": slots})
    cluster.study.sampler = Grid(dict.fromkeys("ab", IntDistribution(0, 2)))

    assert cluster.optimize(objective) is cluster.optimize(objective) is None
    assert list(counts(cluster.study).values()) == [1] * 9
    assert cluster.time < 5 + 11 * -(-9 // slots)


def conditional_space(rng):
    """Its distributions, its conditions, and its points."""
    space, conditions, points = {}, {}, [{}]
    for name in "abcd":
        parents = rng.sample(sorted(space), rng.randint(0, min(2, len(space))))
        conditions[name] = {each: rng.sample([0, 1], rng.randint(1, 2)) for each in parents}
        space[name] = IntDistribution(0, rng.randint(1, 2))
        extensions = [{name: value} for value in range(space[name].high + 1)]
        points = [
            point | more
            for point in points
            for more in (extensions if is_met(conditions[name], point) else [{}])
        ]
    return space, conditions, points


def run_conditional_grid(space, conditions, slots):
    def objective(trial):
        yield 0.5
        params = {}
        for name, each in space.items():
            if is_met(conditions.get(name, {}), params):
                params[name] = yield TrialCall("suggest_int", (name, each.low, each.high))
        yield 10
        return 0

    cluster = SimulatedCluster({"a": slots})
    cluster.study.sampler = Grid(space, 0, conditions)
    assert cluster.optimize(objective) is cluster.optimize(objective) is None
    return cluster


@pytest.mark.parametrize("seed", range(20))
def test_a_grid_with_conditions_tries_each_point_once(seed):
    space, conditions, points = conditional_space(rng := random.Random(seed))

    cluster = run_conditional_grid(space, conditions, rng.choice([1, 3, 8, 40]))

    tried = [sorted(trial.params.items()) for trial in cluster.study.trials]
    assert sorted(tried) == sorted(sorted(point.items()) for point in points)


def test_a_grid_whose_points_are_mostly_under_a_condition_fills_its_slots():
    space = {"a": IntDistribution(0, 1), "b": IntDistribution(1, 31)}

    cluster = run_conditional_grid(space, {"b": {"a": [1]}}, slots=32)

    assert len(cluster.study.trials) == 32
    assert cluster.time < 20
