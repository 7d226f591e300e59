"""`baseline` and `learn_from`, and the errors that lead to `learn_from`."""

import concurrent.futures

import numpy as np
import optuna
import pytest
from harness.jobs import states
from harness.searching import extended, logged, open_study, optimize

from optuna_mn import CurveSampler
from optuna_mn._search.checkpoints.retention import Keep
from optuna_mn._search.trials import trial_calls
from optuna_mn._search.trials.first_trials import FirstTrials
from optuna_mn._storage.retries import Retry


@pytest.fixture(params=["sqlite:///study.db", "study.journal", None, *extended("postgresql")])
def storage(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if request.param == "postgresql":
        return request.getfixturevalue("database")
    return request.param or optuna.storages.InMemoryStorage()


def start(storage, baseline=None, learn_from=None, name="test", **arguments):
    study = open_study(storage, name=name, **arguments)
    FirstTrials.checked(baseline, learn_from, study._storage, name).add_to(study)
    return study


def x_of(trial):
    return trial.suggest_float("x", 0, 10)


def test_the_baseline_runs_first_and_once_and_no_pruner_ends_it_or_its_retry(storage):
    def objective(trial):
        x = x_of(trial)
        for step in range(1 + trial.number):
            trial.report(x, step)
        if trial.should_prune():
            raise optuna.TrialPruned
        if trial.number == 1:
            raise KeyboardInterrupt
        return x

    pruner = optuna.pruners.ThresholdPruner(upper=-1)
    open_study(storage).enqueue_trial({"x": 1})
    for _ in range(3):
        study = start(storage, {"x": np.float32(7)}, pruner=pruner)
        optimize(study, objective, 1, retry=Retry(3))

    assert states(study.trials) == ["PRUNED", "FAIL", "COMPLETE"]
    assert [trial.params["x"] for trial in study.trials] == [1, 7, 7]


@pytest.mark.parametrize("storage", ["sqlite:///study.db", "study.journal"], indirect=True)
def test_jobs_that_start_together_add_each_trial_once(storage):
    optimize(open_study(storage, name="old"), x_of, 10)
    open_study(storage)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: start(storage, {"x": 7}, "old"), range(4)))

    assert states(open_study(storage).trials) == ["WAITING"] * 9


def test_they_are_added_again_only_if_they_failed_before_anything_had_worked(storage):
    def start_and_run(objective, count):
        optimize(study := start(storage, {"x": 7}, "old"), objective, count)
        return study.trials

    optimize(old := open_study(storage, name="old"), x_of, 2)
    start_and_run(lambda trial: x_of(trial) * np.nan, 1)
    trials = start_and_run(x_of, 1)
    assert states(trials) == ["FAIL", "WAITING", "WAITING", "COMPLETE"]
    assert trials[-1].value == 7

    optimize(old, x_of, 5)
    assert len(start_and_run(x_of, 0)) == 4


def test_keep_checkpoints_spares_the_baseline(storage, tmp_path):
    def objective(trial):
        (tmp_path / trial_calls.system_attrs_of(trial)["optuna_mn:checkpoint"]).mkdir(parents=True)
        return -trial.number

    optimize(start(storage, {"x": 7}), objective, 4, checkpoint_dir=tmp_path, keep=Keep(1))

    assert sorted(path.name for path in tmp_path.glob("*/trial-*")) == ["trial-0", "trial-3"]


def test_a_baselines_misspelt_name_or_missing_choice_is_named():
    with logged() as log:
        optimize(start(None, {"z": 7}), x_of, 1)
    assert "The baseline sets ['z'], which trial 0 never asked for" in "".join(log)

    with pytest.raises(ValueError, match=r"""'kind' is one of \["a", "b"\], so it cannot be 'c'"""):
        optimize(start(None, {"kind": "c"}), lambda t: t.suggest_categorical("kind", ["a", "b"]))


