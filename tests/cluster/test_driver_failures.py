"""On a `Cluster`, each of these costs one trial, and the trial beside it goes on undisturbed."""

import ctypes
import os
import signal
import subprocess
import sys
import time

import optuna
import psutil
import pytest
from harness.jobs import read_notes, states
from harness.processes import wait_until

import optuna_mn
from optuna_mn._cluster.driver import group
from optuna_mn._cluster.objective import attempt as driver_side
from optuna_mn._lockstep.watchdog.watchdog import Watchdog
from optuna_mn._log import logger
from optuna_mn._search.policy import blame


def die(signum):
    os.kill(os.getpid(), signum)
    time.sleep(600)


def hold_the_gil():
    ctypes.PyDLL(None).sleep(600)


def fail(error):
    raise error


def beside_a_neighbour(me, culprit, faults, **options):
    """Trial 0 trains throughout, while the other workers run each fault and then a healthy trial.

    A fault is what the culprit does, and what its peer does: by default, a collective.
    """

    def objective(trial, comm):
        me.hurry_the_watchdog()
        # It must be killed too, although it has left the process group.
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        me.note((trial.number, os.getpid()))
        step = 0
        while trial.number == 0 and not me.sum((me.folder / "done").exists(), comm):
            trial.report(0, step := step + 1)
            time.sleep(0.1)
        if 1 <= trial.number <= len(faults):
            print("last words of rank", me.rank)
            trial.report(0, 0)
            own, *peers = faults[trial.number - 1]
            for action in [own] if me.rank == culprit else peers:
                action()
        elif trial.number:
            (me.folder / "done").touch()
        return me.sum(1, comm)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver_side, "TIME_TO_GIVE_UP", 4)
        study = me.study(ranks_per_trial=2, max_retries=0)
        study.optimize(objective, len(faults) + 2, failure_timeout=0.3, **options)
    return [child.cmdline() for child in psutil.Process().children(recursive=True)]


def assert_only_the_faults_failed(job, count):
    assert job.value == []
    assert job.states == ["COMPLETE", *["FAIL"] * count, "COMPLETE"]
    assert (job.trials[0].value, job.trials[-1].value) == (2, 2)
    for notes in job.notes[:2]:
        assert len({pid for _, pid in notes}) == count + 2


@pytest.mark.parametrize(
    ("cluster", "culprit"), [("cluster-mpi", 1), ("cluster-torch", 0)], indirect=["cluster"]
)
def test_a_rank_that_dies(cluster, culprit):
    deaths = {
        "was killed by SIGSEGV": lambda: ctypes.string_at(0),
        "was killed by SIGKILL": lambda: die(signal.SIGKILL),
        "exited with code 0": lambda: os._exit(0),
        "was killed by SIGTERM": lambda: die(signal.SIGTERM),
    }
    faults = [[death] for death in deaths.values()]

    job = cluster.to_the_end(lambda me: beside_a_neighbour(me, culprit, faults), 4)

    assert_only_the_faults_failed(job, len(deaths))
    for number, how in enumerate(deaths, 1):
        failure = job.failure(number)
        assert (failure["type"], failure["rank"]) == ("WorkerLostError", culprit), failure
        assert failure["host"] == os.uname().nodename
        assert (
            f"rank {culprit} (host {failure['host']}) of trial {number} {how}" in failure["message"]
        )
        assert f"trial-{number}/rank-{culprit}.log" in failure["message"]
        assert f"last words of rank {culprit}" in failure["message"]


def test_a_lone_sigterm_is_a_death_even_if_the_trial_ends_before_the_watchdog_runs(cluster):
    def script(me):
        def objective(trial, comm):
            if trial.number == 0 and me.rank == 1:
                tick = Watchdog._tick
                Watchdog._tick = lambda self, now: time.sleep(1) or tick(self, now)
                time.sleep(0.2)
                die(signal.SIGTERM)
            return 0

        me.study(max_retries=0).optimize(objective, 2)

    job = cluster.to_the_end(script, 2)

    assert job.value is None
    assert job.states == ["FAIL", "COMPLETE"]
    assert (job.failure(0)["type"], job.failure(0)["rank"]) == ("WorkerLostError", 1)
    assert "was killed by SIGTERM" in job.failure(0)["message"]


