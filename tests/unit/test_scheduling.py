"""The driver's decisions about slots and hosts, with no process and no clock."""

import random
from unittest import mock

import optuna
import pytest
from harness.scheduling import Scheduling

from optuna_mn import Cluster
from optuna_mn._cluster.driver import growth
from optuna_mn._cluster.driver.group import WorkerGroup
from optuna_mn._cluster.driver.scheduler import Ask, Dismiss, Launch, Refuse, Use
from optuna_mn._cluster.driver.slots import Slot, SlotPool
from optuna_mn._cluster.driver.states import Gone, Starting
from optuna_mn._cluster.host.gpus import Gpus
from optuna_mn._cluster.sites import choice, environment, slurm
from optuna_mn._cluster.sites.allocation import Host
from optuna_mn._cluster.sites.local import ThisMachine
from optuna_mn._cluster.wire import messages
from optuna_mn._cluster.wire.messages import Hello


def shown(slots):
    return slots and " ".join(f"{host}{device}" for host, device in slots)


def test_a_trial_takes_few_hosts_in_equal_shares_and_leaves_whole_ones():
    pool = SlotPool({"a": 4, "b": 2, "c": 4})

    assert pool.sizes_that_fit() == [1, 2, 3, 4, 6, 8]
    taken = [pool.take(size) for size in (1, 6, 5, 3, 1)]
    assert list(map(shown, taken)) == ["b0", "a0 a1 a2 c0 c1 c2", None, "a3 b1 c3", None]
    pool.restrict("a", "a", "a")
    pool.give_back(taken[1])
    assert (pool.free_count, pool.could_fit(6), pool.could_fit(4)) == (3, False, True)


def test_a_trial_that_spans_unequal_hosts_can_be_kept_to_the_devices_that_all_have():
    for seed in range(200):
        rng = random.Random(seed)
        hosts = {name: rng.randint(1, 5) for name in "abcd"}
        pool, running = SlotPool(hosts, spans_alike=True), []
        assert [n for n in range(1, 21) if pool.could_fit(n)] == pool.sizes_that_fit()
        for _ in range(20):
            held = (
                running.pop(rng.randrange(len(running))) if rng.random() < len(running) / 4 else ()
            )
            would_fit = pool.would_fit(size := rng.randint(1, 8), held)
            pool.give_back(held)
            slots = pool.take(size)
            assert would_fit == bool(slots), seed
            if slots:
                running.append(slots)
                assert max(slot.device for slot in slots) < min(hosts[slot.host] for slot in slots)
            in_use = [slot for each in running for slot in each]
            assert len(set(in_use)) == len(in_use) == sum(hosts.values()) - pool.free_count


def test_workers_are_started_for_the_trials_that_are_wanted_and_then_used_again():
    scheduler = Scheduling(SlotPool({"a": 2, "b": 2, "c": 2}), 2)

    assert [(d.group_id, shown(d.slots)) for d in scheduler.decide(2)] == [
        (0, "a0 a1"),
        (1, "b0 b1"),
    ]
    assert scheduler.decide(2) == []
    scheduler.on_idle(1)
    assert scheduler.decide(0) == []
    assert scheduler.decide(2) == [Use(1)]
    scheduler.on_idle(1)
    scheduler.pool.restrict(blamed="b", closed="b")
    scheduler.on_gone(0)
    assert scheduler.decide(1) == [Launch(2, (Slot("a", 0), Slot("a", 1)))]


def test_a_host_on_probation_comes_last_and_takes_one_trial():
    scheduler = Scheduling(SlotPool({"a": 3, "b": 2}), 1)
    scheduler.pool.restrict(blamed="a", closed="")

    assert [shown(launch.slots) for launch in scheduler.decide(9)] == ["b0", "b1", "a0"]


def test_no_trial_waits_for_workers_that_are_starting_on_a_host_on_probation():
    scheduler = Scheduling(SlotPool({"a": 1, "b": 1}), 1)
    scheduler.pool.restrict(blamed="a", closed="")
    on_b, _ = scheduler.decide(2)
    scheduler.on_gone(on_b.group_id)

    assert [shown(launch.slots) for launch in scheduler.decide(1)] == ["b0"]


def test_idle_workers_give_up_a_healthy_host_that_they_share_with_a_resting_one():
    scheduler = Scheduling(SlotPool({"a": 1, "b": 1}), 2)
    scheduler.decide(1)
    scheduler.on_idle(0)
    scheduler.pool.restrict(blamed="b", closed="b")

    assert scheduler.decide(1) == [Dismiss(0)]


