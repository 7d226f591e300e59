"""The GPU paths on real CUDA and NCCL: `make test-gpu`. Two ranks share a GPU if there is one."""

import os
import textwrap

import pytest
import torch
from harness import processes
from harness.jobs import states, stored_trials

pytestmark = pytest.mark.gpu

PREAMBLE = """
import os, torch, optuna_mn, optuna_mn.torch
import torch.distributed as dist

if torch.cuda.device_count() == 1 and "RANK" in os.environ:
    os.environ["NCCL_HOSTID"] = "host-" + os.environ["RANK"]

def train(fail=lambda: None):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).cuda())
    loss = model(torch.ones(8, 4, device="cuda")).sum()
    fail()
    loss.backward()
    return model.module.bias.grad.item()

def run_out_of_memory():
    torch.empty(1 << 42, device="cuda")

def make_study(comm, **arguments):
    return optuna_mn.create_study(comm=comm, storage="sqlite:///s.db", **arguments)
"""


@pytest.fixture
def run(tmp_path):
    assert torch.cuda.is_available(), "These tests need a GPU and a CUDA build of torch."

    def run(launcher, script, preamble=PREAMBLE, **env):
        (tmp_path / "tune.py").write_text(preamble + textwrap.dedent(script))
        line = processes.command(launcher, 2, "tune.py")
        return processes.run(line, tmp_path, limit=300, env={"NCCL_SOCKET_IFNAME": "lo"} | env)

    run.trials = lambda: stored_trials(f"sqlite:///{tmp_path}/s.db")
    return run


def test_a_job_takes_both_kinds_of_tensor_and_outlives_running_out_of_memory(run):
    code, output = run(
        "torchrun",
        """
        def objective(trial, comm):
            dist.all_reduce(on_cpu := torch.ones(1))
            items = optuna_mn.gather(list(torch.ones(2, 3, device="cuda")), comm)
            assert {item.device.index for item in items} == {torch.cuda.current_device()}
            dist.all_reduce(on_gpu := torch.ones(1, device="cuda"), group=dist.new_group())
            total = on_cpu.item() + on_gpu.item() + train()
            if (trial.number, comm.rank()) == (1, 1):
                run_out_of_memory()
            return total

        make_study(optuna_mn.torch.world()).optimize(objective, 3, catch=torch.OutOfMemoryError)
        """,
    )

    assert code == 0, output
    assert [trial.value for trial in run.trials()] == [12, None, 12]


def test_two_ranks_on_one_gpu_are_offered_gloo(run):
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    script = "import optuna_mn.torch; optuna_mn.torch.world()"

    code, output = run("torchrun", script, preamble="", CUDA_VISIBLE_DEVICES=first)

    assert code != 0
    assert 'world("gloo")' in output


def test_a_crashed_rank_exits_while_its_peer_waits_in_nccl(run):
    code, output = run("torchrun", "rank = optuna_mn.torch.world().rank; train(lambda: 1 / rank)")

    assert code != 0
    assert "ZeroDivisionError" in output


def test_on_a_cluster_out_of_memory_and_a_device_side_assert_cost_one_trial_each(run):
    code, output = run(
        "alone",
        """
        def objective(trial, comm):
            def fail():
                if (trial.number, comm.rank()) == (1, comm.size() - 1):
                    run_out_of_memory()
                if (trial.number, comm.rank()) == (3, 0):
                    torch.zeros(1, device="cuda")[torch.tensor([5], device="cuda")].item()

            return train(fail)

        cluster = optuna_mn.Cluster("torch", ranks=min(2, torch.cuda.device_count()))
        make_study(cluster).optimize(objective, 5, catch=RuntimeError, failure_timeout=5)
        """,
    )

    assert code == 0, output
    assert states(run.trials()) == ["COMPLETE", "FAIL", "COMPLETE", "FAIL", "COMPLETE"]
