"""A result that has reached the driver is kept, whatever the driver is doing and what ends it."""

import signal
import sys
import time

import psutil
import pytest
from harness import processes
from harness.commands import trials_in, write
from harness.jobs import read_notes, states, stored_trials
from harness.processes import wait_until
from harness.searching import open_study


def saved_files(folder):
    return sorted(folder.glob("unstored-*.json"))


@pytest.mark.deadline
@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGKILL])
def test_four_results_outlast_an_outage_and_the_drivers_end(mpi_cluster, server, database, signum):
    def script(me):
        def objective(trial, comm):
            trial.report(trial.suggest_float("x", 0, 1), 0)
            me.note(trial.number)
            me.wait_for("down")
            return trial.number

        study = me.study(storage=database, load_if_exists=True, ranks_per_trial=1)
        study.optimize(objective, total_trials=4)

    folder, running = mpi_cluster.folder, mpi_cluster.start(script, 4)
    wait_until(lambda: len(read_notes(folder, 0)) == 4)
    server.stop()
    try:
        (folder / "down").touch()
        wait_until(lambda: len(saved_files(folder)) == 4, 30)
        running.launched.process.send_signal(signum)
        signalled_at = time.monotonic()
        job = running.finish()
        assert time.monotonic() - signalled_at < 30
    finally:
        server.start()

    assert job.exit_code == (143 if signum == signal.SIGTERM else -signum)
    assert mpi_cluster.to_the_end(script, 4).value is None
    trials = stored_trials(database)
    assert [(trial.value, len(trial.intermediate_values)) for trial in trials] == [
        (number, 1) for number in range(4)
    ]
    assert (len(read_notes(folder, 0)), saved_files(folder)) == (4, [])


@pytest.mark.extended
def test_sigterm_in_an_outage_after_the_last_trial_is_still_sigterm(mpi_cluster, server, database):
    def script(me):
        def wait_for_the_outage(study, trial):
            me.note(trial.number)
            me.wait_for("down")

        study = me.study(storage=database, ranks_per_trial=1)
        study.optimize(lambda trial, comm: 1.0, n_trials=1, callbacks=[wait_for_the_outage])

    folder, running = mpi_cluster.folder, mpi_cluster.start(script, 1)
    wait_until(lambda: read_notes(folder, 0))
    server.stop()
    try:
        (folder / "down").touch()
        wait_until(lambda: "is not answering" in (folder / "output").read_text(), 60)
        running.launched.process.send_signal(signal.SIGTERM)
        job = running.finish()
    finally:
        server.start()

    assert job.exit_code == 143, job.output
    assert [trial.value for trial in stored_trials(database)] == [1.0]


DRIVER = """
    import pathlib, time
    import optuna, optuna_mn

    def be_slow(study, trial):
        if trial.number == 0:
            pathlib.Path("busy").touch()
            while not pathlib.Path("released").exists():
                time.sleep(0.05)

    # The child that it leaves behind keeps its terminal open, with the last line unfinished.
    late = "until [ -e busy ]; do sleep 0.02; done; sleep 600 & echo y=3; printf y=2"
    lines = [["echo", "y=1"], ["sh", "-c", late]]
    optuna_mn.create_study(
        study_name="test",
        storage="sqlite:///optuna-mn.db",
        load_if_exists=True,
        comm=optuna_mn.Cluster("torch", ranks=4),
        ranks_per_trial=2,
    ).optimize(
        optuna_mn.Command(lambda trial: lines[trial.number], metric="y", metric_rank=0),
        total_trials=2,
        callbacks=[be_slow],
    )
"""


@pytest.mark.parametrize("end", ["SIGTERM", "SIGKILL", "returning"])
def test_a_command_that_exits_during_a_slow_callback_is_complete(tmp_path, end):
    write(tmp_path, "driver.py", DRIVER)

    with processes.Launched([sys.executable, "driver.py"], tmp_path) as driver:
        wait_until(lambda: saved_files(tmp_path) or driver.process.poll() is not None)
        if end == "returning":
            (tmp_path / "released").touch()
        else:
            driver.process.send_signal(signal.Signals[end])
        assert driver.wait() == {"SIGTERM": 143, "SIGKILL": -9, "returning": 0}[end], driver.output
    if end == "SIGKILL":
        assert processes.run([sys.executable, "driver.py"], tmp_path)[0] == 0

    trials = trials_in(tmp_path)
    assert (states(trials), saved_files(tmp_path)) == (["COMPLETE"] * 2, [])
    assert (trials[1].value, trials[1].intermediate_values[0]) == (2, 3)


@pytest.mark.parametrize("storage", ["study.journal", "postgresql"])
def test_a_driver_that_wakes_to_find_its_trial_taken_kills_the_workers(storage, tmp_path, request):
    storage = request.getfixturevalue("database") if storage == "postgresql" else storage
    # The first attempt is quiet, and would ignore a request to stop.
    script = """
        import sys, optuna_mn

        def line(trial):
            trial.suggest_float("x", 0, 1)
            hang = "trap '' TERM; echo $$ > new; mv new pid; sleep 600"
            return ["sh", "-c", hang if trial.number == 0 else "echo y=1"]

        optuna_mn.create_study(
            study_name="test", storage=sys.argv[1], load_if_exists=True, heartbeat_interval=0.4,
            comm=optuna_mn.Cluster("torch", ranks=1),
        ).optimize(optuna_mn.Command(line, metric="y"), total_trials=1, failure_timeout=600)
    """
    write(tmp_path, "tune.py", script)
    line = [sys.executable, "tune.py", storage]

    with processes.Launched(line, tmp_path) as paused:
        wait_until((tmp_path / "pid").exists)
        paused.process.send_signal(signal.SIGSTOP)
        code, output = processes.run(line, tmp_path)
        assert code == 0, output
        assert psutil.pid_exists(int((tmp_path / "pid").read_text()))
        paused.process.send_signal(signal.SIGCONT)
        assert paused.wait(120) == 0, paused.output

    trials = open_study(tmp_path / storage if "://" not in storage else storage).trials
    assert states(trials) == ["FAIL", "COMPLETE"]
    assert "was marked FAIL by another worker, which saw its heartbeat lapse" in paused.output