@pytest.mark.extended
def test_an_error_decides_whatever_becomes_of_the_peer(cluster):
    culprit = 1

    def script(me):
        faults = [
            [lambda: fail(MemoryError("first")), me.block],
            [lambda: fail(MemoryError("first")), lambda: time.sleep(0.25), lambda: os._exit(1)],
            [lambda: fail(RuntimeError("CUDA error: device-side assert triggered"))],
        ]
        return beside_a_neighbour(me, culprit, faults, catch=(MemoryError, RuntimeError))

    job = cluster.to_the_end(script, 4)

    assert_only_the_faults_failed(job, 3)
    causes = [(job.failure(n)["type"], job.failure(n)["rank"]) for n in (1, 2, 3)]
    assert causes == [("MemoryError", culprit), ("MemoryError", culprit), ("RuntimeError", culprit)]
    assert f"trial-1/rank-{culprit}.log" in job.output


@pytest.mark.extended
def test_after_an_error_only_a_peer_that_cannot_return_is_killed_early(cluster):
    def script(me):
        def compute(seconds):
            until = time.monotonic() + seconds
            while time.monotonic() < until:
                sum(range(1000))

        def objective(trial, comm):
            me.note(os.getpid())
            me.sum(1, comm)
            if me.rank == 1:
                raise optuna.TrialPruned if trial.number == 1 else MemoryError
            try:
                if trial.number == 0:
                    compute(4)
                    trial.report(0, 0)
                elif trial.number == 1:
                    block_for(4)
                elif trial.number == 2:
                    raise KeyError
                else:
                    me.block() if trial.number == 3 else hold_the_gil()
            finally:
                block_for(4 * (trial.number in (0, 2)))
                (me.folder / f"left-{trial.number}").touch()

        def block_for(seconds):
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
            ctypes.CDLL(None).sleep(seconds)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGURG])

        me.study().optimize(objective, 5, catch=(MemoryError, KeyError), failure_timeout=30)

    job = cluster(script, 2)

    assert (job.value, job.states) == (None, ["FAIL", "PRUNED", "FAIL", "FAIL", "FAIL"])
    assert sorted(path.name[-1] for path in cluster.folder.glob("left-*")) == ["0", "1", "2"]
    assert [len(set(pids[:4])) for pids in job.notes] == [1, 1]
    for number in (3, 4):
        assert (job.failure(number)["type"], job.failure(number)["rank"]) == ("MemoryError", 1)
        assert f"trial {number} are killed: it has failed, and rank 0 stayed" in job.output


@pytest.mark.extended
@pytest.mark.parametrize("culprit", [0, 1])
def test_a_frozen_rank_times_out(cluster, culprit):
    def script(me):
        stop = [lambda: die(signal.SIGSTOP)]
        faults = [stop, [hold_the_gil, *stop]]
        return beside_a_neighbour(me, culprit, faults, stall_timeout=3)

    job = cluster.to_the_end(script, 4)

    assert_only_the_faults_failed(job, 2)
    for number in (1, 2):
        assert job.failure(number)["type"] == "TrialTimeoutError"
        assert "stall_timeout=3 s" in job.failure(number)["message"]
    sides = job.failure(1)["message"].partition("rank 1:")[::2]
    assert ["in die" in side for side in sides] == [rank == culprit for rank in range(2)]
    assert "in hold_the_gil" in job.failure(2)["message"]


def test_a_timeout_that_the_ranks_can_answer_keeps_its_workers(cluster):
    def script(me):
        def objective(trial, comm):
            me.note(os.getpid())
            time.sleep(600 * (trial.number == 0))
            return 0

        me.study().optimize(objective, 2, trial_timeout=1)

    job = cluster(script, 2)

    assert job.states == ["FAIL", "COMPLETE"]
    assert "time.sleep(600" in job.failure(0)["message"]
    assert [len(set(notes)) for notes in job.notes] == [1, 1]


