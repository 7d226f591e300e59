"""Several trials at once in one job, and several jobs on one study."""

import collections
import json
import socket
import time
import urllib.request

import optuna
import pytest
from harness import processes
from harness.jobs import states, stored_trials
from harness.postgres import free_port, with_driver
from optuna import samplers

from optuna_mn._jobs.running_job import RunningJob


def point(trial, comm=None):
    time.sleep(0.02)
    return trial.suggest_float("x", 0, 1) + trial.suggest_float("y", 0, 1)


@pytest.mark.parametrize(("ranks", "each"), [(4, 2), (3, 1)])
def test_n_trials_is_exact_and_a_slow_group_takes_fewer(launch, ranks, each):
    def script(me):
        def objective(trial, comm):
            me.note(trial.number)
            time.sleep(0.5 if me.rank < each else 0.02)
            return me.sum(1, comm)

        study = me.study(ranks_per_trial=each)
        study.optimize(objective, 21, show_progress_bar=True)
        values = [trial.value for trial in study.trials]
        study.optimize(objective, 1)
        return values, len(study.trials), study.local_rank - me.rank, me.sum(1, me.comm)

    job = launch(script, ranks)

    assert job.value == ([each] * 21, 22, 0, ranks)
    by_group = job.notes[::each]
    assert job.notes == [notes for notes in by_group for _ in range(each)]
    assert sorted(number for notes in by_group for number in notes) == list(range(22))
    assert len(by_group[0]) < len(by_group[1])
    assert "21/21" in job.output


def test_no_group_starts_a_trial_before_rank_0_is_ready_to_count_it(mpich):
    def script(me):
        study, join = me.study(ranks_per_trial=1), RunningJob.__enter__
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(RunningJob, "__enter__", lambda self: time.sleep(0.5) or join(self))
            study.optimize(lambda trial, comm: 0, 3, show_progress_bar=True)
        return states(study.trials)

    job = mpich(script, 2)

    assert (job.value, "3/3" in job.output) == (["COMPLETE"] * 3, True)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("mpich_or_torch", "storage"),
    [("mpich", "sqlite"), ("mpich", "postgresql"), ("torch", "journal")],
    indirect=["mpich_or_torch"],
)
def test_samplers_and_the_queue_across_groups(mpich_or_torch, storage, request):
    url = request.getfixturevalue("database") if storage == "postgresql" else None

    def script(me):
        def points(name, sampler, n_trials, enqueue=(), objective=point):
            journal = optuna.storages.journal.JournalFileBackend("journal.log")
            where = (
                optuna.storages.JournalStorage(journal) if storage == "journal" else url or me.url
            )
            study = me.study(study_name=name, storage=where, sampler=sampler, ranks_per_trial=1)
            for x in enqueue:
                study.enqueue_trial({"x": x})
            study.optimize(objective, n_trials)
            return [(trial.params["x"], trial.params["y"]) for trial in study.trials]

        grid = {"x": [0, 0.5, 1], "y": [0, 0.25, 0.5, 1]}
        return {
            "tpe": points("tpe", samplers.TPESampler(seed=0, n_startup_trials=6), 15),
            "random": points("random", samplers.RandomSampler(seed=0), 15),
            "grid": points("grid", samplers.GridSampler(grid), None),
            "qmc": points("qmc", samplers.QMCSampler(), 15),
            "queue": points("queue", None, 12, [i / 16 for i in range(9)]),
        }

    found = mpich_or_torch(script).value

    assert len(set(found["tpe"])) == len(set(found["random"])) == len(set(found["qmc"])) == 15
    assert len(set(found["grid"])) == 12
    assert len(found["grid"]) < 2 * 12
    sobol = [p for p in found["qmc"] if all((16 * float(x)).is_integer() for x in p)]
    assert sobol[:4] == [(0, 0), (0.5, 0.5), (0.75, 0.25), (0.25, 0.75)]
    assert [x for x, _ in found["queue"][:9]] == [i / 16 for i in range(9)]
    assert len(found["queue"]) == 12


