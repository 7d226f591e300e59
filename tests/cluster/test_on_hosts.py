"""A `Cluster` on three hosts, through Slurm, mpiexec and ssh. Run by `make test-cluster`."""

import itertools
import os
import signal
import socket
import sys
import time

import pytest
from harness.growing import epochs, growing, sizes
from harness.hosts import ADDRESSES, OVER_TCP
from harness.jobs import read_notes
from harness.processes import wait_until

import optuna_mn

pytestmark = pytest.mark.cluster


@pytest.fixture
def across(hosts, launcher, request):
    """Starts `script(me, cluster)` as a driver on the first host, with two slots on each host."""

    def start(how, framework, script):
        env, prefix, arguments = dict(OVER_TCP), [], {"ranks": None}
        if how == "srun":
            env |= request.getfixturevalue("slurm").env
            prefix = ["salloc", "--no-kill", "--nodes=3", "--gpus-per-node=2"]
        elif how == "ssh":
            env |= request.getfixturevalue("sshd").env
            arguments |= {"hosts": "node[1-3]:2", "launcher": "ssh"}
        else:
            arguments |= {
                "hosts": dict.fromkeys(ADDRESSES, 2),
                "launcher_args": hosts.launcher_args,
            }
        return launcher(f"cluster-{framework}").start(
            lambda me: script(me, me.cluster(**arguments)),
            6,
            argv=lambda *line: hosts.on("node1", *prefix, sys.executable, *line),
            env=env,
        )

    return start


@pytest.mark.parametrize(
    ("how", "framework"), [("srun", "mpi"), ("srun", "torch"), ("hosts", "mpi"), ("ssh", "torch")]
)
def test_trials_share_hosts_but_no_gpu_and_a_segfault_costs_one(across, how, framework):
    def script(me, cluster):
        def objective(trial, comm):
            began, env = time.time(), os.environ
            (me.folder / str(trial.number)).touch()
            me.wait_for("1")
            if (trial.number, me.rank) == (2, 1):
                os.kill(os.getpid(), signal.SIGSEGV)
            time.sleep(0.3)
            place = (socket.gethostname(), env.get("CUDA_VISIBLE_DEVICES"))
            me.note((place, began, time.time()))
            return me.sum(1, comm)

        me.study(comm=cluster, ranks_per_trial=3).optimize(objective, total_trials=6)

    job = across(how, framework, script).finish()

    assert job.value is None
    assert [trial.value for trial in job.trials] == [3, 3, None, 3, 3, 3, 3]
    assert "rank 1 (host node2) of trial 2 was killed by SIGSEGV" in job.failure(2)["message"]
    uses = [use for notes in job.notes for use in notes]
    gpus = ["0", "1"] if how == "srun" else [None]
    assert {use[0] for use in uses} == set(itertools.product(ADDRESSES, gpus))
    for one, other in itertools.combinations(uses, 2) if how == "srun" else ():
        assert one[0] != other[0] or one[2] <= other[1] or other[2] <= one[1]


@pytest.mark.parametrize(
    ("how", "framework"), [("srun", "mpi"), ("srun", "torch"), ("hosts", "mpi"), ("ssh", "torch")]
)
@pytest.mark.deadline
def test_a_trial_on_a_lost_host_resumes_on_the_others(across, hosts, tmp_path, how, framework):
    def script(me, cluster):
        def objective(trial, comm):
            checkpoint = trial.checkpoint_dir / "epoch"
            resumes = me.sum(checkpoint.exists(), comm) > 0
            me.note((trial.number, socket.gethostname(), resumes, time.time()))
            while trial.number == 0:
                checkpoint.touch()
                (me.folder / f"alive-{socket.gethostname()}").touch()
                time.sleep(0.1)
            return me.sum(1, comm)

        study = me.study(comm=cluster, ranks_per_trial=4, checkpoint_dir="checkpoints")
        study.optimize(objective, total_trials=3)

    running = across(how, framework, script)
    wait_until(lambda: not running.alive or all(read_notes(tmp_path, r) for r in range(4)))
    hosts.cut()
    cut_at = time.time()
    job = running.finish()

    assert job.value is None
    assert job.states == ["FAIL", "COMPLETE", "COMPLETE", "COMPLETE"]
    assert (job.failure(0)["type"], job.failure(0)["host"]) == ("WorkerLostError", "node2")
    first, retry = ([notes[index] for notes in job.notes[:4]] for index in (0, 1))
    assert [note[1] for note in first] == ["node1", "node1", "node2", "node2"]
    assert [note[:3] for note in retry] == [(1, f"node{n}", True) for n in (1, 1, 3, 3)]
    assert (tmp_path / "alive-node2").stat().st_mtime < retry[0][3] < cut_at + 30


