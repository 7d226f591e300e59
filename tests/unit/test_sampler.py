"""`CurveSampler`: Optuna's contract, and what it learns from."""

import copy
import math
import pickle
import statistics

import numpy as np
import optuna
import pytest
from optuna.testing import pytest_samplers
from optuna.trial import TrialState

from optuna_mn import CurveSampler, HalvingPruner
from optuna_mn._sampling import model, ranking
from optuna_mn._sampling.space import Space

UNIT = optuna.distributions.FloatDistribution(0, 1)
NAN = math.nan


@pytest.fixture(autouse=True)
def quiet():
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    yield
    optuna.logging.set_verbosity(before)


class TestOptunasContract(
    pytest_samplers.BasicSamplerTestCase,
    pytest_samplers.RelativeSamplerTestCase,
    pytest_samplers.MultiObjectiveSamplerTestCase,
):
    @pytest.fixture
    def sampler(self):
        return CurveSampler


def new_study(seed=0, **arguments):
    return optuna.create_study(
        sampler=CurveSampler(seed), **{"pruner": HalvingPruner()} | arguments
    )


def train(trial, loss, epochs=10):
    for epoch in range(epochs):
        trial.report(loss + 1 / (1 + epoch), epoch)
        if trial.should_prune():
            raise optuna.TrialPruned
    return loss


def bowl(trial, parameters=3):
    return sum((trial.suggest_float(f"x{n}", 0, 1) - 0.3) ** 2 for n in range(parameters))


def add(study, x, state, reports=(), call=None, **user_attrs):
    state, placement = TrialState[state], {"optuna_mn:placement": [{"period": [call, 1]}]}
    trial = optuna.create_trial(
        state=state,
        value=reports[-1] if state == TrialState.COMPLETE else None,
        params={"x": x},
        distributions={"x": UNIT},
        intermediate_values=dict(enumerate(reports)),
        user_attrs=user_attrs,
        system_attrs=placement if call else {},
    )
    study.add_trial(trial)


def next_points(study, count=15):
    """What the sampler would choose next, for several seeds."""
    copies = [copy.deepcopy(study) for _ in range(count)]
    for seed, each in enumerate(copies):
        each.sampler = CurveSampler(seed)
    return [each.ask().suggest_float("x", 0, 1) for each in copies]


@pytest.mark.parametrize("direction", ["minimize", "maximize"])
@pytest.mark.parametrize("state", ["RUNNING", "PRUNED", "COMPLETE"])
def test_it_learns_from_reports_before_any_result(state, direction):
    study, sign = new_study(direction=direction), 1 if direction == "minimize" else -1
    for x in np.linspace(0, 1, 60).tolist():
        add(study, x, state, [-sign * x, sign * abs(x - 0.7)])

    assert statistics.median(abs(x - 0.7) for x in next_points(study)) < 0.1


def test_later_stages_reorder_only_the_trials_that_have_reached_them():
    second, fourth = [1, 2, 3, 4, NAN, NAN], [9, NAN, 5, NAN, NAN, NAN]
    results = [NAN, NAN, 7, NAN, NAN, 8]
    places = ranking.places_of(np.array([second, fourth, results]))

    assert ranking.order_of(places, np.zeros(6))[0].tolist() == [2, 5, 1, 0, 3]
    violations = np.array([0, ranking.WORST, 2, 1, ranking.WORST, 0])
    order, shares = ranking.order_of(places, violations)
    assert (order.tolist(), shares[-1]) == ([5, 0, 3, 2, 1, 4], shares[-2])


FAILURE = "optuna_mn:failure"


@pytest.mark.parametrize(
    ("state", "reports", "call", "user_attrs", "is_avoided"),
    [
        ("FAIL", [], 1, {}, True),
        ("FAIL", [-9, -9], 1, {FAILURE: {"type": "TrialTimeoutError"}}, True),
        ("PRUNED", [-9, -9, NAN], 1, {}, True),
        ("FAIL", [9, 9], 1, {FAILURE: {"type": "SystemExit", "interrupted": True}}, False),
        ("FAIL", [], 1, {FAILURE: {"type": "OtherMpiError"}}, False),
        ("PRUNED", [9, 9], 1, {"optuna_mn:stopped": "Stopped."}, False),
        ("FAIL", [], 2, {}, False),
    ],
)
def test_only_a_trials_own_failure_in_a_call_that_works_keeps_it_away(
    state, reports, call, user_attrs, is_avoided
):
    study = new_study()
    for x in np.linspace(0.6, 1, 15).tolist():
        add(study, x, state, reports, call, **user_attrs)
    for x in np.linspace(0, 0.5, 15).tolist():
        add(study, x, "COMPLETE", [1 - x] * 2, call=1)

    beyond = sum(x > 0.6 for x in next_points(study))

    assert beyond == 0 if is_avoided else beyond >= 4


@pytest.mark.parametrize("objectives", [1, 2])
@pytest.mark.parametrize("where", ["region", "choice"])
@pytest.mark.parametrize("how", ["raises", "returns nan"])
def test_far_fewer_trials_fail_than_at_random(how, where, objectives):
    def objective(trial):
        x, y = trial.suggest_float("x", 0, 1), trial.suggest_float("y", 0, 1)
        kind = trial.suggest_categorical("kind", ["small", "large", "huge"])
        if not (x + y > 1.18 if where == "region" else kind == "huge"):
            return [2 - x - y + (x - y) ** 2, x][:objectives]
        if how == "raises":
            raise MemoryError
        return [NAN] * objectives

    study = new_study(directions=["minimize"] * objectives)
    study.optimize(objective, 120, catch=MemoryError)

    # At random a third would fail.
    assert sum(trial.state == TrialState.FAIL for trial in study.trials[30:]) <= 90 / 6


