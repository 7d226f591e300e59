"""The search and its budget, driven by a plain loop with no ranks."""

import optuna
import pytest
from harness.jobs import states
from harness.searching import NoTrial, PlainSearch

from optuna_mn._failure import Failure
from optuna_mn._options import Limits
from optuna_mn._outcome import Completed, Failed, Pruned
from optuna_mn._search.budget import Budget
from optuna_mn._search.trials.store import TrialStore
from optuna_mn._trial_spec import TrialCall


@pytest.fixture(params=["memory", "sqlite"])
def store(request, tmp_path):
    url = f"sqlite:///{tmp_path}/study.db" if request.param == "sqlite" else None
    store = TrialStore(optuna.create_study(storage=url))
    with store.optimizing():
        yield store


def test_several_trials_run_at_once_and_end_in_any_order(store):
    seen = []
    search = PlainSearch(store, 3, [lambda study, trial: seen.append(trial.number)], None)
    first, second, third = (search.start() for _ in range(3))
    assert search.start() is NoTrial.NOT_YET
    x = second.answer(TrialCall("suggest_float", ("x", 0, 1)))

    failure = Failure.of(KeyError("k"), 5)
    assert search.finish(third, Failed(failure)).uncaught == failure
    for running, outcome in [(second, Completed(x.result)), (search.start(), Pruned())]:
        search.call_back(search.finish(running, outcome))
    assert search.finish(first, Completed(2)).uncaught is None

    assert search.start() is NoTrial.TOTAL_REACHED
    assert states(store.study.trials) == ["COMPLETE", "COMPLETE", "FAIL", "PRUNED"]
    assert x.facts["params"] == store.study.trials[1].params == {"x": store.study.best_value}
    assert seen == [1, 3]


def test_the_first_outcome_of_a_trial_is_the_one_that_is_stored(store):
    search, lost = PlainSearch(store, None, [], None), Failed(Failure.of(KeyboardInterrupt(), 0))
    abandoned, finishing = search.start(), search.start()
    store.abandon(lost, trial_id=abandoned.spec.trial_id)
    store.study.sampler.after_trial = lambda *args: store.abandon(lost)

    search.finish(finishing, Completed(1))
    search.finish(abandoned, Completed(2))

    assert [(t.state.name, t.value) for t in store.study.trials] == [
        ("FAIL", None),
        ("COMPLETE", 1),
    ]


def budget(**limits):
    return Budget(Limits(**limits), now=100)


def test_the_budget_counts_starts_and_time():
    counted, timed = budget(n_trials=2), budget(timeout=5)
    allowed = []
    for _ in range(3):
        allowed.append(counted.allows_another(1e9))
        counted.count_start()
        timed.count_start()

    assert allowed == [True, True, False]
    assert [timed.allows_another(now) for now in (100, 104.9, 105)] == [True, True, False]
    timed.stop()
    assert not timed.allows_another(100)


def test_only_a_time_above_zero_owes_a_trial_and_only_until_the_search_has_to_wait():
    waiting = budget(timeout=0.2)
    waiting.count_wait()

    budgets = [budget(timeout=0.2), budget(timeout=0), budget(timeout=-1), waiting]
    assert [each.allows_another(200) for each in budgets] == [True, False, False, False]
