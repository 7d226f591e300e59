"""Real searches, which this process reads and stops through their storage."""

import contextlib
import signal
import sys
import time

import optuna
import psutil
import pytest
from harness import docs, processes
from harness.commands import CLI, facts_of, write
from harness.jobs import states
from harness.processes import wait_until
from harness.records import present
from harness.searching import extended, open_study

from optuna_mn._storage import opening

DRIVER = """
    import os, pathlib, signal, sys, time
    import optuna, optuna_mn

    def objective(trial, comm):
        print("output of trial", trial.number, flush=True)
        pathlib.Path(f"{trial.number}.new").write_text(str(os.getpid()))
        os.rename(f"{trial.number}.new", f"pid-{trial.number}")
        if trial.number == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        try:
            while not os.path.exists("finish"):
                trial.should_prune()
                time.sleep(0.05)
        except optuna.TrialPruned:
            print("clean-up", flush=True)
            raise
        return 1

    def line(trial):
        start = f"trap 'touch warned' TERM; echo $$ > new; mv new pid-{trial.number}"
        return ["sh", "-c", f"{start}; until [ -e finish ]; do sleep 0.1; done; echo y=1"]

    storage, slots, kind = sys.argv[1:]
    study = optuna_mn.create_study(
        study_name="test", storage=storage, load_if_exists=True, ranks_per_trial=1,
        comm=optuna_mn.Cluster("mpi", ranks=int(slots)),
    )
    work = optuna_mn.Command(line, metric="y") if kind == "command" else objective
    study.optimize(work, total_trials=99)
    print("went on")
"""


@pytest.fixture(params=["study.journal", *extended("sqlite", "postgresql")])
def storage(request, tmp_path):
    if request.param == "postgresql":
        return request.getfixturevalue("server").new_database(by_socket=True)
    return (
        f"sqlite:///{tmp_path}/study.db" if request.param == "sqlite" else tmp_path / request.param
    )


@pytest.fixture
def start(tmp_path):
    write(tmp_path, "driver.py", DRIVER)
    with contextlib.ExitStack() as jobs:
        yield lambda *line: jobs.enter_context(processes.Launched(line, tmp_path))


@contextlib.contextmanager
def opened(storage):
    yield (study := open_study(storage))
    if engine := opening.server_of(study._storage):
        engine.dispose()


def trials_in(storage):
    with opened(storage) as study:
        return study.trials


def jobs_shown(here):
    return [(job["trials"], job["state"]) for job in facts_of(here)["jobs"]]


def test_trials_of_two_jobs_are_stopped_and_then_the_search(here, start, storage, tmp_path):
    def pid_of(number):
        wait_until((tmp_path / f"pid-{number}").exists, what=f"trial {number}")
        return int((tmp_path / f"pid-{number}").read_text())

    objectives = start(sys.executable, "driver.py", storage, 2, "objective")
    running, frozen = pid_of(0), pid_of(1)
    commands = start(sys.executable, "driver.py", storage, 1, "command")
    quiet = pid_of(2)
    follower = start(*CLI, "logs", 0, "--follow")
    wait_until(lambda: jobs_shown(here) == [([0, 1], "running"), ([2], "running")])
    wait_until(lambda: "output of trial 0" in follower.output)

    code, output = here("stop 0 1 2")

    assert (code, output.count(" is stopped.\n")) == (0, 3), output
    # The worker that has left its trial by itself takes the next one.
    assert running in [pid_of(number) for number in (3, 4, 5)]
    assert [psutil.pid_exists(pid) for pid in (frozen, quiet)] == [False, False]
    assert (tmp_path / "warned").exists()
    assert "output of trial 0\nclean-up\n" in here("logs 0")[1]
    assert follower.wait() == 0

    [told] = wait_until(lambda: jobs_shown(here)[1][0])
    with opened(storage) as study:
        study.tell(told, state=optuna.trial.TrialState.FAIL)
    pid_of(6)
    assert not psutil.pid_exists(pid_of(told))

    code, output = here("stop")

    assert (code, "2 running job(s) will finish their trials" in output) == (0, True), output
    assert [state for _, state in jobs_shown(here)] == ["stopping"] * 2
    (tmp_path / "finish").touch()
    for job in (objectives, commands):
        assert (job.wait(), "went on" in job.output) == (0, True), job.output
        assert "The search was stopped by " in job.output
    trials = trials_in(storage)
    rest = ["FAIL" if number == told else "COMPLETE" for number in range(3, 7)]
    assert states(trials) == ["PRUNED"] * 3 + rest
    assert all("with `optuna-mn stop`" in t.user_attrs["optuna_mn:stopped"] for t in trials[:3])
    assert objectives.output.count(" pruned. Stopped by ") == 2
    assert f"Trial {told} was marked FAIL from outside" in commands.output
    assert (jobs_shown(here), list(tmp_path.glob("unstored-*"))) == ([], [])


