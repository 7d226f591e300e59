"""Submitting the same command again."""

import os
import signal
import time

import optuna
import pytest
from harness.jobs import states
from harness.processes import wait_until

import optuna_mn

RESUMABLE = {"load_if_exists": True, "checkpoint_dir": "checkpoints", "heartbeat_interval": 0.4}


def five_trials(me, signum=None, **arguments):
    def objective(trial, comm):
        x = trial.suggest_float("x", 0, 1)
        trial.set_constraint("c", 0)
        checkpoint = trial.checkpoint_dir / "epoch"
        first = int(checkpoint.read_text()) if checkpoint.exists() else 0
        for epoch in range(first, 4):
            if signum and (trial.number, epoch, me.rank % 2) == (2, 2, 1):
                os.kill(os.getpid(), signum)
            trial.report(x, epoch)
            time.sleep(0.1)
            if me.rank % 2 == 0:
                checkpoint.with_suffix(".new").write_text(str(epoch + 1))
                checkpoint.with_suffix(".new").replace(checkpoint)
            trial.should_prune()
        me.note((trial.number, first))
        return x

    sampler, pruner = optuna.samplers.TPESampler(seed=0), optuna.pruners.NopPruner()
    study = me.study(sampler=sampler, pruner=pruner, **RESUMABLE | arguments)
    study.optimize(objective, total_trials=5)
    return states(study.trials)


@pytest.mark.parametrize(
    ("launch", "signum", "ranks"),
    [
        ("mpich", signal.SIGTERM, 2),
        pytest.param("mpich", signal.SIGKILL, 4, marks=pytest.mark.extended),
        pytest.param("torch", signal.SIGKILL, 2, marks=pytest.mark.xdist_group("torch-job")),
    ],
    indirect=["launch"],
)
def test_a_stopped_job_resumes_and_then_has_nothing_to_do(launch, signum, ranks):
    assert launch.to_the_end(lambda me: five_trials(me, signum, ranks_per_trial=2), ranks).exit_code

    job = launch(lambda me: five_trials(me, ranks_per_trial=2), ranks)

    complete = [trial for trial in job.trials if trial.state.name == "COMPLETE"]
    assert job.value == job.states
    assert set(job.states) == {"COMPLETE", "FAIL"}
    assert len({trial.params["x"] for trial in complete}) == len(complete) == 5
    [retry] = [trial for trial in complete if trial.system_attrs.get("failed_trial") == 2]
    assert retry.params == job.trials[2].params
    assert job.failure(2)["interrupted"]
    assert "optuna_mn:failure" not in retry.user_attrs
    assert sum((retry.number, 2) in notes for notes in job.notes) == 2
    assert "Warning" not in job.output

    again = launch(lambda me: five_trials(me, ranks_per_trial=2), ranks)
    assert again.value == job.value


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.extended
def test_a_trial_that_kills_its_job_every_time_is_given_up(mpich, signum):
    def script(me):
        def objective(trial, comm):
            if trial.suggest_float("x", 0, 1) == 0.5:
                time.sleep(0.3)
                os.kill(os.getpid(), signum)
            return 0

        study = me.study(max_retries=1, **RESUMABLE)
        study.enqueue_trial({"x": 0.5}, skip_if_exists=True)
        study.optimize(objective, total_trials=1)

    jobs = [mpich.to_the_end(script, 1) for _ in range(3)]

    assert [job.exit_code != 0 for job in jobs] == [True, True, False]
    assert jobs[2].states == ["FAIL", "FAIL", "COMPLETE"]
    assert "Trial 1 is given up" in jobs[1].output + jobs[2].output


@pytest.mark.extended
def test_a_live_jobs_trial_is_waited_for_and_never_taken_over(mpich):
    def script(me, url):
        def objective(trial, comm):
            if trial.number == 0:
                (me.folder / "started").touch()
                time.sleep(5)
            return 0

        study = me.study(storage=url, **RESUMABLE)
        study.optimize(objective, total_trials=3)
        return states(study.trials)

    url, other = f"sqlite:///{mpich.folder}/study.db", mpich.folder / "other"
    other.mkdir()
    first = mpich.start(lambda me: script(me, url), 1, other)
    wait_until((other / "started").exists)

    second = mpich(lambda me: script(me, url), 1)

    assert second.value == first.finish().value == ["COMPLETE"] * 3
    assert second.output.count("running in another job") == 1


