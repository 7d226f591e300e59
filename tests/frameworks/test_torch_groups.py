"""Process groups and device meshes that the objective makes."""

import contextlib
import gc
import os
import threading

import pytest
import torch
import torch.distributed as dist
from harness.mesh_training import train_on_a_mesh
from torch.distributed.device_mesh import init_device_mesh


def threads_and_descriptors():
    gc.collect()
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))


@pytest.mark.extended
def test_failures_on_a_2d_mesh_cost_one_trial_each_and_nothing_piles_up(torchrun):
    trials = 30
    places = ["before the mesh", "after the mesh", "before backward", "before the mean"]

    def script(me):
        def objective(trial, comm):
            def fail(place):
                turn, phase = divmod(trial.number, 3)
                if (phase, place, me.rank) == (1, places[turn % 4], (turn + turn // 4 + 1) % 4):
                    raise torch.OutOfMemoryError

            me.note(threads_and_descriptors())
            # The first mesh has another shape, so equal meshes get differently named groups.
            return train_on_a_mesh(2 if trial.number else 4, fail)

        me.study().optimize(objective, trials, catch=torch.OutOfMemoryError, failure_timeout=600)

    job = torchrun(script, 4)

    assert job.value is None
    assert job.states == ["COMPLETE", "FAIL", "COMPLETE"] * (trials // 3)
    assert {job.failure(number)["type"] for number in range(1, trials, 3)} == {"OutOfMemoryError"}
    losses = [trial.value for trial in job.trials[1:] if trial.values]
    assert losses == [losses[0]] * len(losses)
    assert losses[0] == pytest.approx(train_on_a_mesh(None))
    # An older torch itself holds on to meshes.
    for notes in job.notes if torch.__version__ >= "2.13" else ():
        for counts in zip(*notes, strict=True):
            # From the first rebuild on, since torch's default arguments keep the very first group.
            # A thread that has been joined can linger in /proc for a moment.
            assert min(counts[-3:]) <= min(counts[2:5]), counts
            assert max(counts[2:]) <= min(counts[2:]) + 4, counts


@pytest.mark.parametrize("owner", ["world", "user"])
def test_a_group_is_freed_once_every_rank_has_let_go_of_it(torchrun, owner):
    def script(me):
        def objective(trial, comm):
            me.note(len(dist.distributed_c10d._world.pg_map) - at_first)
            if trial.number == 0:
                kept["mesh"] = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))["b"]
                kept["group"] = dist.new_group([0, 1, 2, 3])
            if trial.number == 2 and me.rank:
                del kept["group"]
            if trial.number == 3:
                kept.clear()
            pair = dist.new_group([me.rank % 2, me.rank % 2 + 2], use_local_synchronization=True)
            total = me.sum(1, pair) + me.sum(1, dist.new_group())
            if "mesh" in kept:
                total += me.sum(1, kept["mesh"].get_group())
            return total + (me.sum(1, kept["group"]) if trial.number < 2 else 0)

        study = me.study(comm=me.comm if owner == "world" else dist.new_group())
        kept, at_first = {}, len(dist.distributed_c10d._world.pg_map)
        study.optimize(objective, 5)
        return [trial.value for trial in study.trials]

    job = torchrun(script, 4)

    assert job.value == [12, 12, 8, 6, 6]
    # An older torch keeps a table of the meshes that have been sliced.
    assert job.notes == [[0, 3, 3, 3, 0 if torch.__version__ >= "2.10" else 2]] * 4


@pytest.mark.parametrize("owner", ["world", "groups", "user"])
def test_a_rank_that_waits_in_a_new_group_is_freed(torchrun, owner):
    def script(me):
        def objective(trial, comm):
            group = dist.new_group()
            if trial.number == 0 and comm.rank() == 1:
                raise ValueError
            return me.sum(1, group)

        comm = dist.new_group() if owner == "user" else me.comm
        study = me.study(comm=comm, ranks_per_trial=2 if owner == "groups" else None)
        study.optimize(objective, 3, catch=ValueError, failure_timeout=600)
        return me.sum(1, comm)

    job = torchrun(script, 4)

    assert job.value == 4
    assert job.failure(0)["type"] == "ValueError"
    assert [trial.value for trial in job.trials] == [None, *[2 if owner == "groups" else 4] * 2]


def test_a_rank_that_skips_new_group_is_named(torchrun):
    def script(me):
        def objective(trial, comm):
            if me.rank < 2:
                dist.new_group([0, 1])
            return 0

        me.study().optimize(objective, 1)

    error = torchrun(script, 4).error

    assert error.type == "LockstepError"
    assert "ranks 0-1:  new_group   test_torch_groups.py:" in error.message


@pytest.mark.parametrize("which", ["the default group", "a new group"])
def test_a_group_can_be_destroyed_while_gloos_thread_still_holds_a_tensor(launcher, which):
    def script(me):
        def objective(trial, comm):
            group = dist.new_group() if which == "a new group" else None
            # On one core, such a thread gives way as soon as it has woken the main one.
            pythons = {thread.native_id for thread in threading.enumerate()}
            for thread in set(map(int, os.listdir("/proc/self/task"))) - pythons:
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
            dist.all_reduce(torch.ones(1), group=group)
            dist.destroy_process_group(group)
            return 0

        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
        me.study().optimize(objective, 5)

    job = launcher("torch-alone").to_the_end(script, 1)

    assert (job.value, job.states) == (None, ["COMPLETE"] * 5)
