"""What the whole driver does when things go wrong, with no process and a made-up clock."""

import pytest
from harness.simulation import SimulatedCluster, crash, train

from optuna_mn import WorkerLostError


def raise_quickly(trial):
    yield 0.1
    raise KeyError


def hosts_of(trial):
    return "".join(trial.system_attrs["optuna_mn:placement"][-1]["hosts"])


def launches_on(cluster, host):
    return [group.launched_at for group in cluster.groups if host in group.hosts]


def said(cluster, words):
    return [line for line in cluster.log if words in line]


def test_twenty_quick_failures_beside_a_trial_that_trains_only_pause_the_search():
    cluster = SimulatedCluster({"a": 2})

    def objective(trial):
        assert trial.number <= 20 or cluster.time > 30
        return (raise_quickly if 1 <= trial.number <= 20 else train)(trial)

    assert cluster.optimize(objective, total_trials=3, catch=(KeyError,)) is None

    assert cluster.states == ["COMPLETE", *["FAIL"] * 20, "COMPLETE", "COMPLETE"]
    assert len(said(cluster, "20 trials in a row have failed. No more are started")) == 1


def test_the_quick_failures_of_a_large_first_wave_do_not_even_pause_it():
    cluster = SimulatedCluster({f"n{host}": 8 for host in range(8)})

    error = cluster.optimize(
        lambda trial: (raise_quickly if trial.number % 10 < 3 else train)(trial),
        total_trials=64,
        catch=(KeyError,),
    )

    assert (error, cluster.states.count("FAIL")) == (None, 30)
    assert cluster.time < 34


@pytest.mark.parametrize(("total_trials", "failures"), [(5, 20), (None, 30)])
def test_caught_errors_end_only_a_search_for_a_total(total_trials, failures):
    cluster = SimulatedCluster({"a": 1})

    error = cluster.optimize(raise_quickly, 30, catch=(KeyError,), total_trials=total_trials)

    assert cluster.states == ["FAIL"] * failures
    assert ("20 trials in a row have failed" in str(error)) == bool(total_trials)


def test_a_search_that_gets_nowhere_raises_once_five_trials_have_been_given_up():
    cluster = SimulatedCluster({"a": 1})

    error = cluster.optimize(lambda trial: crash(trial, 3), 100)

    assert type(error) is WorkerLostError
    assert "of trial 1 exited with code 3" in str(error)
    assert cluster.states == ["FAIL"] * 10


def test_a_study_that_has_reported_in_an_earlier_search_gets_twenty():
    cluster = SimulatedCluster({"a": 1}, max_retries=0)
    cluster.study.ask().report(1, 0)

    assert type(cluster.optimize(crash, 100)) is WorkerLostError
    assert cluster.states.count("FAIL") == 20


@pytest.mark.parametrize("max_retries", [0, 3])
def test_the_loss_of_a_host_with_many_trials_is_one_failure(max_retries):
    cluster = SimulatedCluster({"a": 22, "b": 23}, max_retries=max_retries)
    cluster.after(5, lambda: cluster.lose("a"))

    assert cluster.optimize(train, total_trials=22) is None

    assert cluster.states == ["FAIL"] * 22 + ["COMPLETE"] * 22


def test_a_host_is_not_blamed_for_crashes_beside_a_trial_that_reports_there():
    cluster = SimulatedCluster({"a": 2, "b": 1}, max_retries=0)

    def objective(trial):
        if trial.group.slots[0] == ("a", 0):
            return (yield from train(trial, 3, 30))
        if "b" in trial.group.hosts:
            return (yield from train(trial, 90, 1))
        yield 30 * (cluster.time < 10)
        yield from crash(trial)

    assert cluster.optimize(objective, 12) is None

    assert (cluster.states.count("FAIL"), said(cluster, "No trial starts on")) == (10, [])


def test_a_host_on_which_every_trial_dies_rests_ever_longer():
    cluster = SimulatedCluster({"good": 1, "bad": 4}, max_retries=0)

    error = cluster.optimize(
        lambda trial: crash(trial) if "bad" in trial.group.hosts else train(trial, 10, 1),
        timeout=150,
    )

    assert error is None
    rests = [line.split()[6] for line in said(cluster, "No trial starts on bad")]
    assert rests == ["15", "30", "60", "120"]
    # Its four slots take one trial after each rest.
    assert cluster.states.count("FAIL") == 5 + 3


