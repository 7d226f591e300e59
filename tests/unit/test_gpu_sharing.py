"""Which slots trials get when each GPU has several, with made-up hosts and a made-up clock."""

import collections
import random

import pytest
from harness.scheduling import Scheduling
from harness.simulation import SimulatedCluster, crash, resuming, train

from optuna_mn import Cluster
from optuna_mn._cluster.driver.config import slots_for
from optuna_mn._cluster.driver.scheduler import Dismiss, Launch, Use
from optuna_mn._cluster.driver.slots import SlotPool
from optuna_mn._cluster.objective import gpu_memory

GB = 1 << 30


def shared(gpus, each, **options):
    return SlotPool({host: count * each for host, count in gpus.items()}, gpus, **options)


def gpus_in(slots, each):
    return [f"{host}{device // each}" for host, device in slots]


def test_trials_spread_over_all_hosts_gpus_before_any_gpu_is_shared():
    pool = shared({"a": 2, "b": 1}, 2)

    taken = [pool.take(1) for _ in range(7)]

    assert [gpus_in(slots, 2) for slots in taken[:6]] == [["b0"], ["a0"], ["a1"]] * 2
    assert taken[6] is None


def test_the_slots_of_one_gpu_never_make_up_a_trial():
    pool = shared({"a": 2}, 4)

    assert (pool.sizes_that_fit(), pool.could_fit(3), pool.take(3)) == ([1, 2], False, None)
    pairs = [pool.take(2) for _ in range(4)]
    pool.give_back([first for first, _ in pairs])
    assert (pool.free_count, pool.would_fit(2, ()), pool.take(2)) == (4, False, None)
    assert pool.would_fit(2, pairs[0][1:])


@pytest.mark.parametrize("spans_alike", [False, True])
def test_ranks_have_gpus_of_their_own_no_gpu_is_overfull_and_trials_spread_first(spans_alike):
    had_to_share = 0
    for seed in range(100):
        rng = random.Random(seed)
        gpus, each = {name: rng.randint(1, 4) for name in "abc"}, rng.randint(2, 4)
        pool, running = shared(gpus, each, spans_alike=spans_alike), []
        for _ in range(40):
            if rng.random() < len(running) / 12:
                pool.give_back(running.pop(rng.randrange(len(running))))
            users = collections.Counter(gpu for slots in running for gpu in gpus_in(slots, each))
            # The GPUs that nobody uses are the free slots of a cluster that shares none.
            unused = SlotPool(gpus, spans_alike=spans_alike)
            unused.remove([(gpu[0], int(gpu[1])) for gpu in users])
            size = rng.randint(1, 6)
            would_fit, slots = pool.would_fit(size, ()), pool.take(size)
            assert would_fit == bool(slots), seed
            if not slots:
                continue
            running.append(slots)
            own = gpus_in(slots, each)
            assert len(set(own)) == size, seed
            assert max(users[gpu] for gpu in own) < each, seed
            assert any(users[gpu] for gpu in own) != bool(unused.take(size)), seed
            if spans_alike:
                assert max(int(gpu[1]) for gpu in own) < min(gpus[gpu[0]] for gpu in own), seed
            had_to_share += any(users[gpu] for gpu in own)
    assert had_to_share > 500


def with_idle_workers(size):
    """Groups 0 and 2 are on the first GPU, and 1 and 3 on the second. Group 0 has a trial."""
    scheduler = Scheduling(shared({"a": 2}, 2), size)
    for trial in range(4) if size is None else ():
        scheduler.enqueue(trial, 1)
    assert [gpus_in(each.slots, 2) for each in scheduler.decide(4)] == [["a0"], ["a1"]] * 2
    for group_id in (0, 2, 1, 3):
        scheduler.on_idle(group_id)
    if size is None:
        scheduler.scheduler.withdraw(lambda trial: trial != 0)
    assert [use.group_id for use in scheduler.decide(size or 0)] == [0]
    return scheduler


@pytest.mark.parametrize("size", [1, None])
def test_the_next_trial_takes_the_idle_workers_of_an_unused_gpu(size):
    scheduler = with_idle_workers(size)
    if size is None:
        scheduler.enqueue(9, 1)

    assert scheduler.decide(size or 0) == [Use(1, None if size else 9)]


@pytest.mark.parametrize("size", [1, None])
def test_new_workers_are_started_on_an_unused_gpu_rather_than_share_another(size):
    scheduler = with_idle_workers(size)
    for group_id in (1, 3):
        scheduler.on_gone(group_id)
    if size is None:
        scheduler.enqueue(9, 1)

    *others, launch = scheduler.decide(size or 0)

    assert (type(launch), gpus_in(launch.slots, 2)) == (Launch, ["a1"])
    assert others == [Dismiss(2)] * bool(size)


