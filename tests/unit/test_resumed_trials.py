"""An interrupted trial keeps one curve, and is given up only if it does not advance."""

import math

import optuna
import pytest
from harness.jobs import states
from harness.searching import extended, open_study, optimize, searching

import optuna_mn
from optuna_mn._storage.retries import Retry


@pytest.fixture(params=["sqlite:///study.db", "study.journal", None, *extended("postgresql")])
def storage(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return request.getfixturevalue("database") if request.param == "postgresql" else request.param


class AlwaysPrunes(optuna.pruners.BasePruner):
    def prune(self, study, trial):
        self.saw = dict(trial.intermediate_values)
        return True


def interrupt_after(study, steps, value=1.0, max_retries=3):
    def objective(trial):
        trial.suggest_float("x", 0, 1)
        for step in steps:
            trial.report(value, step)
        raise KeyboardInterrupt

    optimize(study, objective, retry=Retry(max_retries))


def test_a_retry_replaces_inherited_steps_and_is_not_pruned_before_a_new_one(storage):
    study = open_study(storage, pruner=AlwaysPrunes())
    interrupt_after(study, range(3))
    answers = []

    def objective(trial):
        answers.append(trial.should_prune())
        for step, value in [(1, math.inf), (2.0, "2"), (3, 2)]:
            trial.report(value, step=step)
            answers.append(trial.should_prune())
        with pytest.warns(UserWarning, match="already reported"):
            trial.report(9, 2)
        with pytest.raises(TypeError, match="supposed to be a float"):
            trial.report(None, 0)
        return 0

    optimize(study, objective, 1)

    assert answers == [False, False, False, True]
    whole = {0: 1, 1: math.inf, 2: 2, 3: 2}
    assert study.pruner.saw == whole
    assert [trial.intermediate_values for trial in study.trials] == [{0: 1, 1: 1, 2: 1}, whole]


def test_a_trial_that_advances_outlasts_any_number_of_interruptions(storage):
    study = open_study(storage, max_retries=1)

    for step in range(6):
        interrupt_after(study, [step], value=step, max_retries=1)

    assert states(study.trials) == ["FAIL"] * 6 + ["WAITING"]
    assert study.trials[-1].intermediate_values == {step: step for step in range(6)}
    assert study.trials[-1].system_attrs["retry_history"] == list(range(6))


@pytest.mark.parametrize(
    ("max_retries", "attempts"),
    [
        (0, [[0]]),
        (2, [[], [], []]),
        (2, [[0, 2], [0, 2], [1], []]),
        (1, [[0], [], [1], [2], [2]]),
    ],
)
def test_only_an_attempt_with_no_new_step_counts(max_retries, attempts, tmp_path):
    study = open_study(tmp_path / "journal", max_retries=max_retries)

    for steps in attempts:
        interrupt_after(study, steps)
    with searching(study):
        pass

    assert states(study.trials) == ["FAIL"] * len(attempts)
    assert len({trial.params["x"] for trial in study.trials}) == 1


def test_a_retry_of_an_earlier_release_keeps_its_count(tmp_path):
    study = open_study(tmp_path / "journal")
    attrs = {"retry_history": [5, 6, 7]}
    study.add_trial(optuna.create_trial(state=optuna.trial.TrialState.WAITING, system_attrs=attrs))

    interrupt_after(study, [])

    assert states(study.trials) == ["FAIL"]


def test_ask_gives_a_retry_that_goes_on_likewise(tmp_path):
    interrupt_after(open_study(tmp_path / "journal"), range(2))
    cluster = optuna_mn.Cluster("torch", ranks=1, log_dir=tmp_path)
    study = optuna_mn.load_study(
        study_name="test", storage=tmp_path / "journal", comm=cluster, pruner=AlwaysPrunes()
    )

    trial = study.ask()
    trial.report(5, 1)

    assert not trial.should_prune()
    assert study.tell(trial, 0).intermediate_values == {0: 1, 1: 5}


def test_a_retry_goes_ahead_of_the_enqueued_trials(storage):
    study = open_study(storage)
    for x in (0.1, 0.2, 0.3):
        study.enqueue_trial({"x": x})
    interrupt_after(study, [0])
    order = []

    optimize(study, lambda trial: order.append(trial.suggest_float("x", 0, 1)) or 0, 3)

    assert order == [0.1, 0.2, 0.3]


def test_another_job_sees_a_replaced_report_while_the_retry_runs(storage):
    storage = storage or optuna.storages.InMemoryStorage()
    ours, theirs = open_study(storage), open_study(storage)
    interrupt_after(ours, range(3))

    with searching(ours) as (store, search), searching(theirs) as (other, _):
        retry, seen = search.start().trial, []
        for step in (3, 1, 2):
            retry.report(5, step)
            store.flush()
            other.refresh()
            seen.append(list(theirs.trials[1].intermediate_values.values()))

    assert seen == [[1, 1, 1, 5], [1, 5, 1, 5], [1, 5, 5, 5]]
