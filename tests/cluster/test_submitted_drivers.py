"""Drivers that take themselves for submitted jobs, with no Slurm around them."""

import contextlib
import json
import signal
import sys
import textwrap

import pytest
from harness import processes
from harness.commands import CLI
from harness.jobs import states
from harness.processes import wait_until
from harness.searching import open_study

HEAD = """
    import os, pathlib, time
    import optuna, optuna_mn

    def until(name):
        def line(trial):
            trial.suggest_float("x", 0, 1)
            wait = f"until [ -e {name} ]; do sleep 0.1; done"
            value = "echo y=$((1 + ${#OPTUNA_MN_JOB}))"
            return ["sh", "-c", f"touch started-{trial.number}; {wait}; {value}"]

        return optuna_mn.Command(line, metric="y")

    def make(**changes):
        arguments = dict(
            study_name="test", storage="study.journal", load_if_exists=True, heartbeat_interval=1,
            comm=optuna_mn.Cluster("torch", ranks=1),
        )
        return optuna_mn.create_study(**arguments | changes)
"""


class Jobs(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def start(self, body, task="a-1/0", count=2):
        script = f"{textwrap.dedent(HEAD)}\n{textwrap.dedent(body)}\nprint('went on')"
        env = {}
        if task:
            (notes := self.folder / ".optuna-mn" / task).mkdir(parents=True, exist_ok=True)
            (notes.parent / "job.sh").touch()
            env = {"OPTUNA_MN_JOB": str(notes), "SLURM_ARRAY_TASK_COUNT": str(count)}
        line = [sys.executable, "-c", script]
        return self.enter_context(processes.Launched(line, self.folder, env))

    def note(self, name, task="a-1/0"):
        file = self.folder / ".optuna-mn" / task / name
        return json.loads(file.read_text()) if file.exists() else None

    def wait_for_trial(self, number):
        wait_until((self.folder / f"started-{number}").exists)


@pytest.fixture
def jobs(tmp_path):
    with Jobs(tmp_path) as jobs:
        yield jobs


def test_a_study_that_cannot_be_shared_is_refused_with_what_to_write(jobs):
    body = """
        from optuna_mn._jobs import notes

        variable = os.environ[notes.VARIABLE]
        journal = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("j"))
        for changes, total in [
            ({"storage": None}, 1), ({"storage": "sqlite:///s.db"}, 1), ({"study_name": None}, 1),
            ({"storage": "new.journal", "load_if_exists": False}, 1),
            ({"heartbeat_interval": None}, 1), ({"storage": journal}, 1), ({}, None),
            ({"load_if_exists": False}, 1), ({"comm": None}, 1),
        ]:
            os.environ[notes.VARIABLE] = variable
            notes.this_job.cache_clear()
            try:
                make(**changes).optimize(lambda trial, comm: 0, total_trials=total)
            except (ValueError, optuna.exceptions.DuplicatedStudyError) as error:
                print("refused", notes.this_job().take("cancel"), str(error).splitlines()[-1])
    """
    job = jobs.start(body)

    assert job.wait() == 0, job.output
    refusals = [line for line in job.output.splitlines() if line.startswith("refused")]
    fixes = ["in memory", "share SQLite", "`study_name`", "load_if_exists=True"]
    fixes += ["no heartbeats", "no heartbeats", "`total_trials`", "exists already", "`Cluster`"]
    assert [fix in line for fix, line in zip(fixes, refusals, strict=True)] == [True] * 9, refusals
    assert all("'submissions': ['a-1']" in line for line in refusals)


def test_a_second_submission_cannot_join_on_sqlite(jobs):
    body = 'make(storage="sqlite:///study.db").optimize(until("go"), total_trials=2)'
    first = jobs.start(body, count=1)
    jobs.wait_for_trial(0)

    second = jobs.start(body, "a-2/0", count=1)

    assert (second.wait(), "cannot share SQLite" in second.output) == (1, True), second.output
    (jobs.folder / "go").touch()
    assert (first.wait(), "went on" in first.output) == (0, True), first.output


@pytest.mark.parametrize("how", ["callbacks=[stop]", "n_trials=1"])
def test_a_search_that_ends_before_its_total_goes_on_in_the_last_job(jobs, how):
    body = f"""
        def stop(study, trial):
            if trial.number == 0:
                study.stop()

        make().optimize(until("go-" + os.environ["OPTUNA_MN_JOB"][-1]), total_trials=99, {how})
    """
    first = jobs.start(body)
    jobs.wait_for_trial(0)
    second = jobs.start(body, "a-1/1")
    jobs.wait_for_trial(1)

    (jobs.folder / "go-0").touch()
    assert (first.wait(), "went on" in first.output) == (0, False), first.output
    (jobs.folder / "go-1").touch()
    assert (second.wait(), "went on" in second.output) == (0, True), second.output

    trials = open_study(jobs.folder / "study.journal").trials
    assert [trial.value for trial in trials] == [1, 1]
    assert (jobs.note("cancel"), jobs.note("progress")) == (None, True)
    assert jobs.note("cancel", "a-1/1") == {"submissions": ["a-1"], "spared": "a-1/1"}


def test_an_idle_job_leaves_the_rest_to_a_driver_that_was_not_submitted(jobs):
    body = 'make().optimize(until("go"), total_trials=1)'
    plain = jobs.start(body, task=None)
    jobs.wait_for_trial(0)

    idle = jobs.start(body)

    assert (idle.wait(), "went on" in idle.output) == (0, False), idle.output
    (jobs.folder / "go").touch()
    assert (plain.wait(), "went on" in plain.output) == (0, True)
    assert jobs.note("progress") is None


def test_later_searches_are_the_last_jobs_own_and_a_rerun_advances_only_once(jobs):
    body = """
        study = make()
        study.optimize(until("."), total_trials=1)
        progress = pathlib.Path(".optuna-mn/a-1/0/progress")
        progress.unlink(missing_ok=True)
        make(study_name="later", storage=None).optimize(until("."), 1)
        assert not progress.exists()
        study.rerun(until("."))
    """
    for has_advanced in (True, None):
        job = jobs.start(body)

        assert (job.wait(), "went on" in job.output) == (0, True), job.output
        assert jobs.note("progress") is has_advanced
    assert states(open_study(jobs.folder / "study.journal").trials) == ["COMPLETE"]


def test_a_server_that_is_away_is_lost_only_if_a_job_has_opened_it_before(jobs):
    body = f'make(storage="postgresql://me@/db?host={jobs.folder}")'

    assert (jobs.start(body).wait(), jobs.note("lost")) == (1, None)
    assert jobs.start("make().optimize(until('.'), total_trials=1)", "a-1/1").wait() == 0
    assert (jobs.start(body).wait(), jobs.note("lost")) == (1, True)


def test_a_stop_from_a_host_without_slurm_leaves_the_queue_to_the_jobs(jobs, tmp_path_factory):
    body = 'make().optimize(until("go"), total_trials=99)'
    running = jobs.start(body)
    jobs.wait_for_trial(0)
    line = [*CLI, "stop", "--storage", jobs.folder / "study.journal"]

    code, output = processes.run(line, tmp_path_factory.mktemp("other"), env={"PATH": ""})

    assert (code, "queue cannot be read here" in output) == (0, True), output
    assert wait_until(lambda: jobs.note("cancel")) == {"submissions": ["a-1"], "spared": None}
    (jobs.folder / "go").touch()
    for job in (running, jobs.start(body, "a-1/1")):
        assert (job.wait(), "went on" in job.output) == (0, False), job.output
    assert states(open_study(jobs.folder / "study.journal").trials) == ["COMPLETE"]


def test_a_submission_that_is_made_after_a_stop_is_spared_by_a_suspended_job(jobs):
    body = 'make().optimize(until("go"), total_trials=2)'
    old = jobs.start(body)
    jobs.wait_for_trial(0)
    old.process.send_signal(signal.SIGSTOP)
    # The journal's lock is broken, if the job was suspended while it held that.
    assert processes.run([*CLI, "stop"], jobs.folder, env={"PATH": ""})[0] == 0
    new = jobs.start(body, "a-2/0")
    jobs.wait_for_trial(1)

    old.process.send_signal(signal.SIGCONT)

    assert wait_until(lambda: jobs.note("cancel")) == {"submissions": ["a-1"], "spared": None}
    (jobs.folder / "go").touch()
    assert [(job.wait(), "went on" in job.output) for job in (old, new)] == [(0, False), (0, True)]


def test_a_retry_starts_only_when_its_program_has_saved(jobs):
    body = """
        save = "until [ -e go ]; do sleep 0.1; done; echo 7 > $0/saved; exit 1"
        wait = f"trap '{save}' TERM; touch started-0; while :; do sleep 0.1; done"

        def line(trial):
            script = wait if trial.number == 0 else "echo y=$(cat $0/saved || echo 0)"
            return ["sh", "-c", script, trial.checkpoint_dir]

        command = optuna_mn.Command(line, metric="y")
        make(checkpoint_dir="checkpoints", heartbeat_interval=30).optimize(command, total_trials=1)
    """
    saving = jobs.start(body)
    jobs.wait_for_trial(0)
    saving.process.terminate()
    journal = jobs.folder / "study.journal"
    wait_until(lambda: states(open_study(journal).trials) == ["FAIL", "WAITING"])

    other = jobs.start(body, "a-1/1")

    wait_until(lambda: "running in another job" in other.output or other.process.poll() is not None)
    (jobs.folder / "go").touch()
    assert (saving.wait(), other.wait()) == (143, 0), other.output
    assert [trial.value for trial in open_study(journal).trials] == [None, 7]
    assert "Trial 0 was interrupted by SIGTERM" in saving.output
    assert "failed" not in saving.output


def test_a_job_does_not_start_again_where_the_study_of_its_submission_is_gone(jobs):
    body = 'make().optimize(until("."), total_trials=1)'
    assert jobs.start(body).wait() == 0
    journal = jobs.folder / "study.journal"
    journal.rename(jobs.folder / "moved")
    (jobs.folder / ".optuna-mn/a-2").mkdir()
    (jobs.folder / ".optuna-mn/a-2/sent").write_text(json.dumps({"journals": [str(journal)]}))

    for task in ("a-1/1", "a-2/0"):
        job = jobs.start(body, task)
        assert (job.wait(), "has been moved or deleted" in job.output) == (1, True), job.output
    assert not journal.exists()

    open_study(journal)
    job = jobs.start(body, "a-1/2")
    assert (job.wait(), "This is not the study 'test'" in job.output) == (1, True), job.output
    assert (open_study(journal).trials, jobs.note("cancel", "a-1/2")["submissions"]) == (
        [],
        ["a-1"],
    )
    assert jobs.start(body, "a-3/0").wait() == 0