def test_a_lost_host_disturbs_no_trial_on_another(across, hosts, tmp_path):
    def script(me, cluster):
        def objective(trial, comm):
            (me.folder / f"running-{trial.number}").touch()
            while not me.sum((me.folder / "lost").exists(), comm):
                trial.should_prune()
                time.sleep(0.1)
            trial.set_user_attr("host", socket.gethostname())
            return me.sum(1, comm)

        hosts = {"node1": 4, "node2": 2}
        wider = me.cluster(ranks=None, hosts=hosts, launcher_args=cluster.launcher_args)
        first_ends = [lambda study, trial: (me.folder / "lost").touch()]
        me.study(comm=wider, ranks_per_trial=2).optimize(
            objective, total_trials=3, callbacks=first_ends
        )

    running = across("hosts", "mpi", script)
    wait_until(lambda: not running.alive or (tmp_path / "running-2").exists())
    hosts.cut()
    job = running.finish()

    assert job.value is None
    assert sorted(job.states[:3]) == ["COMPLETE", "COMPLETE", "FAIL"]
    failure = job.failure(job.states.index("FAIL"))
    assert (failure["type"], failure["host"], failure["interrupted"]) == (
        "WorkerLostError",
        "node2",
        True,
    )
    assert [t.user_attrs["host"] for t in job.trials if t.value == 2] == ["node1"] * 3


@pytest.mark.parametrize(("host", "seconds"), [("node2", 12), ("node1", 20)])
def test_hosts_whose_link_or_whose_drivers_was_cut_come_back(
    across, hosts, tmp_path, host, seconds
):
    def script(me, cluster):
        def objective(trial, comm):
            me.note((trial.number, socket.gethostname()))
            time.sleep(600 * (trial.number < 2))
            trial.report(0, 0)
            while len(read_notes(me.folder, 0)) < 4:
                time.sleep(0.1)
            return 0

        others = {"node2": 1, "node3": 1} if host == "node1" else {"node2": 2}
        remote = me.cluster(ranks=None, hosts=others, launcher_args=cluster.launcher_args)
        me.study(comm=remote, ranks_per_trial=1).optimize(objective, total_trials=2)

    running = across("hosts", "mpi", script)
    wait_until(lambda: not running.alive or len(read_notes(tmp_path, 0)) == 2)
    hosts.cut(host)
    time.sleep(seconds)
    hosts.mend(host)
    job = running.finish()

    assert (job.value, job.states) == (None, ["FAIL"] * 2 + ["COMPLETE"] * 2)
    assert sorted(name for _, name in job.notes[0][:2]) == sorted(n for _, n in job.notes[0][2:])
    for number in (0, 1):
        assert "its host has stopped answering" in job.failure(number)["message"]
    assert "MPI_Abort" not in job.output