@pytest.mark.parametrize("cut", ["b", "ab"])
def test_hosts_that_are_cut_off_for_a_while_rest_and_come_back(cut):
    cluster = SimulatedCluster({"a": 2, "b": 2})
    for host in cut:
        cluster.after(5, lambda host=host: cluster.lose(host, seconds=20))

    assert cluster.optimize(train, total_trials=20) is None

    # One launch fails after the first rest. After the second, one trial has to report.
    assert [round(at) for at in launches_on(cluster, "b")] == [0, 0, 20, 51, 63]
    assert len(said(cluster, "The search waits")) == (cut == "ab")


def test_a_search_waits_while_no_worker_can_start_and_says_why():
    cluster = SimulatedCluster({"a": 2, "b": 2}, reuse_workers=False)
    cluster.after(10, lambda: setattr(cluster, "load_error", "SyntaxError: invalid syntax"))
    cluster.after(90, lambda: setattr(cluster, "load_error", None))

    assert cluster.optimize(train, 8) is None

    assert cluster.states == ["COMPLETE"] * 8
    [waiting] = said(cluster, "The search waits")
    assert "SyntaxError: invalid syntax" in waiting


@pytest.mark.parametrize(("outage", "raises"), [(590, False), (620, True)])
def test_it_raises_with_the_cause_after_ten_minutes(outage, raises):
    cluster = SimulatedCluster({"a": 1, "b": 1}, ranks_per_trial=2)
    cluster.after(5, lambda: cluster.lose("b", outage))

    error = cluster.optimize(train, total_trials=1)

    assert cluster.states == ["FAIL", "WAITING" if raises else "COMPLETE"]
    assert cluster.has_lost_slots == raises
    if raises:
        assert type(error) is WorkerLostError
        assert "Too few slots are left" in str(error)
        assert "\nb: Workers could not start on a, b. The launcher exited." in str(error)
        assert 605 < cluster.time < 608
        # The next search does not have to sit out the last rest.
        cluster.unreachable.clear()
        assert cluster.optimize(train, total_trials=1) is None
        assert cluster.time < 660


def test_workers_that_are_running_outlast_a_module_that_stays_broken():
    cluster = SimulatedCluster({"a": 2}, max_retries=0)
    cluster.after(2.5, lambda: setattr(cluster, "load_error", "SyntaxError"))

    def objective(trial):
        yield 5
        return (yield from crash(trial) if trial.number == 0 else train(trial, 1, 100))

    assert cluster.optimize(objective, total_trials=10) is None


def test_small_trials_go_on_while_a_large_one_waits_for_a_host_and_then_fails():
    cluster = SimulatedCluster({"a": 1, "b": 1}, lambda trial: 2 if trial.number == 3 else 1)
    cluster.after(10, lambda: cluster.lose("b"))

    assert cluster.optimize(train, total_trials=10) is None

    assert cluster.states[3] == "FAIL"
    assert "b: Workers could not start" in cluster.failure(3)["message"]


@pytest.mark.parametrize("pause", [0, 1000])
@pytest.mark.parametrize("is_noticed", [True, False])
def test_a_later_search_uses_the_other_hosts(pause, is_noticed):
    cluster = SimulatedCluster({"a": 1, "b": 1})
    cluster.after(25 if is_noticed else 100, lambda: cluster.lose("a"))
    cluster.optimize(train, 2)
    cluster.unreachable.add("a")
    cluster.time += pause
    launches = len(launches_on(cluster, "a"))

    assert cluster.optimize(train, 1) is None

    assert (cluster.states[-1], hosts_of(cluster.study.trials[-1])) == ("COMPLETE", "b")
    assert len(launches_on(cluster, "a")) - launches == (not is_noticed)


@pytest.mark.parametrize("earlier_trials", [0, 1])
def test_an_objective_that_cannot_be_loaded_raises_at_once(earlier_trials):
    cluster = SimulatedCluster({"a": 1, "b": 1})
    cluster.optimize(train, earlier_trials)
    cluster.load_error, began = "ImportError", cluster.time

    assert "ImportError" in str(cluster.optimize(train, 5))
    assert cluster.time - began < 2


def test_timeout_ends_the_wait_for_a_host_before_the_first_trial_too():
    cluster = SimulatedCluster({"a": 1})
    cluster.optimize(train, 1)
    cluster.unreachable.add("a")
    began = cluster.time

    assert cluster.optimize(train, timeout=60) is None
    assert 60 <= cluster.time - began < 61