@pytest.mark.extended
def test_an_uncaught_error_with_its_peer_out_of_reach_is_raised_after_the_neighbour(cluster):
    def script(me):
        def objective(trial, comm):
            me.hurry_the_watchdog()
            if trial.number == 0:
                return time.sleep(4) or 0
            return fail(KeyError("k")) if me.rank else me.block()

        me.study(ranks_per_trial=2).optimize(objective, 9, failure_timeout=0)

    job = cluster(script, 4)

    assert job.error[:2] == ("KeyError", "'k'")
    assert "in objective" in job.error.traceback
    assert job.states[:2] == ["COMPLETE", "FAIL"]


@pytest.mark.parametrize("storage", ["sqlite", "memory"])
def test_a_trial_that_dies_is_run_once_more_in_its_folder(cluster, storage):
    def script(me):
        def objective(trial, comm):
            x, marker = trial.suggest_int("x", 0, 9), trial.checkpoint_dir / "marker"
            if x == 0 or (x == 1 and not marker.exists()):
                marker.touch()
                os._exit(1)
            return x

        study = me.study(storage=me.url if storage == "sqlite" else None, checkpoint_dir=".")
        study.enqueue_trial({"x": 0})
        study.enqueue_trial({"x": 1})
        study.optimize(objective, total_trials=1)
        return [(trial.params["x"], trial.state.name) for trial in study.trials]

    assert cluster(script, 1).value == [(0, "FAIL"), (1, "FAIL"), (0, "FAIL"), (1, "COMPLETE")]


def test_a_search_waits_while_a_module_is_broken_and_then_goes_on(cluster):
    def script(me):
        def edit(study, trial):
            if trial.number == 0:
                module.write_text("def (:")

        def mend(record):
            if "The search waits" in record.getMessage():
                module.write_text("")
            return True

        (module := me.folder / "helper.py").write_text("")
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(me.folder)
            patch.setattr(blame, "FIRST_REST", 1)
            logger.addFilter(mend)
            import helper

            study = me.study(comm=me.cluster(reuse_workers=False))
            study.optimize(lambda trial, comm: len(helper.__name__), 2, callbacks=[edit])

    job = cluster.to_the_end(script, 1)

    assert (job.value, job.states) == (None, ["COMPLETE"] * 2)
    assert "SyntaxError" in job.output.partition("The search waits")[2]


def train_for_ever(me):
    def objective(trial, comm):
        def save(*args):
            time.sleep(0.3)
            (trial.checkpoint_dir / f"saved-{me.rank}").touch()

        for signum in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signum, save)
        trial.suggest_float("x", 0, 1)
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        me.note((os.getpid(), child.pid))
        hold_the_gil() if (me.folder / "freeze").exists() else time.sleep(600)

    study = me.study(ranks_per_trial=2, checkpoint_dir="checkpoints")
    study.optimize(objective, 9, failure_timeout=6)


def running_ranks(launch):
    def both_trials():
        notes = [read_notes(launch.folder, rank) for rank in range(2)]
        return all(len(each) == 2 for each in notes) and [pid for n in notes for pid, _ in n]

    return [psutil.Process(pid) for pid in wait_until(both_trials)]


@pytest.mark.parametrize(
    ("cluster", "signum", "workers_first"),
    [("cluster-mpi", signal.SIGTERM, True), ("cluster-torch", signal.SIGINT, False)],
    indirect=["cluster"],
)
def test_a_stop_signal_queues_every_running_trial_again(cluster, signum, workers_first):
    running = cluster.start(train_for_ever, 4)
    ranks = running_ranks(cluster)
    if workers_first:
        for rank in ranks:
            os.killpg(os.getpgid(rank.pid), signum)
        time.sleep(group.SETTLE_SECONDS / 3)
    running.launched.process.send_signal(signum)
    job = running.finish()

    assert job.error.type == ("SystemExit" if signum == signal.SIGTERM else "KeyboardInterrupt")
    assert job.states == ["FAIL", "FAIL", "WAITING", "WAITING"]
    for number in (0, 1):
        assert (job.failure(number)["type"], job.failure(number)["interrupted"]) == (
            job.error.type,
            True,
        )
    assert len(list(cluster.folder.glob("checkpoints/*/*/saved-*"))) == 4
    assert not any("optuna_mn:died" in trial.system_attrs for trial in job.trials)


