"""The rows of the failure table that end the job."""

import ctypes
import os
import re
import signal
import sys
import time

import optuna
import pytest
from harness.faults import second_trial
from harness.jobs import read_notes
from harness.processes import command, wait_until

import optuna_mn

# Each of these tests needs a new job. The decisions are the same under every launcher, so each
# fault has one job on MPICH. Another launcher is added where it has its own way to end the ranks.


@pytest.mark.parametrize(
    ("launch", "culprit"), [("mpich", 2), ("openmpi", 0), ("torch", 2)], indirect=["launch"]
)
def test_an_uncaught_error_is_raised_on_every_rank(launch, culprit):
    job = launch.to_the_end(lambda me: second_trial(me, culprit, KeyError("k"), "collective"))

    assert job.exit_code != 0
    assert job.error[:2] == ("KeyError", "'k'")
    assert job.states == ["COMPLETE", "FAIL"]
    for rank, error in enumerate(job.errors):
        assert "raise error" in error.traceback
        assert (f"on rank {culprit} (host" in error.traceback) == (rank != culprit)
    assert "[rank 1] KeyError: 'k'" in job.output


@pytest.mark.parametrize(
    ("launch", "culprit", "cause"),
    [
        ("mpich", 2, "ValueError"),
        ("mpich", 0, "TrialTimeoutError"),
        ("mpich", 0, "TrialPruned"),
        ("mpich", 2, "SystemExit"),
        ("openmpi", 0, "ValueError"),
        ("torch", 2, "SystemExit"),
    ],
    indirect=["launch"],
)
def test_a_rank_out_of_reach_ends_the_job(launch, culprit, cause):
    def script(me):
        if (cause, culprit) != ("ValueError", 2):
            me.hurry_the_watchdog()

        def objective(trial, comm):
            me.note(time.time())
            if me.rank == 2 - culprit:
                me.block()
            if me.rank == culprit and cause == "SystemExit":
                os.kill(os.getpid(), signal.SIGTERM)
            if me.rank == culprit and cause != "TrialTimeoutError":
                raise ValueError("the cause") if cause == "ValueError" else optuna.TrialPruned
            return 0

        timeout = 0.2 if cause == "TrialTimeoutError" else None
        study = me.study(max_retries=0)
        study.optimize(objective, 2, catch=Exception, failure_timeout=0.2, trial_timeout=timeout)

    job = launch.to_the_end(script)

    assert time.time() - job.notes[culprit][0] < 0.2 + 10
    assert job.exit_code != 0
    assert (job.returned, job.raised) == ({}, {})
    assert job.output.count("Ending the job") == 1
    assert re.search(rf"rank {2 - culprit}:  rank.py:\d+, blocked in C code", job.output)
    assert job.states == ["PRUNED" if cause == "TrialPruned" else "FAIL"]
    if cause == "TrialTimeoutError":
        assert "me.block()" in job.failure(0)["message"]
    elif cause != "TrialPruned":
        assert job.failure(0)["rank"] == culprit
    if cause != "TrialPruned":
        assert job.failure(0)["type"] == cause
        assert job.failure(0)["interrupted"] == (cause == "SystemExit")
        assert job.failure(0)["message"] in job.output


def test_another_rank_stores_the_failure_when_rank_0_is_stuck_holding_the_gil(mpich_or_torch):
    def script(me):
        me.hurry_the_watchdog()
        me.prepare_to_stand_in()

        def objective(trial, comm):
            if me.rank == 0:
                ctypes.PyDLL(None).sleep(600)
            return 1 / (me.rank - 2)

        me.study().optimize(objective, 2, failure_timeout=0)

    job = mpich_or_torch.to_the_end(script)

    assert job.exit_code != 0
    assert job.states == ["FAIL"]
    assert job.failure(0)["rank"] == 2
    assert job.output.count("Ending the job") == 1
    assert "rank 0:  no answer" in job.output


