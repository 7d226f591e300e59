"""Real workers and commands that share made-up GPUs. test_gpu_cluster.py has a real one."""

import collections
import os

import pytest
from harness.commands import run
from harness.growing import epochs, growing, sizes
from harness.probing import gpus_of_trials, probe
from harness.searching import open_study

import optuna_mn

TWO_GPUS = {"CUDA_VISIBLE_DEVICES": "6,3"}


@pytest.mark.parametrize(
    ("options", "trials", "size", "expected"),
    [
        ([], 2, 1, [["3"], ["6"]]),
        ([], 6, 1, [["3"]] * 3 + [["6"]] * 3),
        (["--framework=mpi"], 3, 2, [["6", "3"]] * 3),
        (["--hosts=localhost:1"], 3, 1, [["6"]] * 3),
    ],
)
def test_commands_spread_and_then_share(tmp_path, options, trials, size, expected):
    options = ["--trials-per-gpu=3", *options]

    ranks, _ = probe(tmp_path, *options, trials=trials, size=size, env=TWO_GPUS)

    assert sorted([gpu for _, gpu in each] for each in gpus_of_trials(ranks)) == expected


@pytest.mark.parametrize(
    ("visible", "message"), [("", "localhost has no GPU"), ("0", "count GPUs, but localhost has 1")]
)
def test_a_listed_host_that_lacks_its_gpus_is_refused_before_any_trial(tmp_path, visible, message):
    line = "--hosts localhost:2 --trials-per-gpu 2 --backend gloo --trials 1 --minimize y"

    code, output = run(
        f"{line} -- echo y={{x~int(0,9)}}", tmp_path, env={"CUDA_VISIBLE_DEVICES": visible}
    )

    assert (code, message in output, "Trial 0" in output) == (1, True, False), output


def test_the_last_trial_grows_to_one_rank_on_each_gpu_and_the_plot_has_each_slot(mpi_cluster):
    def script(me):
        def objective(trial, comm):
            me.note(os.environ["CUDA_VISIBLE_DEVICES"])
            return epochs(me, trial, comm)

        growing(me, objective, me.cluster(trials_per_gpu=2))

    job = mpi_cluster.to_the_end(script, 4, env=TWO_GPUS)

    assert (job.value, list(map(sizes, job.trials))) == (None, [[1, 2]])
    seen = [[note for note in notes if isinstance(note, str)] for notes in job.notes]
    assert seen == [["6", "6,3"], ["6,3"], [], []]
    figure = optuna_mn.plot_allocation(open_study(f"sqlite:///{job.folder}/study.db"))
    rows = {trace.name: set(trace.y) for trace in figure.data}
    assert len(rows["Idle"]) == 4
    assert rows["Complete"] == {f"{os.uname().nodename}:{slot}" for slot in (0, 2)}


@pytest.mark.extended
def test_nccl_takes_trials_that_share_and_each_rank_limits_its_own_gpu(launcher):
    def script(me):
        def objective(trial, comm):
            from harness import fake_nccl

            (me.folder / str(trial.number)).touch()
            me.wait_for("1")
            me.note([call for call in fake_nccl.calls if call[0] in ("init", "limit")])
            return me.sum(1, comm)

        cluster = me.cluster(trials_per_gpu=2, preload=False)
        me.study(comm=cluster).optimize(objective, 2)

    job = launcher("cluster-torch").to_the_end(script, 4, env=TWO_GPUS | {"MADE_UP_NCCL": "1"})

    assert (job.value, [trial.value for trial in job.trials]) == (None, [2, 2]), job.output
    for rank in (0, 1):
        init = ("init", "cpu:gloo,cuda:nccl", f"cuda:{rank}", 1800)
        assert job.notes[rank] == [[init, ("limit", 7 / 16, rank)]] * 2
    hosts = [trial.system_attrs["optuna_mn:placement"][0]["hosts"] for trial in job.trials]
    assert collections.Counter(n // 2 for each in hosts for n in each[os.uname().nodename]) == {
        0: 2,
        1: 2,
    }