def test_one_groups_reports_prune_anothers_running_trial(launch):
    def script(me):
        class BehindAnother(optuna.pruners.BasePruner):
            def prune(self, study, trial):
                return any(
                    t.intermediate_values.get(0) == -1 for t in study.trials[trial.number + 1 :]
                )

        def objective(trial, comm):
            if trial.number == 1:
                trial.report(-1, 0)
                me.wait_for("pruned")
                return 0
            while not trial.should_prune():
                time.sleep(0.05)
            (me.folder / "pruned").touch()
            raise optuna.TrialPruned

        me.study(ranks_per_trial=2, pruner=BehindAnother()).optimize(objective, 2)

    assert launch(script, 4).states == ["PRUNED", "COMPLETE"]


@pytest.mark.parametrize("how", ["stop", "timeout", "uncaught", "caught"])
def test_what_one_group_does_to_the_job(launch, how):
    def script(me):
        def objective(trial, comm):
            (me.folder / f"started-{me.rank}").touch()
            if how != "timeout":
                me.wait_for("started-0")
            time.sleep(0.1 if me.rank >= 2 else 0.6)
            if me.rank == 3 and how == "stop":
                trial.study.stop()
            if me.rank == 3 and how.endswith("caught"):
                raise ValueError("the cause")
            return me.sum(1, comm)

        study = me.study(ranks_per_trial=2)
        timeout, catch = 0.5 if how == "timeout" else None, (ValueError,) * (how == "caught")
        try:
            study.optimize(objective, 5 if how == "caught" else 500, timeout, catch)
        finally:
            me.note(states(study.trials))

    job = launch(script, 4)

    counts = collections.Counter(job.states)
    assert job.notes == [[job.states]] * 4
    assert counts["COMPLETE"] >= 1
    assert counts["COMPLETE"] + counts["FAIL"] == len(job.states) <= 7
    assert bool(counts["FAIL"]) == how.endswith("caught")
    if how == "uncaught":
        assert job.error[:2] == ("ValueError", "the cause")
        assert job.failure(job.states.index("FAIL"))["rank"] == 3
    else:
        assert job.value is None
    if how == "caught":
        assert len(job.states) == 5


def test_when_the_job_must_end_no_groups_trial_is_left_running(mpich):
    def script(me):
        def objective(trial, comm):
            if me.rank == 3:
                raise ValueError("the cause")
            return me.block()

        me.hurry_the_watchdog()
        me.study(ranks_per_trial=2).optimize(objective, 9, failure_timeout=0)

    job = mpich.to_the_end(script, 4)

    assert job.exit_code != 0
    assert job.states == ["FAIL", "FAIL", "WAITING"]
    assert {(job.failure(n)["rank"], job.failure(n)["interrupted"]) for n in (0, 1)} == {
        (3, False),
        (3, True),
    }


def test_a_signal_to_one_rank_stops_every_group(launch):
    def script(me):
        import os

        def objective(trial, comm):
            (me.folder / str(me.rank)).touch()
            if me.rank == 3:
                me.wait_for("0")
                os.kill(os.getpid(), 15)
            time.sleep(600)

        me.study(ranks_per_trial=2, max_retries=0).optimize(objective, 9)

    job = launch(script, 4)

    assert job.error[:2] == ("SystemExit", "143")
    assert job.states == ["FAIL", "FAIL"]


def test_outside_optimize_only_the_jobs_rank_0_writes(mpich):
    def script(me):
        def objective(trial, comm):
            trial.study.add_trial(optuna.create_trial(value=1.0))
            return 0

        study = me.study(ranks_per_trial=2)
        study.add_trial(optuna.create_trial(value=2.0))
        study.optimize(objective, 4)
        study.add_trial(optuna.create_trial(value=3.0))

    assert sorted(t.value for t in mpich(script, 4).trials) == [0] * 4 + [1] * 4 + [2, 3]


def test_sqlite_warns_when_groups_span_hosts(mpich):
    def script(me):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(socket, "gethostname", lambda: f"node{me.rank // 2}")
            comm = me.comm.Dup()
            me.study(comm=comm, study_name="one group")
            me.study(comm=comm, ranks_per_trial=2)

    assert mpich(script, 4).output.count("The groups are on several hosts") == 1


