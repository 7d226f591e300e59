"""`HalvingPruner`, on Optuna's own studies and under a search of ours."""

import copy
import math
import pickle
import random
import time

import optuna
import pytest
from harness.jobs import states
from harness.searching import extended, open_study, optimize, searching

from optuna_mn import HalvingPruner
from optuna_mn._sampling import pruner
from optuna_mn._storage.retries import Retry

NAN, INF = math.nan, math.inf


def new_study(first=None, **arguments):
    sampler = optuna.samplers.RandomSampler(0)
    return optuna.create_study(pruner=HalvingPruner(first), sampler=sampler, **arguments)


def report(trial, *values):
    for value in values:
        trial.report(value, len(trial._cached_frozen_trial.intermediate_values))
    return trial


def answers(trial, values):
    return [report(trial, value).should_prune() for value in values]


@pytest.mark.parametrize(("first", "rungs"), [(2, [2, 4, 8, 16]), (3, [3, 6, 12]), (5.0, [5, 10])])
def test_a_trial_is_judged_at_first_and_at_each_doubling_whatever_its_steps(first, rungs):
    study = new_study(first)
    report(study.ask(), *[0] * 17)
    trial, pruned_at = study.ask(), []

    for count in range(1, 18):
        trial.report(1, step=250 * count + 7)
        pruned_at += [count] * trial.should_prune()

    assert pruned_at == rungs


@pytest.mark.parametrize("direction", ["minimize", "maximize"])
@pytest.mark.parametrize(
    ("others", "own", "is_pruned"),
    [
        ([], 9, False),
        ([], NAN, False),
        ([1], 2, True),
        ([2], 1, False),
        ([1, 3], 2, True),
        ([1, 3, 4], 2, False),
        ([1, 2, 4], 3, True),
        ([1, 2, 3, 4], 2, False),
        ([1, 1, 1], 1, False),
        ([INF], NAN, True),
        ([NAN], INF, False),
        ([NAN, NAN, 1], 5, False),
        ([NAN, NAN], NAN, False),
        ([NAN, NAN, NAN, NAN, 1], NAN, True),
        ([-INF], -1e300, True),
    ],
)
def test_the_better_half_goes_on(direction, others, own, is_pruned):
    study, sign = new_study(direction=direction), 1 if direction == "minimize" else -1
    for value in others:
        report(study.ask(), 0, sign * value)

    assert answers(study.ask(), [sign * 1e9, sign * own]) == [False, is_pruned]


@pytest.mark.parametrize("state", ["RUNNING", "COMPLETE", "PRUNED"])
def test_a_trial_that_has_not_failed_competes_with_its_nth_report_in_the_order_of_steps(state):
    study = new_study()
    other = study.ask()
    for step, value in [(30, 9), (10, 9), (20, 1)]:
        other.report(value, step)
    if state != "RUNNING":
        study.tell(other, 9 if state == "COMPLETE" else None, optuna.trial.TrialState[state])

    assert answers(study.ask(), [0, 2]) == [False, True]


def add(study, state, curve, **user_attrs):
    state, reports = optuna.trial.TrialState[state], dict(enumerate(curve))
    value = 0 if state == optuna.trial.TrialState.COMPLETE else None
    study.add_trial(
        optuna.create_trial(
            state=state, value=value, intermediate_values=reports, user_attrs=user_attrs
        )
    )


def pruned_at(study, curve):
    trial = study.ask()
    return next((n for n, value in enumerate(curve, 1) if answers(trial, [value])[0]), None)