class Simulation:
    """Drives a scheduler with made-up workers, and checks what it gives out."""

    def __init__(self, rng, hosts, size, trials):
        self.rng, self.size, self.trials_left = rng, size, trials
        self.scheduler = Scheduling(SlotPool(hosts), size, may_grow=True)
        self.all_slots = sum(hosts.values())
        self.hosts, self.lost = list(hosts), set()
        self.slots, self.held, self.events, self.running = {}, set(), {}, {}
        self.waiting_since, self.ended, self.started = {}, [], 0
        self.slots_given, self.longest_wait, self.growths = 0, 0, 0

    def run(self):
        for _ in range(100_000):
            while decisions := self.scheduler.decide(self.trials_left):
                for decision in decisions:
                    self.carry_out(decision)
            if not self.events:
                return
            self.happen(self.rng.choice(list(self.events)))

    def start(self):
        self.trials_left, self.started = self.trials_left - 1, self.started + 1
        return self.started

    def carry_out(self, decision):
        match decision:
            case Launch(group_id, slots):
                shares = {sum(s.host == host for s in slots) for host in {s.host for s in slots}}
                assert len(shares) == 1
                assert len(set(slots)) == len(slots) and self.held.isdisjoint(slots)
                assert self.lost.isdisjoint(slot.host for slot in slots)
                self.held |= set(slots)
                self.slots[group_id], self.events[group_id] = slots, "start"
            case Use(group_id, trial):
                assert group_id not in self.events
                trial = trial or self.start()
                wait = self.slots_given - self.waiting_since.pop(trial, self.slots_given)
                self.longest_wait = max(self.longest_wait, wait)
                self.slots_given += len(self.slots[group_id])
                self.running[group_id], self.events[group_id] = trial, "step"
            case Dismiss(group_id):
                self.events[group_id] = "go"
            case Ask():
                size = self.rng.choice([1, 1, 2, 3, 8, 8, 16, self.all_slots // 4, 5000])
                self.waiting_since[trial := self.start()] = self.slots_given
                self.scheduler.enqueue(trial, max(1, size))
            case Refuse(trial, _):
                self.ended.append(trial)

    def happen(self, group_id):
        scheduler, event, luck = self.scheduler, self.events.pop(group_id), self.rng.random()
        if luck < 0.01 and len(self.lost) < len(self.hosts) // 3:
            self.lost.add(self.slots[group_id][0].host)
            scheduler.pool.restrict(self.lost, self.lost, self.lost)
        if event == "go" or luck < 0.05:
            self.ended += [self.running.pop(group_id)] if group_id in self.running else []
            self.held -= set(self.slots.pop(group_id))
            self.carry_out(scheduler.on_gone(group_id))
        elif (
            event == "step"
            and not self.trials_left
            and (size := scheduler.larger_size(group_id, 64))
        ):
            assert size in [len(self.slots[group_id]) << n for n in range(1, 7)] and size <= 64
            scheduler.leave_to_grow(group_id, self.running.pop(group_id), size)
            self.events[group_id], self.growths = "go", self.growths + 1
        else:
            self.ended += [self.running.pop(group_id)] if event == "step" else []
            scheduler.on_idle(group_id)


def test_no_slot_is_held_twice_no_trial_starves_and_every_trial_ends():
    growths = 0
    for seed in range(24):
        rng = random.Random(seed)
        hosts = {f"n{i}": rng.choice([2, 4, 8, 8]) for i in range(rng.choice([3, 12, 40]))}
        hosts = hosts if seed > 1 else {f"n{i}": [8, 4, 4, 16][i % 4] for i in range(512)}
        simulation = Simulation(rng, hosts, [None, 2][seed % 2], trials=400)

        simulation.run()

        assert sorted(simulation.ended) == list(range(1, 401)), seed
        # Up to four trials wait, and each is overtaken by about one turn of all the slots.
        assert simulation.longest_wait <= 8 * simulation.all_slots, seed
        growths += simulation.growths
    assert growths > 10


def test_smaller_trials_fill_gaps_but_not_for_ever():
    scheduler = Scheduling(SlotPool({"a": 2}), None)
    scheduler.enqueue(0, 1)
    [launch] = scheduler.decide(0)
    scheduler.on_idle(launch.group_id)
    scheduler.enqueue(1, 2)
    scheduler.enqueue(2, 1)
    assert scheduler.decide(0) == [Use(0, 0), Launch(1, (Slot("a", 1),))]
    scheduler.on_idle(1)
    assert scheduler.decide(0) == [Use(1, 2)]
    scheduler.on_idle(1)
    scheduler.enqueue(3, 1)
    assert scheduler.decide(0) == [Use(1, 3)]

    scheduler.on_idle(1)
    scheduler.enqueue(4, 1)
    assert scheduler.decide(5) == []
    scheduler.on_idle(0)
    assert set(scheduler.decide(5)) == {Dismiss(0), Dismiss(1)}


@pytest.mark.parametrize(
    ("trials", "sizes"), [(1, [8]), (2, [4, 4]), (3, [2, 2, 2]), (5, [2, 2, 2])]
)
def test_the_last_trials_share_the_free_slots(trials, sizes):
    scheduler = Scheduling(SlotPool({"a": 4, "b": 4}), 1, may_grow=True)

    assert scheduler.start_and_grow(trials, most=8) == sizes


def finished(state, reports):
    values = dict.fromkeys(range(reports), 0.0)
    return optuna.create_trial(
        state=optuna.trial.TrialState[state], value=0.0, intermediate_values=values
    )


def test_growth_is_weighed_against_the_steps_that_other_trials_went_on_for():
    others = [finished("PRUNED", 1), finished("PRUNED", 9), finished("COMPLETE", 27)]

    assert [growth.steps_left(done, others) for done in (3, 9, 27, 40)] == [15, 18, 0, 40]
    assert [growth.pays_off(10, 1, larger, restart_seconds=5) for larger in (2, 4)] == [False, True]


def being_killed(**peer):
    """A group of one rank, its supervisor's connection, and its launcher."""
    launcher, peer = mock.Mock(error=None), mock.Mock(silent_for=lambda: 0, **peer)
    slots, limits = (Slot("a", 0),), {"patience": 300, "grace": 30}
    group = WorkerGroup(0, slots, Starting(0), launcher, on_event=mock.Mock(), **limits)
    group.attach(peer, Hello(0, 0, "a", {}, Gpus(), [(0,)], 0))
    group.kill()
    group.advance(0)
    return group, peer, launcher


@pytest.mark.parametrize(("dies", "seconds"), [(True, 30), (False, 61)])
def test_workers_are_gone_only_when_their_processes_are_or_after_a_minute(dies, seconds):
    group, peer, _ = being_killed()
    group.receive(0, peer, messages.Killing("log", ""))
    waited = 0
    while not isinstance(group.state, Gone):
        if (waited := waited + 1) == 30 and dies:
            group.receive(0, peer, messages.Gone())
        group.advance(1)

    assert (waited, group.state.has_survivors) == (seconds, not dies)


@pytest.mark.parametrize(("is_open", "step"), [(True, 1), (False, 0.1)])
def test_a_supervisor_that_does_not_answer_is_left_to_its_launcher(is_open, step):
    group, _, launcher = being_killed(is_open=is_open)
    calls = []
    for _ in range(4):
        group.advance(step)
        calls.append([call[0] for call in launcher.method_calls])

    assert calls == [[], ["terminate"], ["terminate"], ["terminate", "kill"]]


def test_the_wait_for_its_turn_to_launch_is_not_held_against_a_group():
    launcher = mock.Mock(error=None, is_started=False, any_has_exited=False)
    limits = {"patience": 30, "grace": 30, "on_event": mock.Mock()}
    group = WorkerGroup(0, (Slot("a", 0),), Starting(0), launcher, **limits)

    group.advance(100)
    launcher.is_started = True
    group.advance(29)
    assert group.exits.problem is None
    group.advance(2)
    assert group.exits.problem == "Not all had connected after 30 s."


JOB = """JobId=7 JobName=tune
   NumNodes=4 NumCPUs=41 NumTasks=4 CPUs/Task=1
   JOB_GRES=gpu:9
     Nodes=n[1-2] CPU_IDs=0-7,16-23 Mem=0 GRES=gpu:a100:4(IDX:0-3)
     Nodes=m3 CPU_IDs=0-7 Mem=0 GRES=shard:4,gpu:1(IDX:2)
     Nodes=cpu4 CPU_IDs=5 Mem=0 GRES=
"""


def test_slurms_descriptions_are_read():
    nodes = slurm.parse_nodes(JOB)

    assert nodes == [Host("n1", 4, 16), Host("n2", 4, 16), Host("m3", 1, 8), Host("cpu4", 0, 1)]
    assert slurm.parse_counts("4(x2),3") == [4, 4, 3]


@pytest.mark.parametrize(("ranks", "slots"), [(12, [6, 6]), (9, [8, 1]), (None, [8, 8, 8])])
def test_fewer_ranks_than_slots_are_shared_equally_by_few_hosts(ranks, slots):
    cluster = Cluster("mpi", ranks=ranks, hosts=dict.fromkeys("abc", 8))

    assert list(choice.discover(cluster).slots.values()) == slots


def test_ranks_get_the_slots_of_the_hosts_that_they_were_really_started_on():
    slots = (Slot("a", 0), Slot("10.0.0.2", 1), Slot("c.example", 2))
    hellos = [
        Hello(0, rank, name, {}, Gpus(), [(0,)], 0)
        for rank, name in enumerate(["c", "a.example", "b"])
    ]

    assert environment.in_launched_order(ThisMachine(), slots, hellos) == (
        slots[2],
        slots[0],
        slots[1],
    )
