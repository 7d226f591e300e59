"""What a failed trial on a `Cluster` leaves behind, and what the user is told about it."""

import multiprocessing
import os
import subprocess
import threading
import time

import psutil
import pytest
from harness.commands import rank_log
from harness.jobs import states
from harness.processes import wait_until

import optuna_mn


def fail_deep_down():
    raise MemoryError("The batch is too large.")


@pytest.mark.parametrize("peer", ["returns", "is blocked"])
def test_the_log_that_a_report_names_has_the_traceback_once(mpi_cluster, peer):
    def script(me):
        def objective(trial, comm):
            if me.rank == 1:
                fail_deep_down()
            return me.block() if peer == "is blocked" else 0

        me.study().optimize(objective, 2, catch=MemoryError, failure_timeout=5)

    job = mpi_cluster(script, 2)

    for number in (0, 1):
        report, log = job.failure(number)["traceback"], rank_log(mpi_cluster.folder, number, 1)
        assert report.endswith(f"trial-{number}/rank-1.log.")
        assert log.count(report.rpartition("\n")[0]) == 1
        assert "in fail_deep_down" in log


def test_a_breakpoint_says_how_to_debug_the_trial_and_that_way_works(mpi_cluster, mpich):
    def objective(trial, comm):
        x = trial.suggest_float("x", 0, 1)
        if trial.number == 1:
            breakpoint()
        return x

    def in_own_process(me):
        import optuna_mn

        study = optuna_mn.load_study(study_name="test", storage=me.url)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("pdb.set_trace", lambda: me.note("stopped"))
            return study.rerun(objective, study.trials[1])

    job = mpi_cluster(lambda me: me.study().optimize(objective, 3), 2)
    again = mpich(in_own_process, 1)

    assert job.error.type == "BdbQuit"
    assert "without the `Cluster`" in job.error.message
    assert "study.rerun(objective, study.trials[1])" in job.error.message
    assert (again.value, again.notes[0]) == (job.trials[1].params["x"], ["stopped"])


def start_an_orphan():
    """It ignores SIGTERM, has a session of its own, and its parent has ended."""
    text = "trap '' TERM; setsid sleep 600 >/dev/null 2>&1 & echo $!"
    return int(subprocess.check_output(["sh", "-c", text]))


def start_a_process():
    process = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
    process.start()
    return process.pid


@pytest.mark.parametrize("start", [start_an_orphan, start_a_process])
def test_a_failed_trials_process_ends_with_it_and_a_healthy_trials_stays(cluster, start):
    def script(me):
        def objective(trial, comm):
            children = [int(path.read_text()) for path in sorted(me.folder.glob("child-*"))]
            me.note((os.getpid(), [psutil.pid_exists(pid) for pid in children]))
            me.sum(1, comm)
            if me.rank == 1 and trial.number in (0, 2):
                pid = start() if trial.number else start_an_orphan()
                (me.folder / f"child-{trial.number}").write_text(str(pid))
                time.sleep(0.05)
            if trial.number in (1, 2):
                raise MemoryError
            return 0

        me.study().optimize(objective, 4, catch=MemoryError)

    job = cluster(script, 2)

    assert states(job.trials) == ["COMPLETE", "FAIL", "FAIL", "COMPLETE"]
    for notes in job.notes:
        pids, children = zip(*notes, strict=True)
        assert pids[0] == pids[1] == pids[2] != pids[3]
        assert children == ([], [True], [True], [False, False])


@pytest.mark.extended
def test_data_loaders_cost_no_restart_and_a_cached_one_keeps_its_processes(launcher):
    def script(me):
        import functools

        import torch

        def loader(**options):
            options |= {"num_workers": 1, "multiprocessing_context": "fork"}
            return torch.utils.data.DataLoader([0] * 9, collate_fn=lambda _: os.getpid(), **options)

        @functools.cache
        def cached():
            return loader(persistent_workers=True)

        def objective(trial, comm):
            me.note((os.getpid(), *set(cached())))
            time.sleep(0.05)
            if trial.number == 1:
                batches = iter(loader())
                raise MemoryError(next(batches))
            return 0

        me.study().optimize(objective, 3, catch=MemoryError)

    job = launcher("cluster-torch")(script, 1)

    assert states(job.trials) == ["COMPLETE", "FAIL", "COMPLETE"]
    assert job.notes[0] == job.notes[0][:1] * 3


def test_the_ways_of_plain_optuna_to_run_trials_at_once_point_to_ranks_per_trial(either_mode):
    def script(me):
        study = me.study()

        def optimize(**options):
            try:
                study.optimize(lambda trial, comm: 0, 1, **options)
            except (TypeError, RuntimeError) as error:
                me.note(str(error))

        def in_a_thread(*_):
            thread = threading.Thread(target=optimize)
            thread.start()
            thread.join()

        optimize(n_jobs=2)
        optimize(callbacks=[in_a_thread, lambda *_: optimize()])

    job = either_mode(script, 1)

    n_jobs, thread, callback = job.notes[0]
    assert "no `n_jobs`" in n_jobs and "`ranks_per_trial`" in n_jobs
    assert "another thread" in thread and "`ranks_per_trial`" in thread
    assert "from an objective or a callback" in callback
    assert states(job.trials) == ["COMPLETE"]


def test_a_cluster_inside_a_worker_is_named_as_such(mpi_cluster):
    def script(me):
        me.study().optimize(lambda trial, comm: me.study(study_name="inner"), 1)

    job = mpi_cluster(script, 2)

    assert "inside a worker of another `Cluster`" in job.error.message


@pytest.mark.parametrize("culprit", ["objective", "callback"])
def test_an_uncaught_error_says_at_once_what_the_search_waits_for(either_mode, culprit):
    def script(me):
        def objective(trial, comm):
            if trial.number == 0:
                wait_until(
                    lambda: "No more trials will start" in (me.folder / "output").read_text()
                )
            elif culprit == "objective":
                raise KeyError("lr")
            return 0

        def callback(study, trial):
            raise KeyError("lr")

        me.study(ranks_per_trial=1).optimize(objective, 9, callbacks=[callback])

    job = either_mode(script, 2)

    assert (job.error.type, len(job.trials), job.trials[0].value) == ("KeyError", 2, 0)
    assert job.output.count("because of the KeyError. It is raised once trial(s) 0 have") == 1
    assert ("With `catch=KeyError`" in job.output) == (culprit == "objective")


def test_only_ranks_that_print_leave_a_log(cluster):
    def script(me):
        def objective(trial, comm):
            if (trial.number, me.rank) == (1, 1):
                print("something")
            return 0

        def line(trial):
            return ["sh", "-c", "echo y=1 > values"]

        study = me.study()
        study.optimize(objective, 3)
        study.optimize(optuna_mn.Command(line, metric="y", metric_file="values"), 1)

    job = cluster(script, 2)

    [logs] = job.folder.glob("optuna-mn-logs/*")
    assert (job.value, job.states) == (None, ["COMPLETE"] * 4)
    assert sorted(logs.rglob("*")) == [logs / "trial-1", logs / "trial-1/rank-1.log"]