def test_a_running_trial_without_heartbeats_is_not_waited_for(mpich):
    def script(me):
        study = me.study()
        if me.rank == 0:
            study.ask()
        study.optimize(lambda trial, comm: 0, total_trials=2)

    assert mpich(script).states == ["RUNNING", "COMPLETE", "COMPLETE"]


@pytest.mark.parametrize("ranks_per_trial", [3, 1])
def test_the_total_counts_complete_and_pruned_trials_exactly(launch, ranks_per_trial):
    def script(me):
        def objective(trial, comm):
            time.sleep(0.01 * (trial.number % 4))
            if trial.number % 3:
                raise [optuna.TrialPruned, ValueError][trial.number % 3 - 1]
            return 0

        study = me.study(ranks_per_trial=ranks_per_trial)
        study.optimize(objective, 2, total_trials=9, catch=ValueError)
        assert len(study.trials) == 2
        study.optimize(objective, total_trials=9, catch=ValueError, show_progress_bar=True)
        return states(study.trials)

    job = launch(script)

    assert job.value.count("COMPLETE") + job.value.count("PRUNED") == 9
    assert "7/7" in job.output


def test_twenty_caught_failures_in_a_row_end_it(mpich):
    job = mpich(lambda me: me.study().optimize(lambda t, c: float("nan"), total_trials=1))

    assert "20 trials in a row have failed" in job.error.message
    assert job.states == ["FAIL"] * 20


@pytest.mark.parametrize("noticed", ["at the end", "at a call"])
def test_a_trial_that_another_worker_marked_failed_costs_only_that_trial(launch, noticed):
    def script(me):
        def objective(trial, comm):
            if trial.number == 0 and me.rank == 1:
                other = optuna.load_study(study_name="test", storage=me.url)
                other.tell(0, state=optuna.trial.TrialState.FAIL)
            for step in range(200 if noticed == "at a call" and trial.number == 0 else 1):
                trial.report(0, step)
                time.sleep(0.05)
            return 0

        study = me.study()
        study.optimize(objective, 2)
        return states(study.trials)

    job = launch(script)

    assert job.value == job.states == ["FAIL", "COMPLETE"]
    assert job.output.count("marked FAIL from outside optuna-mn") == 1


def test_every_study_and_trial_has_a_folder_of_its_own_under_the_root(mpich):
    names = [
        "../../up",
        "/root",
        "a/b",
        "a-b",
        "A-B",
        "..",
        "",
        "日本語",
        "x" * 400,
        "same",
        "same",
    ]

    def script(me):
        folders = []
        for name in names:
            study = me.study(study_name=name, storage=None, checkpoint_dir="checkpoints")
            study.optimize(lambda trial, comm: folders.append(trial.checkpoint_dir) or 0, 2)
        return folders

    folders = mpich(script, 2).value

    assert {folder.resolve().parents[1] for folder in folders} == {mpich.folder / "checkpoints"}
    assert all(folder.is_dir() for folder in folders)
    assert len({str(folder.parent).lower() for folder in folders}) == len(names)
    assert len(set(folders)) == 2 * len(names)


def test_reading_checkpoint_dir_without_one_says_what_to_pass(mpich):
    job = mpich(lambda me: me.study().optimize(lambda trial, comm: trial.checkpoint_dir, 1))

    assert "Pass `checkpoint_dir=...`" in job.error.message


def test_a_storage_object_keeps_its_own_settings(mpich):
    def script(me):
        def objective(trial, comm):
            raise KeyboardInterrupt

        storage = optuna.storages.RDBStorage(me.url) if me.rank == 0 else None
        study = optuna_mn.create_study(storage=storage, heartbeat_interval=1, max_retries=5)
        study.optimize(objective, 1)

    job = mpich(script)

    assert job.error.type == "KeyboardInterrupt"
    assert job.states == ["FAIL"]