@pytest.mark.parametrize("sampler", [CurveSampler, optuna.samplers.TPESampler])
def test_the_eight_best_configurations_run_again_within_the_new_space(storage, sampler):
    def before(trial):
        trial.suggest_categorical("kind", ["gone", "kept", 3])
        trial.suggest_float("share", 0, 1)
        return trial.suggest_int("x", 0, 20)

    def now(trial):
        trial.suggest_categorical("kind", ["kept", "3", "new"])
        trial.suggest_float("share", 0, 1, step=0.25)
        trial.suggest_float("extra", 2, 3)
        return -trial.suggest_int("x", 6, 11)

    old = open_study(storage, name="old", direction="maximize")
    for x in [*range(13), 12]:
        old.enqueue_trial({"x": x, "kind": ["kept", "gone", 3][x % 3], "share": 0.3})
    optimize(old, before, 14)
    for _ in range(2):
        study = start(storage, learn_from="old", sampler=sampler())
        optimize(study, now, 4)

    params = [trial.params for trial in study.trials]
    assert [-trial.value for trial in study.trials] == [11, 11, 10, 9, 8, 7, 6, 6]
    assert [each["kind"] for each in params[::3] + params[1::3]] == ["kept"] * 3 + ["3"] * 3
    assert {each["share"] for each in params} == {0.25}
    assert all(2 <= each["extra"] <= 3 for each in params)


def test_pruned_trials_follow_complete_ones_and_failed_ones_are_left_out():
    old, space = optuna.create_study(), {"x": optuna.distributions.IntDistribution(0, 9)}
    ends = [("PRUNED", [1, 1]), ("PRUNED", [5] * 4), ("FAIL", [0] * 9), ("COMPLETE", [9])]
    for x, (state, curve) in enumerate([*ends, ("PRUNED", [0, np.nan]), ("RUNNING", [0, 0])]):
        trial = optuna.create_trial(
            state=optuna.trial.TrialState[state],
            value=9 if state == "COMPLETE" else None,
            params={"x": x},
            distributions=space,
            intermediate_values=dict(enumerate(curve)),
        )
        old.add_trial(trial)

    assert FirstTrials.checked({"x": 1}, old, None, "new").learned == [{"x": 3}, {"x": 0}]


def test_with_several_objectives_one_front_follows_another():
    old = optuna.create_study(directions=["minimize", "maximize"])
    for x, values in enumerate([(3, 0), (1, 1), (2, 2), (2, 1)]):
        old.enqueue_trial({"x": x})
        old.optimize(lambda trial, values=values: (x_of(trial), values)[1], 1)

    assert [each["x"] for each in FirstTrials.checked(None, old, None, "").learned] == [1, 2, 3, 0]


@pytest.mark.parametrize(
    ("baseline", "learn_from", "words"),
    [
        ([("x", 1)], None, "`baseline` must be a dict"),
        ({1: 1}, None, "`baseline` must be a dict"),
        ({"x": len}, None, "`baseline` may hold only"),
        (None, 3, "`learn_from` must be a study"),
        (None, "new", "itself. Give the new study another name"),
        (None, "odl", r"holds only \['old'\]"),
        (None, "old", "no complete or pruned trial"),
    ],
)
def test_bad_input_is_refused(baseline, learn_from, words):
    storage = optuna.create_study(study_name="old")._storage

    with pytest.raises((TypeError, ValueError), match=words):
        FirstTrials.checked(baseline, learn_from, storage, "new")


@pytest.mark.parametrize("sampler", [CurveSampler, optuna.samplers.TPESampler])
@pytest.mark.parametrize(
    ("suggest", "now"),
    [
        (lambda trial: trial.suggest_categorical("x", [1, 2, 3]), r"one of \[1, 2, 3\]"),
        (lambda trial: trial.suggest_categorical("x", [2, 3]), r"one of \[2, 3\]"),
        (lambda trial: trial.suggest_int("x", 1, 4, log=True), "an integer from 1 to 4 in logs"),
    ],
)
def test_a_parameter_that_has_changed_its_kind_or_choices_is_named(storage, sampler, suggest, now):
    study = open_study(storage, sampler=sampler())
    optimize(study, lambda trial: trial.suggest_categorical("x", [1, 2]), 11)

    words = rf"'x' is now {now}, but in earlier trials it is one of \[1, 2\].*`learn_from='test'`"
    with pytest.raises(ValueError, match=words):
        optimize(study, suggest, 1)
