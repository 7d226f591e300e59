"""The whole driver, with no process and a made-up clock."""

import random
import signal

import optuna
import pytest
from harness.growing import sizes
from harness.simulation import FOR_EVER, SimulatedCluster, crash, resuming, train

from optuna_mn._cluster.driver import states
from optuna_mn._cluster.driver.group import WorkerGroup
from optuna_mn._cluster.wire import protocol
from optuna_mn._failure import Failure
from optuna_mn._outcome import Failed, Pruned


def test_healthy_trials_fill_the_slots_and_keep_their_groups():
    cluster = SimulatedCluster({"a": 4, "b": 4}, ranks_per_trial=2)

    assert cluster.optimize(train, 8) is None

    assert cluster.states == ["COMPLETE"] * 8
    assert len(cluster.groups) == 4
    # Two seconds to start, and two rounds of thirty.
    assert 62 < cluster.time < 62.5


def test_a_group_goes_through_its_states_in_order(monkeypatch):
    seen = []

    def note(group, name, value):
        if name == "state" and type(value) not in seen[-1:]:
            seen.append(type(value))
        object.__setattr__(group, name, value)

    monkeypatch.setattr(WorkerGroup, "__setattr__", note)

    SimulatedCluster({"a": 1}).optimize(train, 2)

    trial = [states.Busy, states.Idle]
    start, end = [states.Connecting, states.Loading, states.Idle], [states.Killing, states.Gone]
    assert seen == [*start, *trial, *trial, states.Leaving, *end]


def test_a_death_costs_one_trial_and_one_group():
    cluster = SimulatedCluster({"a": 4}, ranks_per_trial=2)

    cluster.optimize(lambda trial: (crash if trial.number == 1 else train)(trial), total_trials=3)

    assert cluster.states == ["COMPLETE", "FAIL", "COMPLETE", "COMPLETE"]
    assert "rank 1 (host a) of trial 1 was killed by SIGSEGV" in cluster.failure(1)["message"]
    assert cluster.study.trials[2].system_attrs["retry_history"] == [1]
    assert len(cluster.groups) == 3


def test_a_frozen_group_is_killed_once_it_has_had_its_time_to_answer():
    def freeze(trial):
        trial.group.is_frozen = True
        yield FOR_EVER

    cluster = SimulatedCluster({"a": 1})

    cluster.optimize(freeze, 1, stall_timeout=100, failure_timeout=30)

    assert "made no trial call for stall_timeout=100 s" in cluster.failure(0)["message"]
    assert 2 + 100 + 30 + 6 < cluster.time < 2 + 100 + 30 + 6.5


@pytest.mark.parametrize(
    ("cause", "is_leaving", "runs_python_for", "killed_after"),
    [
        (MemoryError(), False, 0, 3),
        (MemoryError(), False, 10, 13),
        (MemoryError(), True, 1, 33),
        (None, False, 0, 33),
    ],
)
def test_when_a_peer_that_cannot_return_is_killed(cause, is_leaving, runs_python_for, killed_after):
    def objective(trial):
        outcome = Failed(Failure.of(cause, 1, catch=(Exception,))) if cause else Pruned()
        trial.group.say(1, protocol.Trouble(trial.number, outcome))
        for second in range(33):
            trial.group.say(1, protocol.Unblocked(True, False))
            if second <= runs_python_for:
                trial.group.say(0, protocol.Unblocked(is_leaving, False))
            yield 1
        trial.group.say(1, protocol.GaveUp(outcome, ""))
        yield FOR_EVER

    cluster = SimulatedCluster({"a": 2}, ranks_per_trial=2)

    assert cluster.optimize(objective, 1) is None

    assert cluster.states == ["FAIL" if cause else "PRUNED"]
    assert 0 <= cluster.time - 2 - killed_after < 0.3


def test_a_slow_callback_is_not_held_against_a_trial_that_waits_for_an_answer():
    def callback(study, trial):
        cluster.hold_up(500)

    cluster = SimulatedCluster({"a": 2})

    cluster.optimize(
        lambda trial: train(trial, 3 * trial.number), 2, callbacks=[callback], trial_timeout=40
    )

    assert cluster.states == ["COMPLETE"] * 2


@pytest.mark.parametrize("limit", [{"stall_timeout": 10}, {"trial_timeout": 21}])
def test_no_trial_times_out_because_the_driver_was_suspended(limit):
    cluster = SimulatedCluster({"a": 4})
    cluster.after(5.5, lambda: cluster.suspend_the_driver(12))

    cluster.optimize(lambda trial: train(trial, 20, 1), 4, **limit)

    assert cluster.states == ["COMPLETE"] * 4


@pytest.mark.parametrize("trials", [1, 3])
def test_a_slow_pruner_neither_shortens_nor_stretches_trial_timeout(trials):
    class Pruner(optuna.pruners.NopPruner):
        def prune(self, study, trial):
            return cluster.hold_up(0.04)

    cluster = SimulatedCluster({"a": trials})
    cluster.study.pruner = Pruner()

    cluster.optimize(lambda trial: train(trial, 1000, 0.03), trials, trial_timeout=2)

    for trial in cluster.study.trials:
        assert cluster.failure(trial.number)["type"] == "TrialTimeoutError"
        assert 2 - 0.03 <= 0.03 * len(trial.intermediate_values) < 2.1