def test_nothing_outlives_a_driver_that_is_killed(cluster):
    (cluster.folder / "freeze").touch()
    running = cluster.start(train_for_ever, 4)
    running_ranks(cluster)[0].suspend()

    running.launched.process.kill()

    # This fails if any process of the driver's is still there after five seconds.
    assert running.finish().states == ["RUNNING", "RUNNING"]


@pytest.mark.parametrize("slow", ["before_trial", "sample_independent", "callback"])
def test_a_slow_sampler_or_callback_fails_no_other_trial(cluster, slow):
    def script(me):
        def hold_up(place, trial):
            """Trial 0 is still running at each of these places."""
            if (place, trial.number) == (slow, 2 if slow == "before_trial" else 1):
                time.sleep(5)
                held_up.append(study.trials[0].state.name)

        class Sampler(optuna.samplers.RandomSampler):
            def before_trial(self, study, trial):
                hold_up("before_trial", trial)

            def sample_independent(self, study, trial, *rest):
                hold_up("sample_independent", trial)
                return super().sample_independent(study, trial, *rest)

        def objective(trial, comm):
            trial.suggest_float("x", 0, 1)
            step = 0
            while trial.number == 0 and not (me.folder / "2").exists():
                time.sleep(0.1)
                trial.report(0, step := step + 1)
            (me.folder / str(trial.number)).touch()
            return 0

        study, held_up = me.study(ranks_per_trial=1, sampler=Sampler()), []
        callbacks = [lambda study, trial: hold_up("callback", trial)]
        study.optimize(objective, 4, trial_timeout=4, stall_timeout=4, callbacks=callbacks)
        return states(study.trials), held_up

    assert cluster(script, 2).value == (["COMPLETE"] * 4, ["RUNNING"])


def test_a_suspended_driver_times_out_no_trial(cluster):
    def script(me):
        def objective(trial, comm):
            me.note(os.getpid())
            while not (me.folder / "resumed").exists():
                time.sleep(0.05)
                # One of the calls takes several reads to arrive.
                trial.set_user_attr("text", "x" * 2_000_000 * trial.number)
            return 0

        study = me.study(storage=None, ranks_per_trial=1)
        study.optimize(objective, 2, stall_timeout=3, trial_timeout=60)
        return states(study.trials)

    running = cluster.start(script, 2)
    wait_until(lambda: len(read_notes(cluster.folder, 0)) == 2)
    running.launched.process.send_signal(signal.SIGSTOP)
    time.sleep(5)
    running.launched.process.send_signal(signal.SIGCONT)
    time.sleep(1)
    (cluster.folder / "resumed").touch()

    assert running.finish().value == ["COMPLETE"] * 2


def test_sigterm_interrupts_the_drivers_callback(cluster):
    def script(me):
        callbacks = [lambda study, trial: die(signal.SIGTERM)]
        me.study().optimize(lambda trial, comm: 1, 5, callbacks=callbacks)

    job = cluster(script, 1)

    assert job.error[:2] == ("SystemExit", "143")
    assert job.states == ["COMPLETE"]


def test_with_no_timeout_a_frozen_rank_is_only_logged(cluster):
    def script(me):
        def objective(trial, comm):
            ctypes.PyDLL(None).sleep(2)
            return 0

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(optuna_mn._lockstep.watchdog.roll_call, "LONG_WAIT", 0.5)
            me.study().optimize(objective, 1, failure_timeout=0)
        return "mpi4py.MPI" in sys.modules

    job = cluster(script, 1)

    assert (job.value, job.states) == (False, ["COMPLETE"])
    assert job.output.count("has been silent for 0.5 s") == 1
