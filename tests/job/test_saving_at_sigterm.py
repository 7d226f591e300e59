"""An objective that handles SIGTERM gets to save, and what it then returns is no result."""

import os
import signal
import sys
import time

import optuna
import pytest
from harness import docs, processes
from harness.searching import extended

import optuna_mn

KINDS = ["mpich", "torch", "cluster-mpi", *extended("cluster-torch")]


class Preempted(Exception):
    pass


def time_limit(me, trial, comm, script):
    """As a scheduler would: SIGTERM for every rank of a job, and for a driver alone."""
    me.sum(1, comm)
    # The other ranks need a moment to hear that only the first has a handler.
    time.sleep(0.3)
    if isinstance(me.comm, optuna_mn.Cluster):
        return os.kill(script, signal.SIGTERM) if trial.rank == 0 else None
    os.kill(os.getpid(), signal.SIGTERM)


def stopped(job, tmp_path):
    assert job.error[:2] == ("SystemExit", "143")
    assert job.states == ["FAIL", "WAITING"]
    assert job.trials[0].intermediate_values == {}
    return (tmp_path / "saved").exists()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("then", ["returns", "reports"])
def test_a_flag_is_set_and_the_step_is_finished_together(launcher, tmp_path, kind, then):
    def script(me):
        def objective(trial, comm):
            heard = []
            trial.suggest_float("x", 0, 1)
            if trial.rank == 0 or then == "returns":
                signal.signal(signal.SIGTERM, lambda *args: heard.append(1))
            time_limit(me, trial, comm, pid)
            while not me.sum(len(heard), comm):
                time.sleep(0.01)
            for _ in range(5):
                time.sleep(0.1)
                optuna_mn.mean(me.sum(1, comm), comm)
            if trial.rank == 0:
                time.sleep(0.5)
                (me.folder / "saved").touch()
            if then == "reports":
                trial.report(0, 0)
                me.note("went on")
            return 0

        pid = os.getpid()
        me.study().optimize(objective, 2, failure_timeout=600)

    job = launcher(kind).to_the_end(script, 2)

    assert stopped(job, tmp_path)
    assert job.notes == [[], []]


@pytest.mark.parametrize("kind", ["mpich", "torch"])
def test_a_handlers_exception_reaches_the_objective_and_a_waiting_peer_is_freed(
    launcher, tmp_path, kind
):
    def script(me):
        def preempted(signum, frame):
            raise Preempted

        def objective(trial, comm):
            try:
                if me.sum(1, comm) and trial.rank == 0:
                    os.kill(os.getpid(), signal.SIGTERM)
                me.sum(1, comm)
            except Preempted:
                time.sleep(0.3)
                (me.folder / "saved").touch()
            raise optuna.TrialPruned

        signal.signal(signal.SIGTERM, preempted)
        me.study().optimize(objective, 2, failure_timeout=600)

    assert stopped(launcher(kind).to_the_end(script, 2), tmp_path)


def test_one_that_returns_at_once_has_no_result_and_one_that_goes_on_is_interrupted(mpich):
    def script(me):
        def objective(trial, comm):
            signal.signal(signal.SIGTERM, lambda *args: None)
            signal.raise_signal(signal.SIGTERM)
            if trial.number == 20:
                time.sleep(600)
            return 0

        study = me.study(max_retries=30)
        for _ in range(21):
            with pytest.raises(SystemExit):
                study.optimize(objective, 1, failure_timeout=0.5)

    job = mpich.to_the_end(script, 1)

    assert (job.value, job.states) == (None, ["FAIL"] * 21 + ["WAITING"])


AROUND_THE_SNIPPET = """
import os, signal, time
import optuna_mn

DRIVER, steps = os.getpid(), []

def first_step(folder):
    return int((folder / "step").read_text()) if (folder / "step").exists() else 0

def train_one_step():
    steps.append(1)
    if len(steps) == 3 and os.environ["RANK"] == "0":
        os.kill(DRIVER, signal.SIGTERM)
    time.sleep(0.05)

def save(folder, step):
    time.sleep(1.5)
    (folder / "step").write_text(str(step))

{snippet}
study = optuna_mn.create_study(comm=optuna_mn.Cluster("mpi", ranks=2), checkpoint_dir="saved")
study.optimize(objective, 1)
"""


def test_the_manuals_snippet(tmp_path):
    script = AROUND_THE_SNIPPET.format(snippet=docs.snippet("failures.md", "SIGTERM"))
    (tmp_path / "tune.py").write_text(script)

    code, output = processes.run([sys.executable, "tune.py"], tmp_path)

    assert code == 143, output
    assert [int(path.read_text()) >= 3 for path in tmp_path.glob("saved/*/*/step")] == [True]