def test_a_lost_hosts_trial_is_run_again_on_another():
    cluster = SimulatedCluster({"a": 1, "b": 1})
    cluster.after(15, lambda: cluster.lose("b"))

    assert cluster.optimize(train, total_trials=3) is None

    assert cluster.states == ["COMPLETE", "FAIL", "COMPLETE", "COMPLETE"]
    assert (cluster.failure(1)["host"], cluster.failure(1)["interrupted"]) == ("b", True)
    placed = [
        trial.system_attrs["optuna_mn:placement"][0]["hosts"] for trial in cluster.study.trials
    ]
    assert [list(hosts) for hosts in placed] == [["a"], ["b"], ["a"], ["a"]]


def test_a_signal_ends_running_and_waiting_trials_alike():
    cluster = SimulatedCluster({"a": 3}, ranks_per_trial=lambda trial: 2)
    cluster.after(15, lambda: cluster.signal_the_driver(signal.SIGTERM))

    cluster.optimize(train, 2)

    assert cluster.states == ["FAIL", "FAIL", "WAITING", "WAITING"]
    assert [cluster.failure(number)["type"] for number in (0, 1)] == ["SystemExit"] * 2
    assert cluster.time < 15.5


@pytest.mark.parametrize(("seconds", "expected"), [(10, [1, 4]), (0.01, [1])])
def test_a_trial_grows_only_if_that_saves_more_than_a_restart_takes(seconds, expected):
    cluster = SimulatedCluster({"a": 4}, grow_to=4)

    cluster.optimize(resuming(5, seconds), 1)

    [trial] = cluster.study.trials
    assert (trial.state.name, sizes(trial)) == ("COMPLETE", expected)


def test_a_trial_whose_larger_group_cannot_start_goes_on_at_its_old_size():
    cluster = SimulatedCluster({"a": 1, "b": 1}, grow_to=2)
    cluster.unreachable.add("b")

    cluster.optimize(resuming(2, 10), 1)

    [trial] = cluster.study.trials
    assert (trial.state.name, set(sizes(trial))) == ("COMPLETE", {1})
    assert any("Workers could not start on a, b" in line for line in cluster.log)


def with_random_faults(seed):
    def objective(trial):
        rng = random.Random(f"{seed} {trial.number} {trial.ranks}")
        yield from resuming(rng.randrange(4), rng.uniform(0.1, 3))(trial)
        fault = rng.randrange(12)
        trial.group.is_frozen = fault == 0
        if fault < 2:
            yield FOR_EVER
        if fault < 4:
            yield from crash(trial, rng.choice([1, -signal.SIGKILL, -signal.SIGTERM]))
        if fault < 6:
            raise [KeyError, optuna.TrialPruned][fault - 4]
        return 0

    rng = random.Random(seed)
    hosts = {name: rng.choice([2, 4]) for name in "abc"}
    size = rng.choice([1, 2, lambda trial: [1, 2, 1, 4, 99][trial.number % 5]])
    cluster = SimulatedCluster(hosts, size, rng.choice([None, 4]), reuse_workers=seed % 5 > 0)
    cluster.after(rng.uniform(3, 60), lambda: cluster.lose("c"))
    cluster.after(rng.uniform(3, 200), lambda: cluster.signal_the_driver(signal.SIGINT))
    error = cluster.optimize(
        objective, total_trials=10, catch=(KeyError,), stall_timeout=5, failure_timeout=1
    )
    return cluster, error


def test_under_random_faults_no_slot_is_held_twice_and_no_trial_is_left_running():
    ends = set()
    for seed in range(20):
        cluster, error = with_random_faults(seed)

        done = cluster.states.count("COMPLETE") + cluster.states.count("PRUNED")
        assert "RUNNING" not in cluster.states, seed
        assert done == 10 or (done < 10 and (cluster.signals.failure or error)), seed
        ends |= {cluster.failure(n)["type"] for n, s in enumerate(cluster.states) if s == "FAIL"}
    assert ends == {
        "KeyError",
        "KeyboardInterrupt",
        "TrialTimeoutError",
        "ValueError",
        "WorkerLostError",
    }


def test_a_timeout_that_is_shorter_than_the_start_of_workers_still_runs_a_trial():
    cluster = SimulatedCluster({"a": 2})

    assert (cluster.optimize(train, timeout=0.2), cluster.states) == (None, ["COMPLETE"])


def test_the_retry_of_a_trial_that_died_when_grown_stays_at_the_size_that_worked():
    cluster = SimulatedCluster({"a": 4}, grow_to=4)

    error = cluster.optimize(
        lambda trial: (crash if trial.ranks > 1 else resuming(5, 10))(trial), total_trials=1
    )

    assert (error, cluster.states) == (None, ["FAIL", "COMPLETE"])
    placed = [trial.system_attrs["optuna_mn:placement"] for trial in cluster.study.trials]
    assert [[len(each["hosts"]["a"]) for each in trial] for trial in placed] == [[1, 4], [1]]


def test_a_result_that_arrived_during_a_callback_outlasts_a_signal_and_its_host():
    def callback(study, trial):
        cluster.hold_up(100)
        cluster.lose("b")
        cluster.signal_the_driver(signal.SIGTERM)

    cluster = SimulatedCluster({"a": 1, "b": 1})

    cluster.optimize(lambda trial: (yield 1 + 10 * trial.number) or 0, 2, callbacks=[callback])

    assert cluster.states == ["COMPLETE"] * 2