def test_stopping_now_acts_as_sigterm_and_a_later_search_resumes(here, start, tmp_path):
    line = (sys.executable, "driver.py", "study.journal", 1, "command")
    first = start(*line)
    wait_until((tmp_path / "pid-0").exists)
    follower = start(*CLI, "logs", 0, "--follow")
    wait_until(lambda: "Study test" in follower.output)
    follower.process.send_signal(signal.SIGINT)
    assert (follower.wait(), jobs_shown(here)) == (130, [([0], "running")])

    assert here("stop --now")[0] == 0

    wait_until((tmp_path / "warned").exists)
    (tmp_path / "finish").touch()
    assert (first.wait(), "went on" in first.output) == (143, False), first.output
    assert states(trials_in("study.journal")) == ["FAIL", "WAITING"]
    start(*line)
    wait_until(lambda: states(trials_in("study.journal"))[1:3] == ["COMPLETE"] * 2)


def steered_job(me, storage):
    """Three calls of `optimize`, whose trials report until the test lets them finish."""

    def objective(trial, comm):
        trial.report(0, 0)
        (me.folder / f"running-{trial.number}").touch()
        try:
            while not me.sum((me.folder / "finish").exists(), comm):
                trial.should_prune()
                time.sleep(0.05)
        except optuna.TrialPruned:
            me.note("pruned")
            raise
        return 1

    signal.signal(signal.SIGTERM, lambda *args: me.note("SIGTERM"))
    study = me.study(storage=storage, ranks_per_trial=2)
    study.optimize(objective, total_trials=99)
    study.optimize(objective, 1)
    me.note(states(study.trials))
    if me.rank == 0:
        (me.folder / "finish").unlink()
    me.sum(0, me.comm)
    study.optimize(objective, total_trials=99)


def test_a_job_is_stopped_trial_by_trial_then_gently_and_then_at_once(
    here, mpich, storage, tmp_path
):
    def wait_for(*numbers):
        wait_until(lambda: all((tmp_path / f"running-{n}").exists() for n in numbers))

    job = mpich.start(lambda me: steered_job(me, storage), 4)
    wait_for(0, 1)
    wait_until(lambda: jobs_shown(here) == [([0, 1], "running")])

    code, output = here("stop 0 1")
    assert (code, output.count("at their next trial call")) == (0, 2), output
    wait_for(2, 3)
    assert here("stop")[0] == 0
    (tmp_path / "finish").touch()
    wait_for(5, 6)
    assert here("stop --now")[0] == 0

    result = job.finish()
    before = ["PRUNED"] * 2 + ["COMPLETE"] * 3
    assert result.notes == [["pruned", before, "SIGTERM"]] * 4, result.output
    assert (result.error[:2], result.exit_code) == (("SystemExit", "143"), 143)
    assert sorted(states(trials_in(storage))[5:]) == ["FAIL"] * 2 + ["WAITING"] * 2


def test_stopping_now_runs_the_handler_of_a_rank_that_no_message_reaches(here, mpich, tmp_path):
    def script(me):
        def objective(trial, comm):
            (me.folder / "running").touch()
            while not trial.should_prune():
                time.sleep(0.05)

        signal.signal(signal.SIGTERM, lambda *args: me.note("SIGTERM"))
        me.study(storage="study.journal").optimize(objective, 1)

    # With this MPI, rank 1 always hears of the stop at a trial call, as otherwise it only may.
    job = mpich.start(script, 2, env={"MPI4PY_RC_THREAD_LEVEL": "funneled"})
    wait_until((tmp_path / "running").exists)
    assert here("stop --now")[0] == 0

    result = job.finish()
    assert result.notes == [["SIGTERM"]] * 2, result.output
    assert (result.error[:2], result.exit_code) == (("SystemExit", "143"), 143)


def test_the_manuals_lines_add_a_trial_to_a_running_search(here, tmp_path):
    script = "import optuna\n" + docs.snippet("during.md", "enqueue_trial")
    with present(open_study("tune.journal", name="tune")) as job:
        code, output = processes.run([sys.executable, "-c", script], tmp_path)

        assert (code, job.lifecycle.room() > 0) == (0, True), output
        assert job.start().trial.suggest_float("lr", 0, 1) == 3e-4