@pytest.mark.parametrize(
    ("either_mpi", "blocked_in"),
    [("mpich", "recv"), ("mpich", "split"), ("openmpi", "unguarded")],
    indirect=["either_mpi"],
)
@pytest.mark.extended
def test_what_the_guard_does_not_cover_ends_the_job(either_mpi, blocked_in):
    def script(me):
        me.hurry_the_watchdog()
        me.prepare_to_stand_in()

        def objective(trial, comm):
            other = comm.Split(0) if blocked_in == "split" else type(me.comm)(comm)
            if me.rank == 1:
                raise ValueError("the cause")
            return comm.recv(source=1) if blocked_in == "recv" else other.allreduce(1)

        me.study().optimize(objective, 2, catch=ValueError, failure_timeout=0)

    job = either_mpi.to_the_end(script, 2)

    assert job.exit_code != 0
    assert job.states == ["FAIL"]
    assert "ValueError: the cause" in job.output


@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.parametrize(
    ("signum", "seen"), [(signal.SIGINT, ("KeyboardInterrupt", "")), (15, ("SystemExit", "143"))]
)
def test_a_signal_to_one_rank_stops_all_after_the_users_handler(launch, culprit, signum, seen):
    def script(me):
        def handler(*args):
            time.sleep(0.3)
            me.note("handled")
            sys.exit(0)

        def objective(trial, comm):
            trial.suggest_float("x", 0, 1)
            if me.rank == culprit:
                os.kill(os.getpid(), signum)
            return me.sum(1, comm) if me.rank == 1 else time.sleep(600)

        previous = signal.signal(signum, handler)
        try:
            me.study().optimize(objective, 5, catch=Exception, failure_timeout=2)
        finally:
            assert signal.signal(signum, previous) is handler
            me.note(me.sum(1, me.comm))

    job = launch(script)

    assert job.error[:2] == seen
    assert job.notes == [["handled", 3] if rank == culprit else [3] for rank in range(3)]
    assert job.states == ["FAIL", "WAITING"]
    assert (job.failure(0)["rank"], job.failure(0)["interrupted"]) == (culprit, True)


@pytest.mark.parametrize(
    ("launch", "signum"),
    [
        ("mpich", signal.SIGINT),
        ("mpich", signal.SIGTERM),
        ("openmpi", signal.SIGINT),
        ("torch", signal.SIGTERM),
    ],
    indirect=["launch"],
)
def test_a_signal_to_the_launcher(launch, signum):
    def script(me):
        def objective(trial, comm):
            me.note("running")
            time.sleep(600)

        me.study().optimize(objective, 5)

    running = launch.start(script)
    wait_until(lambda: all(read_notes(launch.folder, rank) for rank in range(3)))
    running.launched.process.send_signal(signum)
    job = running.finish()

    assert job.exit_code != 0
    assert job.states[0] == "FAIL"
    assert job.failure(0)["interrupted"]
    # Open MPI's launcher turns both into SIGTERM, and kills the ranks a moment later.
    if launch.kind != "openmpi":
        assert job.error.type == ("SystemExit" if signum == signal.SIGTERM else "KeyboardInterrupt")


def test_an_objective_that_answers_sigterm_with_exit_0_still_ends_non_zero(mpich):
    def script(me):
        def objective(trial, comm):
            try:
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(600)
            finally:
                sys.exit(0)

        me.study().optimize(objective, 1)

    assert mpich(script).error[:2] == ("SystemExit", "143")


def test_a_signal_between_trials_starts_no_other(launch):
    def script(me):
        callbacks = [lambda study, trial: os.kill(os.getpid(), signal.SIGTERM)]
        me.study().optimize(lambda trial, comm: 0, 5, callbacks=callbacks)

    job = launch(script)

    assert job.error[:2] == ("SystemExit", "143")
    assert job.states == ["COMPLETE"]