def test_idle_workers_of_another_size_make_way_rather_than_have_a_trial_share():
    scheduler = Scheduling(shared({"a": 3}, 2), None)
    for trial, size in enumerate([1, 2]):
        scheduler.enqueue(trial, size)
    scheduler.decide(0)
    scheduler.pool.remove([("a", 3), ("a", 5)])
    for group_id in (0, 1):
        scheduler.on_idle(group_id)
    scheduler.scheduler.withdraw(lambda trial: trial == 1)
    assert scheduler.decide(0) == [Use(0, 0)]

    scheduler.enqueue(2, 1)
    assert (scheduler.decide(0), scheduler.decide(0)) == ([Dismiss(1)], [])
    scheduler.on_gone(1)
    assert [gpus_in(launch.slots, 2) for launch in scheduler.decide(0)] == [["a1"]]


@pytest.mark.parametrize(("trials", "sizes"), [(1, [4]), (2, [2, 2]), (3, [2]), (4, []), (6, [])])
def test_a_trial_grows_only_onto_gpus_that_no_other_trial_uses(trials, sizes):
    scheduler = Scheduling(shared({"a": 4}, 3), 1, may_grow=True)

    assert scheduler.start_and_grow(trials, most=8) == sizes
    in_use = [gpu for group in scheduler.groups.values() for gpu in gpus_in(group.slots, 3)]
    assert len(set(in_use)) == 4
    assert len(in_use) == max(4, trials)


def test_a_search_with_sizes_crashes_and_growth_keeps_each_trials_ranks_apart():
    def objective(trial):
        if trial.number % 7 == 3:
            return crash(trial)
        return resuming(30, 10)(trial) if trial.number >= 29 else train(trial, 2, 3 + trial.number)

    cluster = SimulatedCluster(
        {"a": 4, "b": 2}, lambda trial: 1 + trial.number % 4, grow_to=8, trials_per_gpu=3
    )

    assert cluster.optimize(objective, total_trials=26) is None

    assert cluster.states.count("COMPLETE") == 26
    assert any("grows from" in line for line in cluster.log)
    for group in cluster.groups:
        assert len(set(gpus_in(group.slots, 3))) == len(group.slots)
    assert {slot.device for group in cluster.groups for slot in group.slots} >= {0, 1, 2}


@pytest.mark.parametrize(
    ("ranks", "slots", "gpus"),
    [
        (None, {"a": 12, "b": 6}, {"a": 4, "b": 2}),
        (13, {"a": 9, "b": 4}, {"a": 4, "b": 2}),
        (6, {"a": 4, "b": 2}, {"a": 4, "b": 2}),
        (3, {"a": 3}, {"a": 3}),
    ],
)
def test_hosts_counts_gpus_and_ranks_counts_slots_which_are_spread(ranks, slots, gpus):
    found, _ = slots_for(Cluster("torch", hosts="a:4,b:2", ranks=ranks, trials_per_gpu=3), 1)

    assert (found.slots, found.gpus) == (slots, gpus)


def test_by_default_a_trial_takes_one_slot_on_each_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")

    found, size = slots_for(Cluster("torch", trials_per_gpu=64), None)

    assert size == 2
    assert "128 slot(s)" in found.describe() and "share 2 GPU(s)" in found.describe()


@pytest.mark.parametrize("count", [0, 65, -1, 0.5, 2.5, float("nan"), True, "2", None])
def test_the_count_must_be_a_whole_number_from_1_to_64(count):
    with pytest.raises((TypeError, ValueError), match="whole number, from 1 to 64"):
        Cluster("torch", trials_per_gpu=count)


@pytest.mark.parametrize(
    ("visible", "options", "size", "message"),
    [
        ("", {}, 1, "`trials_per_gpu` is 2, but this machine has no GPU"),
        ("", {"backend": "gloo", "ranks": 4}, 1, "has no GPU"),
        ("0,1", {"ranks": 5}, 1, "are only 4 slots"),
        ("0,1", {"backend": "gloo"}, 4, "another GPU for each rank.* can be 1, 2\\.$"),
    ],
)
def test_sharing_that_cannot_work_is_refused(monkeypatch, visible, options, size, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    with pytest.raises(ValueError, match=message):
        slots_for(Cluster("torch", trials_per_gpu=2, **options), size)


def test_a_trial_may_allocate_its_share_less_a_gigabyte():
    assert gpu_memory.fraction_of(80 * GB, 4) * 80 == pytest.approx(19)
    assert gpu_memory.fraction_of(16 * GB, 15) > 0
    with pytest.raises(ValueError, match=r"nothing on a GPU of 16 GB.*Lower it to 8 or less"):
        gpu_memory.fraction_of(16 * GB, 16)
