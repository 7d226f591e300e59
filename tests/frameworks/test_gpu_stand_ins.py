"""The GPU paths, on a stand-in for NCCL. test_gpu.py runs them on the real thing."""

import datetime
import re
import textwrap

import pytest
import torch
from harness import processes
from harness.jobs import states, stored_trials

from optuna_mn._comm.torch import devices
from optuna_mn.torch import world

PREAMBLE = """
import os, sys, weakref, torch, optuna_mn, optuna_mn.torch
from harness import fake_nccl as nccl
nccl.install(["a", "b"])
"""


def run(folder, script):
    (folder / "tune.py").write_text(PREAMBLE + textwrap.dedent(script))
    return processes.run(processes.command("torchrun", 2, "tune.py"), folder)


@pytest.mark.extended
def test_after_a_failure_nccl_is_aborted_and_memory_is_freed_before_the_next_group(tmp_path):
    code, output = run(
        tmp_path,
        """
        class Model:
            pass

        def objective(trial, comm):
            if trial.number == 0:
                model = Model()
                model.cycle = model
                weakref.finalize(model, nccl.calls.append, "model freed")
                nccl.state.has_queued_kernel = True
                if comm.rank() == 1:
                    raise torch.OutOfMemoryError
            return optuna_mn.mean(1, comm)

        world = optuna_mn.torch.world()
        assert world is optuna_mn.torch.world("NCCL", timeout=1800)
        study = optuna_mn.create_study(comm=world)
        study.optimize(objective, 2, catch=torch.OutOfMemoryError)

        init = ("init", "cpu:gloo,cuda:nccl", f"cuda:{world.rank}", 1800)
        assert nccl.calls[-2:] == ["empty_cache", init], nccl.calls
        nccl.calls.remove("model freed")
        assert nccl.calls == ["empty_cache", init, "abort", "destroy", "empty_cache", init]
        print(f"rank {world.rank} has {[trial.value for trial in study.trials]}")
        """,
    )

    assert code == 0, output
    assert "rank 0 has [None, 1.0]" in output
    assert "rank 1 has [None, 1.0]" in output


@pytest.mark.extended
def test_an_abort_that_blocks_ends_the_job(tmp_path):
    code, output = run(
        tmp_path,
        """
        nccl.state.abort_blocks = True
        study = optuna_mn.create_study(comm=optuna_mn.torch.world(), storage="sqlite:///s.db")
        study.optimize(lambda trial, comm: 1 / comm.rank(), 2, catch=Exception, failure_timeout=0)
        """,
    )

    assert code != 0
    assert "ZeroDivisionError" in output
    assert states(stored_trials(f"sqlite:///{tmp_path}/s.db")) == ["FAIL"]


@pytest.mark.extended
@pytest.mark.parametrize(
    ("crash", "abort_blocks"), [("1 / 0", False), ("1 / 0", True), ("sys.exit(3)", True)]
)
def test_a_crashed_rank_exits_although_its_peer_is_blocked(tmp_path, crash, abort_blocks):
    code, output = run(
        tmp_path,
        f"""
        optuna_mn._comm.torch.leaving.PATIENCE = 1
        world = optuna_mn.torch.world()
        nccl.state.has_queued_kernel, nccl.state.abort_blocks = True, {abort_blocks}
        {crash} if world.rank else nccl.block()
        """,
    )

    assert code != 0
    assert f"exitcode: {3 if 'exit' in crash else 1}) local_rank: 1" in output


@pytest.mark.parametrize(
    ("visible", "host_ids", "backends", "expected"),
    [
        (["ab", "ab"], "", [None] * 2, ["cuda:0", "cuda:1"]),
        (["a", "b"], "", [None] * 2, ["cuda:0", "cuda:0"]),
        (["a", "a"], "xy", [None] * 2, ["cuda:0", "cuda:0"]),
        (["a", "a"], "", ["gloo"] * 2, ["None", "None"]),
        (["a", "a"], "xx", [None] * 2, 'ranks 0-1 on .* share GPU a.*world."gloo"'),
        (["a", "a"], "", ["nccl"] * 2, 'ranks 0-1 on .* share GPU a.*world."gloo"'),
        (["a", ""], "", [None] * 2, "rank 0:  cpu:gloo,cuda:nccl\n  rank 1:  gloo"),
        (["a", ""], "", ["nccl"] * 2, "NCCL needs a GPU, and rank 1 has none"),
    ],
)
def test_each_nccl_rank_gets_a_gpu_of_its_own(torchrun, visible, host_ids, backends, expected):
    def script(me):
        import types

        gpus, current = [types.SimpleNamespace(uuid=uuid) for uuid in visible[me.rank]], []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.distributed, "is_nccl_available", lambda: True)
            patch.setattr(torch.cuda, "is_available", lambda: bool(gpus))
            patch.setattr(torch.cuda, "device_count", gpus.__len__)
            patch.setattr(torch.cuda, "get_device_properties", gpus.__getitem__)
            patch.setattr(torch.cuda, "set_device", current.append)
            patch.setattr(torch.cuda, "current_device", current.pop)
            if host_ids:
                patch.setenv("NCCL_HOSTID", host_ids[me.rank])
            return str(devices.choose(me.comm.job, backends[me.rank])[1])

    job = torchrun(script, 2)

    if isinstance(expected, list):
        assert job.values == expected
    else:
        assert re.search(expected, job.error.message)


@pytest.mark.extended
def test_the_timeout_bounds_a_collective_of_a_rebuilt_group_too(torchrun):
    def script(me):
        def objective(trial, comm):
            if trial.number == 0:
                raise ValueError
            if me.rank == 0:
                me.wait_for("timed out")
            try:
                return me.sum(1, comm)
            finally:
                (me.folder / "timed out").touch()

        me.comm.timeout = datetime.timedelta(seconds=3)
        me.study().optimize(objective, 2, catch=Exception)

    job = torchrun.to_the_end(script, 2)

    assert job.states == ["FAIL", "FAIL"]
    assert "Timed out waiting 3000ms" in job.output


def test_world_takes_any_letter_case_and_checks_its_timeout(torchrun):
    def script(me):
        with pytest.raises(ValueError, match="joined with a timeout of 0:30:00"):
            world(timeout=60)
        for bad in (0, "10", float("nan"), datetime.timedelta(-1)):
            with pytest.raises(ValueError, match="positive, finite timedelta or number of seconds"):
                world(timeout=bad)
        with pytest.raises(TypeError, match="`backend` must be a name"):
            world(0)
        return world("Gloo", timeout=datetime.timedelta(minutes=30)) is me.comm

    assert torchrun(script, 2).value is True