def test_each_group_holds_two_connections_at_most(mpich, server, database):
    def script(me):
        def objective(trial, comm):
            if trial.number >= 10:
                (me.folder / f"in-{me.rank}").touch()
                me.wait_for("counted")
            return point(trial)

        me.study(storage=database, ranks_per_trial=2).optimize(objective, 12)

    running = mpich.start(script, 4)
    processes.wait_until(lambda: len(list(mpich.folder.glob("in-*"))) == 4)
    name = database.rpartition("/")[2]
    [(count,)] = server.query(f"SELECT count(*) FROM pg_stat_activity WHERE datname = '{name}'")
    (mpich.folder / "counted").touch()

    assert running.finish().value is None
    assert 2 <= count <= 4


@pytest.mark.extended
def test_four_jobs_start_together_on_an_empty_database(mpich, server):
    databases = [server.new_database() for _ in range(10)]
    meeting = mpich.folder

    def script(me):
        for round_, url in enumerate(databases):
            (meeting / f"{round_}-{me.folder.name}").touch()
            while len(list(meeting.glob(f"{round_}-*"))) < 4:
                time.sleep(0.001)
            sampler = samplers.RandomSampler(seed=0)
            me.study(storage=url, load_if_exists=True, sampler=sampler).optimize(point, 2)

    folders = [meeting / f"job{index}" for index in range(4)]
    running = [mpich.start(script, 1, folder) for folder in folders if not folder.mkdir()]

    assert [job.finish().value for job in running] == [None] * 4
    for url in databases:
        trials = stored_trials(url)
        assert [trial.number for trial in trials] == list(range(8))
        assert len({trial.value for trial in trials}) == 8


def test_a_plain_worker_and_the_dashboard_share_a_running_study(mpich, database):
    def script(me):
        def objective(trial, comm):
            if trial.number == 0:
                raise ValueError("for the dashboard")
            value = point(trial)
            (me.folder / "running").touch()
            me.wait_for("visited")
            return value

        study = me.study(storage=database)
        study.optimize(objective, 3, catch=ValueError)
        return states(study.trials)

    running = mpich.start(script, 2)
    processes.wait_until((mpich.folder / "running").exists)
    url, port = with_driver(database), free_port()
    optuna.load_study(study_name="test", storage=url).optimize(point, 2)
    line = [processes.BIN / "optuna-dashboard", url, "--host", "127.0.0.1", "--port", port]
    with processes.Launched(line, mpich.folder) as dashboard:
        processes.wait_until(lambda: "Listening" in dashboard.output)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        processes.wait_until(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
        shown = json.load(direct.open(f"http://127.0.0.1:{port}/api/studies/1"))["trials"]
    (mpich.folder / "visited").touch()

    assert [trial["state"] for trial in shown] == ["Fail", "Running", "Complete", "Complete"]
    assert "for the dashboard" in str(shown[0]["user_attrs"])
    assert running.finish().value == ["FAIL"] + ["COMPLETE"] * 4


def test_a_grid_of_five_points_in_four_groups_is_five_trials(mpich):
    def script(me):
        def objective(trial, comm):
            (me.folder / str(trial.number)).touch()
            me.wait_for("3")
            time.sleep(0.5)
            return trial.suggest_int("x", 0, 4)

        study = me.study(
            sampler=optuna.samplers.GridSampler({"x": [0, 1, 2, 3, 4]}), ranks_per_trial=1
        )
        study.optimize(objective)
        return sorted(trial.value for trial in study.trials)

    assert mpich(script, 4).value == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("value", [0, None])
def test_after_twenty_failures_the_groups_wait_for_the_trial_that_trains(mpich, value):
    def script(me):
        def objective(trial, comm):
            (me.folder / str(trial.number)).touch()
            if trial.number == 0:
                me.wait_for("20")
                time.sleep(2)
                me.note((me.folder / "21").exists())
                return value
            return 1 if trial.number > 20 else None

        me.study(ranks_per_trial=1).optimize(objective, total_trials=2)

    job = mpich(script, 2)

    assert [note for notes in job.notes for note in notes] == [False]
    if value is None:
        assert "20 trials in a row have failed" in job.error.message
        assert job.states == ["FAIL"] * 21
    else:
        assert (job.value, job.states) == (None, ["COMPLETE", *["FAIL"] * 20, "COMPLETE"])
