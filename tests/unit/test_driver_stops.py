"""Trials that are ended from outside, in the whole driver on a made-up clock."""

import optuna
import pytest
from harness.simulation import FOR_EVER, SimulatedCluster, train

from optuna_mn._search.trials import external_stop
from optuna_mn._storage.write_behind.backends import backend_for


def end_at(cluster, time, number, how="stop"):
    def end():
        if how == "stop":
            external_stop.stop_trial(backend_for(cluster.study), cluster.study.trials[number], "me")
        else:
            cluster.study.tell(number, state=optuna.trial.TrialState.FAIL)
        # A study in memory has no buffer to bring the news.
        ended[cluster.study.trials[number]._trial_id] = cluster.study.trials[number]

    ended = {}
    cluster._store.ended_elsewhere = ended.get
    cluster.after(time, end)


@pytest.mark.parametrize(("how", "state", "grace"), [("stop", "PRUNED", 5), ("tell", "FAIL", 0)])
def test_a_frozen_trial_is_killed_and_not_retried(how, state, grace):
    def objective(trial):
        if trial.number == 0:
            yield FOR_EVER
        return (yield from train(trial))

    cluster = SimulatedCluster({"a": 1})
    end_at(cluster, 100, 0, how)

    assert cluster.optimize(objective, 2) is None

    assert cluster.states == [state, "COMPLETE"]
    assert 0 <= cluster.groups[1].launched_at - 100 - grace < 0.3
    assert "retry_history" not in cluster.study.trials[1].system_attrs


def test_a_stopped_trial_that_makes_a_call_in_time_keeps_its_workers():
    cluster = SimulatedCluster({"a": 1})
    end_at(cluster, 19, 0)

    assert cluster.optimize(train, 2) is None

    assert (cluster.states, len(cluster.groups)) == (["PRUNED", "COMPLETE"], 1)
    assert 52 < cluster.time < 52.5


def test_a_stopped_trial_that_waits_for_slots_is_never_launched():
    cluster = SimulatedCluster({"a": 2}, ranks_per_trial=lambda trial: 1 + trial.number)
    end_at(cluster, 10, 1)

    assert cluster.optimize(train, 2) is None

    assert (cluster.states, len(cluster.groups)) == (["COMPLETE", "PRUNED"], 1)