def test_rerun_and_optimize_avoid_a_host_that_was_lost(across, hosts, tmp_path):
    def script(me, cluster):
        def objective(trial, comm):
            me.note(socket.gethostname())
            time.sleep(600 * (trial.number == 0))
            return 0

        pair = {"node2": 1, "node3": 1}
        remote = me.cluster(ranks=None, hosts=pair, launcher_args=cluster.launcher_args)
        study = me.study(comm=remote, ranks_per_trial=1)
        study.optimize(objective, total_trials=1)
        study.rerun(objective)
        study.optimize(objective, 2)

    running = across("hosts", "mpi", script)
    wait_until(lambda: not running.alive or read_notes(tmp_path, 0))
    hosts.cut()
    job = running.finish()

    assert (job.value, job.notes[0]) == (None, ["node2"] + ["node3"] * 4)


@pytest.mark.own_slurm
def test_agents_go_on_starting_trials_while_slurms_controller_is_down(across, slurm, tmp_path):
    def script(me, cluster):
        def arguments(trial):
            wait = "touch running; until [ -e down ]; do sleep 0.1; done"
            return ["sh", "-c", f"{wait}; echo $SLURM_STEP_ID >> steps; echo y=1"]

        study = me.study(comm=cluster, ranks_per_trial=6)
        study.optimize(optuna_mn.Command(arguments, metric="y", metric_rank=0), 3)
        (me.folder / "done").touch()

    running = across("srun", "torch", script)
    wait_until(lambda: not running.alive or (tmp_path / "running").exists())
    slurm.stop_controller()
    (tmp_path / "down").touch()
    wait_until(lambda: not running.alive or (tmp_path / "done").exists(), 120)
    # Without it, salloc could not give the nodes back.
    slurm.start_controller()
    job = running.finish()

    assert (job.value, job.states) == (None, ["COMPLETE"] * 3)
    assert sorted((tmp_path / "steps").read_text().split()) == sorted("012" * 6)
    assert "No trial starts" not in job.output


@pytest.mark.own_slurm
def test_with_mpi_a_search_waits_while_slurms_controller_is_down(across, slurm, tmp_path):
    def script(me, cluster):
        def arguments(trial):
            wait = "touch running; until [ -e down ]; do sleep 0.1; done"
            return ["sh", "-c", f"{wait}; echo y=1"]

        study = me.study(comm=cluster, ranks_per_trial=6)
        study.optimize(optuna_mn.Command(arguments, metric="y"), 2)

    running = across("srun", "mpi", script)
    wait_until(lambda: not running.alive or (tmp_path / "running").exists())
    slurm.stop_controller()
    (tmp_path / "down").touch()
    wait_until(lambda: not running.alive or "The search waits" in (tmp_path / "output").read_text())
    slurm.start_controller()
    job = running.finish()

    assert (job.value, job.states) == (None, ["COMPLETE"] * 2)
    assert "Unable to contact slurm controller" in job.output.partition("The search waits")[2]


@pytest.mark.parametrize(
    ("how", "arguments", "words"),
    [
        ("srun", {"ranks": 7, "backend": "gloo"}, "the allocation has only 6 slot(s)"),
        ("hosts", {"hosts": {"node1": 1, "nowhere": 1}}, "Workers could not start on nowhere"),
    ],
)
def test_slots_that_are_not_there_use_up_no_trial(across, how, arguments, words):
    def script(me, cluster):
        changed = me.cluster(**{"ranks": None, "launcher_args": cluster.launcher_args} | arguments)
        me.study(comm=changed, ranks_per_trial=1).optimize(lambda trial, comm: me.note("ran"), 4)

    job = across(how, "torch", script).finish()

    assert words in job.error.message
    assert job.notes == [[]] * 6


def test_a_trial_grows_across_hosts(across):
    def script(me, cluster):
        def objective(trial, comm):
            return epochs(me, trial, comm) + len(set(comm.allgather(socket.gethostname())))

        growing(me, objective, cluster)

    job = across("srun", "mpi", script).finish()

    assert job.value is None
    assert [(trial.value, sizes(trial)) for trial in job.trials] == [(2, [1, 4])]
    assert [epoch for _, epoch, _ in job.notes[0]] == list(range(5))