@pytest.mark.parametrize(
    ("state", "last", "user_attrs", "expected"),
    [
        ("FAIL", 0, {}, None),
        ("FAIL", NAN, {"optuna_mn:failure": {"type": "ValueError", "interrupted": False}}, None),
        ("PRUNED", NAN, {}, None),
        ("PRUNED", 0, {}, 2),
        ("PRUNED", NAN, {"optuna_mn:stopped": "Stopped."}, 2),
        ("FAIL", 0, {"optuna_mn:failure": {"type": "SystemExit", "interrupted": True}}, 2),
    ],
)
def test_a_leader_that_has_failed_by_itself_prunes_nobody(state, last, user_attrs, expected):
    study = new_study()
    add(study, state, [1, 0, 0, 0, last], **user_attrs)

    assert pruned_at(study, [9, 8, 7, 6, 5]) == expected


def test_a_failed_trial_is_the_worst_only_at_the_judgements_that_it_reached():
    study = new_study()
    add(study, "PRUNED", [1] * 5)
    for _ in range(2):
        add(study, "FAIL", [0] * 3)

    # It is the second of four, and then the second of two.
    assert pruned_at(study, [2] * 5) == 4


@pytest.mark.parametrize("bad", [NAN, INF])
@pytest.mark.parametrize(
    ("complete", "expected"),
    [([9] * 10, 6), ([9] * 5 + [NAN] + [9] * 4, 8), ([9] * 6, None), ([9] * 5, None)],
)
def test_two_diverged_reports_prune_at_once_where_a_complete_trial_has_numbers(
    bad, complete, expected
):
    study = new_study()
    add(study, "COMPLETE", complete)

    assert pruned_at(study, [0] * 4 + [bad] * 4) == expected


def test_one_nan_between_judgements_is_forgiven():
    study = new_study()
    add(study, "COMPLETE", [9] * 10)

    assert pruned_at(study, [0, 0, NAN, 0, NAN, 0, NAN, 0]) is None


def test_trials_that_diverge_are_pruned_even_if_most_do():
    study, rng = new_study(), random.Random(0)

    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        if any(answers(trial, [x])[0] if x < 0.4 else answers(trial, [NAN])[0] for _ in range(20)):
            raise optuna.TrialPruned
        return x + rng.random()

    study.enqueue_trial({"x": 0.3})
    study.optimize(objective, 50)

    diverged = [t for t in study.trials if t.params["x"] >= 0.4]
    assert len(diverged) > 20
    assert {(t.state.name, len(t.intermediate_values)) for t in diverged} == {("PRUNED", 2)}


@pytest.mark.parametrize("epochs", [4, 8, 16, 32])
def test_a_trial_is_not_pruned_after_its_last_epoch_once_one_has_completed(epochs):
    study, curve = new_study(), [0] * (epochs - 1) + [9]
    add(study, "PRUNED", [1] * epochs)
    assert pruned_at(study, curve) == epochs

    add(study, "COMPLETE", [1] * epochs)
    assert pruned_at(study, curve) is None
    # A longer trial is judged at its next report.
    assert pruned_at(study, [*curve, 9]) == epochs + 1

    add(study, "COMPLETE", [1] * (epochs + 1))
    assert pruned_at(study, curve) == epochs


@pytest.mark.parametrize(
    ("first", "lengths", "expected"),
    [
        (None, [50], 2),
        (None, [100], 4),
        (None, [1000], 64),
        (None, [90, 200, 1000], 8),
        (2, [1000], 2),
    ],
)
def test_by_default_the_early_judgements_of_long_trials_are_skipped(first, lengths, expected):
    study = new_study(first)
    for length in lengths:
        add(study, "COMPLETE", [0] * length)

    assert pruned_at(study, [1] * 80) == expected


def test_a_trial_that_asks_again_gets_the_same_answer_and_is_not_judged_twice():
    study = new_study()
    early, late = report(study.ask(), 5, 5), report(study.ask(), 6, 6)
    assert (early.should_prune(), late.should_prune()) == (False, True)

    for value in [9] * 6:
        report(study.ask(), value, value)
    assert late.should_prune()
    for value in [0] * 20:
        report(study.ask(), *[value] * 4)
    assert not early.should_prune()
    assert answers(early, [5, 5]) == [False, True]