@pytest.mark.parametrize(("launch", "culprit"), [("mpich", 2), ("openmpi", 0)], indirect=["launch"])
def test_sys_exit_on_one_rank_ends_the_job_non_zero(launch, culprit):
    def script(me):
        me.study().optimize(
            lambda t, comm: sys.exit() if me.rank == culprit else 0, 2, catch=Exception
        )

    job = launch.to_the_end(script)

    assert job.exit_code != 0
    assert job.error[:2] == ("SystemExit", "1")
    assert job.states == ["FAIL"]
    assert (job.failure(0)["rank"], job.failure(0)["interrupted"]) == (culprit, False)


@pytest.mark.extended
@pytest.mark.parametrize(("launch", "culprit"), [("mpich", 0), ("openmpi", 2)], indirect=["launch"])
def test_a_killed_ranks_trial_fails_once_its_heartbeat_lapses(launch, culprit):
    def script(me):
        def objective(trial, comm):
            if me.rank == culprit and trial.number == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            return me.sum(1, comm)

        study = me.study(load_if_exists=True, heartbeat_interval=0.4)
        study.optimize(objective, total_trials=1)

    assert launch.to_the_end(script).exit_code != 0
    job = launch(script)

    assert job.value is None
    assert job.states == ["FAIL", "COMPLETE"]
    assert job.failure(0)["interrupted"]


@pytest.mark.parametrize(
    ("launch", "when"),
    [("mpich", "before"), ("mpich", "after"), ("openmpi", "after"), ("torch", "before")],
    indirect=["launch"],
)
def test_an_error_outside_optimize_strands_nobody(launch, when):
    def script(me):
        study = me.study()
        if not me.is_torch:
            optuna_mn._comm.mpi.transport._EXIT_PATIENCE = 0.5
        assert me.rank != 1 or when != "before", "the cause"
        study.optimize(lambda trial, comm: 0, 1)
        assert me.rank != 1, "the cause"
        me.sum(1, me.comm)

    job = launch.to_the_end(script, 2)

    assert job.exit_code != 0
    assert "AssertionError: the cause" in job.output
    assert job.states == ["COMPLETE"] * (when == "after")


def test_python_m_mpi4py_covers_an_exit_before_our_first_call(either_mpi):
    def script(me):
        if me.rank == 1:
            me.wait_for("waiting")
            sys.exit(7)
        (me.folder / "waiting").touch()
        optuna_mn.create_study()

    def argv(*script):
        return command(either_mpi.kind, 2, "-m", "mpi4py", *script)

    job = either_mpi.to_the_end(script, 2, argv=argv)

    assert job.exit_code == 7
    assert job.returned == {}
    assert {rank: error[:2] for rank, error in job.raised.items()} == {1: ("SystemExit", "7")}


def test_without_thread_multiple_a_failure_still_costs_a_trial_or_ends_the_job(mpich):
    def script(me):
        me.hurry_the_watchdog()

        def objective(trial, comm):
            if me.rank == 1:
                raise ValueError("the cause")
            return comm.allreduce(1) if trial.number < 2 else me.block()

        study = me.study()
        with pytest.raises(RuntimeError, match="MPI_THREAD_MULTIPLE"):
            me.study(ranks_per_trial=1)
        for _ in range(3):
            study.optimize(objective, 1, catch=ValueError, failure_timeout=0)

    def argv(*script):
        # MPICH's launcher often misses a rank's plain exit. With this flag it always does.
        mpiexec, *rest = command("mpich", 2, *script)
        return [mpiexec, "-disable-auto-cleanup", *rest]

    job = mpich.to_the_end(script, 2, env={"MPI4PY_RC_THREAD_LEVEL": "funneled"}, argv=argv)

    assert job.exit_code != 0
    assert job.states == ["FAIL"] * 3
    assert job.output.count("This MPI lacks MPI_THREAD_MULTIPLE, so") == 1
    assert "Ending the job: trial 2 failed on rank 1" in job.output
