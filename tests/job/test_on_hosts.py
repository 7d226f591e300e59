"""Several hosts, and Slurm. Run by `make test-cluster`, as root."""

import contextlib
import os
import socket
import sys
import time

import pytest
from harness import processes
from harness.examples import seed_resuming_study
from harness.hosts import OVER_TCP
from harness.jobs import read_notes, states, stored_trials
from harness.postgres import Postgres
from harness.processes import ROOT, wait_until

pytestmark = pytest.mark.cluster
either_transport = pytest.mark.parametrize("kind", ["mpich", "torch-mpiexec"])


def start_across(hosts, launch, script, ranks_per_host=1):
    def argv(*script):
        return hosts.mpiexec(ranks_per_host, sys.executable, *script)

    return launch.start(script, 2 * ranks_per_host, argv=argv, env=OVER_TCP)


@either_transport
def test_a_search_across_two_hosts_with_the_database_on_rank_0s(hosts, launcher, kind):
    def script(me):
        def objective(trial, comm):
            x = trial.suggest_float("x", 0, 1)
            if (trial.number, me.rank) == (3, 2):
                raise ValueError
            return x * me.sum(1, comm)

        with socket.socket() as probe:
            me.note(probe.connect_ex(("127.0.0.1", port)) == 0)
        study = me.study(storage=url)
        me.note((socket.gethostname(), study.local_rank))
        study.optimize(objective, 20, catch=ValueError)
        failure = study.trials[3].user_attrs["optuna_mn:failure"]
        ratios = [trial.value and trial.value / trial.params["x"] for trial in study.trials]
        return ratios, failure["rank"], failure["host"]

    with contextlib.closing(Postgres(hosts.on("node1"))) as server:
        url, port = server.new_database(), server.port
        job = start_across(hosts, launcher(kind), script, 2).finish()

    assert job.value == ([4] * 3 + [None] + [4] * 16, 2, "node2")
    assert job.notes == [[rank < 2, (f"node{1 + rank // 2}", rank % 2)] for rank in range(4)]
    # Each trial takes at least two steps across the link.
    assert hosts.packets() > 2 * 2 * 20


@either_transport
@pytest.mark.deadline
def test_with_the_link_cut_the_trial_fails_and_both_sides_end(hosts, launcher, kind):
    def script(me):
        def objective(trial, comm):
            me.note(os.getpid())
            while True:
                me.sum(1, comm)
                trial.should_prune()

        me.prepare_to_stand_in()
        me.study().optimize(objective, 3, trial_timeout=3, failure_timeout=1, catch=Exception)

    launch = launcher(kind)
    running = start_across(hosts, launch, script)
    wait_until(lambda: all(read_notes(launch.folder, rank) for rank in range(2)))
    hosts.cut()
    pids = {read_notes(launch.folder, rank)[0] for rank in range(2)}

    wait_until(lambda: not pids & {p.pid for p in running.launched.survivors()}, 3 + 1 + 10 + 5)
    [trial] = stored_trials(f"sqlite:///{launch.folder}/study.db")
    assert trial.state.name == "FAIL"
    assert trial.user_attrs["optuna_mn:failure"]["type"] == "TrialTimeoutError"


@pytest.mark.parametrize(
    ("script", "stopped_by"),
    [("mpi", "requeue"), ("mpi", "the time limit's signal"), ("torch", "the time limit's signal")],
)
def test_a_batch_job_is_requeued_in_mid_trial_and_resumes(slurm, tmp_path, script, stopped_by):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    has_a_checkpoint = seed_resuming_study(tmp_path, "chainer" if script == "mpi" else script)
    job = slurm("sbatch", "--parsable", f"examples/slurm/{script}.sbatch", cwd=tmp_path)
    wait_until(has_a_checkpoint)
    if stopped_by == "requeue":
        slurm("scontrol", "requeue", job)
    else:
        slurm("scancel", "--batch", "--signal=USR1", job)

    def has_ended():
        time.sleep(0.5)
        return slurm.field(job, "JobState") in ("COMPLETED", "FAILED")

    wait_until(has_ended)
    output = (tmp_path / f"slurm-{job}.out").read_text()
    assert (slurm.field(job, "JobState"), slurm.field(job, "Restarts")) == ("COMPLETED", "1"), (
        output
    )
    assert "Rank 0 resumes at epoch" in output
    assert "Rank 1 resumes at epoch" in output
    trials = stored_trials(f"sqlite:///{tmp_path}/resume.db")
    assert sorted(states(trials)) == ["COMPLETE"] * 5 + ["FAIL"]


def test_srun_without_mpi_gets_our_error_but_a_script_alone_is_fine(slurm, hosts, tmp_path):
    quickstart = [sys.executable, ROOT / "examples/quickstart.py"]

    def run(*launcher):
        return processes.run(hosts.on("node1", *launcher, *quickstart), tmp_path, env=slurm.env)

    code, output = run("srun", "-n", 2)
    assert code != 0
    assert output.count("Pass `--mpi=pmi2`") == 2, output
    assert run("salloc", "-n", 2)[0] == 0