def test_infeasible_trials_rank_below_feasible_ones():
    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        trial.set_constraint("size", 0.6 - x)
        return x + bowl(trial, 1)

    study = new_study()
    study.optimize(objective, 70)

    assert study.best_params["x"] == pytest.approx(0.6, abs=0.02)
    assert statistics.median(trial.params["x"] for trial in study.trials[30:]) > 0.55


@pytest.mark.parametrize("reports", [False, True])
def test_it_refines(reports):
    study = new_study()
    study.optimize(lambda trial: train(trial, bowl(trial, 5)) if reports else bowl(trial, 5), 200)

    # Random sampling reaches about 0.07.
    assert study.best_value < (5e-3 if reports else 1e-4)


def test_it_finds_the_best_branch_of_a_conditional_space():
    def objective(trial):
        if trial.suggest_categorical("optimizer", ["adam", "sgd", "lion"]) != "sgd":
            return 0.2 + trial.suggest_float("beta", 0, 1)
        layers = trial.suggest_int("layers", 1, 3)
        widths = [trial.suggest_float(f"width{n}", 0, 1) for n in range(layers)]
        return abs(layers - 2) / 10 + statistics.fmean(abs(width - 0.4) for width in widths)

    study = new_study()
    study.optimize(objective, 120)

    assert (study.best_params["layers"], study.best_value < 0.01) == (2, True)


def test_it_follows_a_range_that_changes_or_depends_on_another_parameter():
    def objective(trial, high):
        low = trial.suggest_float("low", 0, high)
        return -trial.suggest_float("x", low, low + 1)

    study = new_study()
    for high in (1, 50, 0.01):
        study.optimize(lambda trial, high=high: objective(trial, high), 30)

    assert study.best_value < -48
    assert all(0 <= t.params["x"] - t.params["low"] <= 1 + 1e-9 for t in study.trials)
    assert max(trial.params["low"] for trial in study.trials[60:]) <= 0.01


def test_it_takes_odd_values_and_spaces():
    choices, results = [None, NAN, True, "", 2.5], [math.inf, -math.inf, 0, 0, 1e308, -1e308]

    def objective(trial):
        trial.suggest_categorical("choice", choices)
        trial.suggest_int("huge", -(2**62), 2**62)
        trial.suggest_float("tiny", 1e-300, 1e300, log=True)
        trial.suggest_float("fine", 0, 1e6, step=1e-6)
        trial.suggest_int("one", 3, 3)
        for step in range(trial.number % 5):
            trial.report([*results, NAN][(trial.number + step) % 7], step)
        if trial.number % 11 == 0:
            raise optuna.TrialPruned
        return results[trial.number % 6]

    study = new_study()
    study.enqueue_trial({"tiny": 1, "unknown": [1]})
    with np.errstate(divide="raise", over="raise", invalid="raise"):
        study.optimize(objective, 60)

    assert len({trial.params["huge"] for trial in study.trials}) > 20


def points_of(study):
    return [trial.params for trial in study.trials]


def test_a_seed_makes_a_new_study_reproducible():
    def search(seed):
        study = new_study(seed)
        study.optimize(lambda trial: train(trial, bowl(trial)), 25)
        return points_of(study)

    assert search(1) == search(1) != search(2)
    assert search(None) != search(None)


@pytest.mark.parametrize("seed", [-1, 1.5, "1", True])
def test_a_seed_is_a_whole_number(seed):
    with pytest.raises((TypeError, ValueError), match="`seed` must be a whole number, 0 or more"):
        CurveSampler(seed)


@pytest.mark.parametrize("pruner", [HalvingPruner, optuna.pruners.HyperbandPruner])
def test_it_works_on_threads_and_after_pickling_and_in_a_second_study(pruner):
    study = new_study(pruner=pruner())
    study.optimize(lambda trial: train(trial, bowl(trial)), 40, n_jobs=3)
    copied = pickle.loads(pickle.dumps(study))
    copied.optimize(lambda trial: train(trial, bowl(trial)), 60)
    second = optuna.create_study(sampler=study.sampler)
    second.optimize(lambda trial: trial.suggest_int("other", 1, 12), 12)

    assert copied.best_value < 0.02
    assert sorted(trial.value for trial in second.trials) == list(range(1, 13))


def test_a_large_study_is_cut_down_to_its_best_and_its_latest_trials():
    study, rng = new_study(), np.random.default_rng(0)
    for x in [*np.linspace(0.68, 0.72, 20), *rng.uniform(0, 0.5, 2100)]:
        add(study, float(x), "COMPLETE", [abs(float(x) - 0.7)])
    study.optimize(lambda trial: abs(trial.suggest_float("x", 0, 1) - 0.7), 20)

    assert study.sampler._planner._observations._count < 1600
    assert sum(trial.value < 0.01 for trial in study.trials[-20:]) >= 5


def test_a_fit_finds_the_parameter_that_matters():
    rng, space = np.random.default_rng(0), Space(dict.fromkeys("abcd", UNIT))
    rows, others = space.random(60, rng), space.random(50, rng)

    def truth(rows):
        return np.sin(7 * rows[:, 0] * rows[:, 1])

    data, settings = model.Data(rows, truth(rows), np.ones(60)), model.Settings.initial(4)
    for _ in range(5):
        settings = model.fitted(space, settings, data)
    mean, deviation = model.Model(space, settings, data, others[:1]).predict(others)

    assert 3 * settings.length_scales[:2].max() < settings.length_scales[2:].min()
    assert np.abs(mean - truth(others)).mean() < 0.1
    assert deviation[0] < deviation[1:].mean()