def test_a_trial_that_asks_seldom_is_judged_at_the_last_rung_that_it_has_passed():
    study = new_study()
    report(study.ask(), *[1] * 9)

    assert report(study.ask(), 0, 2, 0).should_prune()
    assert report(study.ask(), 0, 0, 0, 2, 0, 0).should_prune()
    assert not report(study.ask(), 2, 2, 2, 0, 2, 2).should_prune()


def by_the_rule(study, trial, rung):
    """The rule, written as plainly as it can be."""

    def score(each):
        value = each.intermediate_values[sorted(each.intermediate_values)[rung - 1]]
        is_pruned = each.state == optuna.trial.TrialState.PRUNED
        has_failed = is_pruned and math.isnan(each.intermediate_values[each.last_step])
        return (1, 0) if has_failed or math.isnan(value) else (0, -value)

    scores = sorted(score(t) for t in study.trials if len(t.intermediate_values) >= rung)
    own = score(study.trials[trial.number])
    return own > scores[0 if own == (1, 0) else max(1, len(scores) // 2) - 1]


@pytest.mark.parametrize("seed", range(3))
def test_trials_that_run_at_once_are_judged_by_the_rule(seed):
    rng, study = random.Random(seed), new_study(direction="maximize")
    running = [(study.ask(), rng.sample(range(100), 9)) for _ in range(8)]
    seen = set()

    for _ in range(300):
        trial, steps = running[index := rng.randrange(8)]
        trial.report(rng.choice([NAN, INF, -INF, 0, 1, 2, 3]), steps.pop())
        rung = 9 - len(steps)
        expected = rung in (2, 4, 8) and by_the_rule(study, trial, rung)
        assert trial.should_prune() == expected
        seen.add((rung, expected))
        if expected or not steps:
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
            running[index] = (study.ask(), rng.sample(range(100), 9))

    assert seen >= {(rung, answer) for rung in (2, 4, 8) for answer in (True, False)}


@pytest.fixture(params=["sqlite:///study.db", "study.journal", None, *extended("postgresql")])
def storage(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return request.getfixturevalue("database") if request.param == "postgresql" else request.param


def test_a_retry_does_not_compete_with_its_earlier_attempt_and_is_not_judged_again(storage):
    study, seen = open_study(storage, pruner=HalvingPruner()), []

    def interrupted(trial):
        seen.append(answers(trial, [1, 1]))
        report(trial, 1, 1)
        raise KeyboardInterrupt

    def retry(trial):
        trial.report(2, 3)
        seen.append(answers(trial, [2]))
        return 0

    optimize(study, interrupted, retry=Retry(3))
    # It is better than the retry at the second report, which the retry has passed.
    study.add_trial(optuna.create_trial(value=0, intermediate_values={0: 0, 1: 0}))
    optimize(study, retry, 1)

    assert seen == [[False, False], [False]]
    assert states(study.trials) == ["FAIL", "COMPLETE", "COMPLETE"]


def test_a_trial_that_is_lost_after_it_was_told_to_stop_does_not_escape(storage):
    study, seen = open_study(storage, pruner=HalvingPruner()), []
    study.add_trial(optuna.create_trial(value=0, intermediate_values={0: 0, 1: 0, 2: 0, 3: 0}))

    def interrupted(trial):
        seen.append(answers(trial, [1, 1]))
        raise KeyboardInterrupt

    optimize(study, interrupted, retry=Retry(3))
    optimize(study, lambda trial: seen.append(answers(trial, [1])) or 0, 1)

    assert seen == [[False, True], [True]]


def test_a_retry_that_waits_counts_once(storage):
    study = open_study(storage, heartbeat_interval=None, pruner=HalvingPruner())
    others = [study.ask() for _ in range(2)]

    def interrupted(trial):
        answers(trial, [9, 9])
        raise KeyboardInterrupt

    optimize(study, interrupted, retry=Retry(3))

    assert states(study.trials) == ["RUNNING", "RUNNING", "FAIL", "WAITING"]
    # It is the second of three. It would go on as the second of four.
    assert [answers(trial, [n, n])[1] for n, trial in enumerate(others)] == [False, True]


def test_the_running_trial_of_another_job_competes(storage):
    if storage is None:
        storage = optuna.storages.InMemoryStorage()
    one, other = (open_study(storage, pruner=HalvingPruner()) for _ in range(2))

    with searching(one) as (_, search), searching(other) as (_, elsewhere):
        theirs, first, second = elsewhere.start().trial, search.start().trial, search.start().trial
        assert answers(first, [2, 2]) == [False, False]
        report(theirs, 0, 0)
        deadline = time.monotonic() + 60
        while len(one.get_trials()[0].intermediate_values) < 2:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        assert answers(second, [1, 1]) == [False, True]


@pytest.mark.parametrize("sampler", [optuna.samplers.RandomSampler, optuna.samplers.GridSampler])
def test_a_judgement_reads_only_the_trials_that_have_changed(storage, monkeypatch, sampler):
    grid = [{"x": range(20)}] if sampler is optuna.samplers.GridSampler else []
    study = open_study(storage, pruner=HalvingPruner(), sampler=sampler(*grid))
    for _ in range(30):
        add(study, "COMPLETE", [0] * 3)
    read, counts, scores = [], [], pruner._Rungs.losses_of
    monkeypatch.setattr(pruner._Rungs, "losses_of", lambda *a: read.append(1) or scores(*a))

    def objective(trial):
        read.clear()
        assert answers(trial, [1, 1, 1]) == [False, True, False]
        counts.append(len(read))
        return 0

    optimize(study, objective, 4)

    assert counts[0] > 30
    assert len(counts) == 4 and max(counts[1:]) <= 3


def test_it_works_on_threads_and_after_pickling_and_in_a_second_study():
    def objective(trial):
        if any(answers(trial, [trial.number] * 4)):
            raise optuna.TrialPruned
        return 0

    study = new_study()
    study.optimize(objective, 1)
    study.optimize(objective, 20, n_jobs=4)
    assert states(study.trials).count("PRUNED") >= 15

    for copied in (pickle.loads(pickle.dumps(study)), copy.deepcopy(study)):
        assert answers(copied.ask(), [99, 99]) == [False, True]
    second = optuna.create_study(pruner=study.pruner)
    assert answers(second.ask(), [99, 99]) == [False, False]


@pytest.mark.parametrize("first", [1, 0, -2, 2.5, NAN, INF, True, "2"])
def test_first_must_be_a_whole_number_from_2(first):
    with pytest.raises((TypeError, ValueError), match=r"whole number, 2 or more.*untrained"):
        HalvingPruner(first)


def with_brackets(brackets, eta=3, is_strict=True, **arguments):
    return optuna.create_study(pruner=pruner.BracketPruner(brackets, eta, is_strict), **arguments)


def test_with_brackets_a_trial_is_judged_at_just_those_reports():
    study = with_brackets([1, 3, 9])
    report(study.ask(), *[0] * 30)

    pruned = answers(study.ask(), [1] * 30)

    assert [count for count, is_pruned in enumerate(pruned, 1) if is_pruned] == [1, 3, 9]


@pytest.mark.parametrize(
    ("eta", "own", "is_pruned"), [(3, 2.5, False), (3, 3.5, True), (2, 3.5, False)]
)
def test_with_brackets_the_best_one_in_eta_goes_on(eta, own, is_pruned):
    study = with_brackets([1], eta)
    for value in range(1, 9):
        report(study.ask(), value)

    assert answers(study.ask(), [own]) == [is_pruned]


@pytest.mark.parametrize("is_strict", [True, False])
def test_brackets_that_are_not_strict_judge_the_best_report_so_far(is_strict):
    study = with_brackets([2], is_strict=is_strict, direction="maximize")
    report(study.ask(), 0, 5)

    assert answers(study.ask(), [6, 4]) == [False, is_strict]
