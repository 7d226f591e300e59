"""The rows of the failure table that the job can survive."""

import gc
import os
import random
import signal
import threading
import time
import weakref

import numpy as np
import optuna
import psutil
import pytest
from harness.faults import MEETINGS, second_trial

import optuna_mn
from optuna_mn._lockstep.watchdog import escalation, roll_call

either_rank = pytest.mark.parametrize("culprit", [0, 2])


@either_rank
@pytest.mark.parametrize("others", MEETINGS)
@pytest.mark.on_a_cluster_only_with(culprit=2, others="collective")
def test_one_failing_rank_costs_one_trial(job_or_cluster, culprit, others):
    job = job_or_cluster(
        lambda me: second_trial(me, culprit, ValueError("bad"), others, catch=ValueError)
    )

    assert job.value == [("COMPLETE", 3), ("FAIL", None), ("COMPLETE", 3)]
    assert job.notes == [[], [], []]
    failure = job.failure(1)
    _, first_frame, its_line, *_ = failure.pop("traceback").splitlines()
    assert (first_frame.endswith("in objective"), its_line.strip()) == (True, "raise error")
    assert failure == {
        "rank": culprit,
        "host": os.uname().nodename,
        "type": "ValueError",
        "message": "bad",
        "interrupted": False,
    }
    assert job.output.count("ValueError: bad") == 1
    assert f"Trial 1 failed on rank {culprit} (host " in job.output


@either_rank
@pytest.mark.parametrize("others", ["trial call", "collective", "the end", "sleeping"])
@pytest.mark.on_a_cluster_only_with(culprit=0, others="sleeping")
def test_one_rank_pruning_prunes_the_trial(job_or_cluster, culprit, others):
    job = job_or_cluster(lambda me: second_trial(me, culprit, optuna.TrialPruned(), others))

    assert job.value == [("COMPLETE", 3), ("PRUNED", None), ("COMPLETE", 3)]


@either_rank
@pytest.mark.parametrize("odd_one", ["report(step=3)", "suggest_int('b')", "returned"])
@pytest.mark.on_a_cluster_only_with(culprit=0, odd_one="returned")
def test_different_calls_are_named(job_or_cluster, culprit, odd_one):
    def script(me):
        def objective(trial, comm):
            if me.rank != culprit:
                trial.suggest_int("a", 0, 1)
            elif odd_one.startswith("report"):
                trial.report(0, 3)
            elif odd_one.startswith("suggest"):
                trial.suggest_int("b", 0, 1)
            return 0

        study = me.study()
        study.optimize(objective, 1, catch=optuna_mn.LockstepError)
        me.note(objective.__code__.co_firstlineno)
        study.optimize(objective, 1)

    job = job_or_cluster(script)

    assert job.states == ["FAIL", "FAIL"]
    assert job.error.type == "LockstepError"
    lines = [" ".join(line.split()) for line in job.error.message.splitlines()]
    others, line = "1-2" if culprit == 0 else "0-1", job.notes[0][0] + 2
    assert f"ranks {others}: suggest_int('a') test_failures.py:{line}" in lines
    assert any(each.startswith(f"rank {culprit}: {odd_one} test_failures.py:") for each in lines)


@pytest.mark.parametrize(
    ("culprit", "others"), [(0, "collective"), (2, "trial call"), (2, "the end")]
)
def test_trial_timeout_gives_each_ranks_stack(launch, culprit, others):
    def script(me):
        def objective(trial, comm):
            if trial.number != 1:
                MEETINGS["sleeping" if me.rank == culprit else others](me, trial, comm)
            return me.sum(1, comm) if trial.number == 1 else 0

        study = me.study()
        study.optimize(objective, 2, trial_timeout=0.5, catch=optuna_mn.TrialTimeoutError)
        study.optimize(objective, 1, trial_timeout=0.3)

    job = launch(script)

    assert job.states == ["FAIL", "COMPLETE", "FAIL"]
    assert job.error.type == job.failure(0)["type"] == "TrialTimeoutError"
    assert "time.sleep(600)" in job.error.message.partition(f"rank {culprit}:")[2]
    assert job.error.message.count("time.sleep(600)") == 1


def test_stall_timeout_counts_from_the_last_answer(launch):
    def script(me):
        class SlowPruner(optuna.pruners.NopPruner):
            def prune(self, study, trial):
                time.sleep(1.2)
                return False

        def objective(trial, comm):
            if trial.number == 0:
                trial.should_prune()
                for step in range(6):
                    time.sleep(0.2)
                    trial.report(0, step)
            elif me.rank == 1:
                time.sleep(600)
            return me.sum(1, comm)

        study = me.study(pruner=SlowPruner())
        try:
            study.optimize(objective, 2, stall_timeout=1)
        finally:
            me.note([trial.state.name for trial in study.trials])

    job = launch(script)

    assert job.notes == [[["COMPLETE", "FAIL"]]] * 3
    assert job.error.type == "TrialTimeoutError"
    assert "made no trial call for stall_timeout=1 s" in job.error.message
    assert "time.sleep(600)" in job.error.message.partition("rank 1:")[2]


class Sampler(optuna.samplers.RandomSampler):
    def __init__(self, broken):
        super().__init__()
        setattr(self, broken, self.fail)

    def fail(self, *args):
        raise OSError("broken")


@pytest.mark.parametrize(
    ("broken", "state"),
    [
        ("before_trial", "FAIL"),
        ("sample_independent", "FAIL"),
        ("after_trial", "COMPLETE"),
        ("prune", "FAIL"),
        ("callback", "COMPLETE"),
        ("storage", "FAIL"),
    ],
)
def test_an_error_on_rank_0s_side_is_raised_on_every_rank(job_or_cluster, broken, state):
    def script(me):
        class Storage(optuna.storages.RDBStorage):
            set_trial_intermediate_value = Sampler.fail

        def objective(trial, comm):
            trial.report(trial.suggest_float("x", 0, 1), 0)
            return float(trial.should_prune())

        storage = Storage(me.url) if broken == "storage" and me.rank == 0 else me.url
        study = me.study(sampler=Sampler(broken), storage=storage)
        if broken == "prune":
            study.pruner.prune = study.sampler.fail
        study.optimize(objective, 2, callbacks=[study.sampler.fail] * (broken == "callback"))

    job = job_or_cluster(script, 2)

    assert job.error[:2] == ("OSError", "broken")
    assert job.states == [state]


class Formats(Exception):
    def __init__(self, number):
        super().__init__(f"bad number {number}")


class TwoArguments(Exception):
    def __init__(self, a, b):
        super().__init__(f"{a} and {b}")


@pytest.mark.parametrize(
    ("make", "seen"),
    [
        (lambda: Formats(3), ("Formats", "bad number 3")),
        (lambda: TwoArguments(1, 2), ("RemoteError", "TwoArguments on rank 1")),
        (lambda: ValueError(threading.Lock()), ("RemoteError", "ValueError on rank 1")),
    ],
)
def test_an_exception_arrives_whole_or_as_remote_error(mpich, make, seen):
    caught = mpich(lambda me: second_trial(me, 1, (e := make()), "the end", catch=type(e)))
    assert [state for state, _ in caught.value] == ["COMPLETE", "FAIL", "COMPLETE"]
    (mpich.folder / "study.db").unlink()

    job = mpich(lambda me: second_trial(me, 1, make(), "the end", catch=optuna_mn.RemoteError))

    assert job.errors[1].type == type(make()).__name__
    for error in job.errors[::2]:
        assert error.type == seen[0]
        assert error.message.startswith(seen[1])


def test_an_uncaught_error_is_not_hidden_behind_a_caught_one(job_or_cluster):
    def script(me):
        def objective(trial, comm):
            raise [ValueError, ValueError, KeyError][me.rank]("mine")

        me.study().optimize(objective, 3, catch=ValueError)

    job = job_or_cluster(script)

    assert job.error.type == "KeyError"
    assert job.states == ["FAIL"]


@pytest.mark.extended
def test_a_value_that_is_no_number_fails_its_trial_and_the_search_goes_on(either_mode):
    def script(me):
        values = [{"loss": 0.5}, np.array([1.0, 2.0]), "v2", 10**400, [{"a": 1}], 0.5]
        me.study().optimize(lambda trial, comm: values[trial.number], len(values))

    job = either_mode(script, 2)

    assert job.value is None
    assert job.states == ["FAIL"] * 5 + ["COMPLETE"]
    assert job.failure(0)["message"] == "The value {'loss': 0.5} could not be cast to float"
    assert job.failure(1)["message"] == "The value array([1., 2.]) could not be cast to float"


def test_the_record_is_bounded_and_nan_has_one_too(mpich):
    def script(me):
        def objective(trial, comm):
            if trial.number:
                raise ValueError("x" * 2_000_000)
            return float("nan")

        me.study().optimize(objective, 2, catch=ValueError)

    job = mpich(script)

    assert job.value is None
    assert job.failure(0)["message"] == "The value nan is not acceptable"
    assert len(str(job.failure(1))) < 25_000


def test_steps_after_the_unwinding_raise_locally(job_or_cluster):
    def script(me):
        def objective(trial, comm):
            if trial.number == 0 and me.rank == 1:
                raise ValueError
            try:
                trial.report(0, 0)
            except Exception:
                me.note("swallowed")
            finally:
                me.note("cleaned up")
                trial.set_user_attr("done", True)
            return 0

        me.study().optimize(objective, 2, catch=ValueError)

    job = job_or_cluster(script)

    assert job.states == ["FAIL", "COMPLETE"]
    assert job.notes == [["cleaned up"] * 2, ["cleaned up"], ["cleaned up"] * 2]


def test_ranks_may_return_or_prune_long_apart(job_or_cluster):
    def script(me):
        def objective(trial, comm):
            trial.report(trial.number, 0)
            pruned = trial.should_prune()
            time.sleep(0.8 * (me.rank == trial.number))
            me.note("undisturbed")
            if pruned:
                raise optuna.TrialPruned
            return 0

        study = me.study(pruner=optuna.pruners.ThresholdPruner(upper=0.5))
        study.optimize(objective, 2, failure_timeout=0)

    job = job_or_cluster(script)

    assert job.states == ["COMPLETE", "PRUNED"]
    assert job.notes == [["undisturbed"] * 2] * 3


def test_an_epoch_that_holds_the_gil_is_healthy(job_or_cluster):
    def script(me):
        import ctypes

        def objective(trial, comm):
            if me.rank == trial.number:
                ctypes.PyDLL(None).sleep(1)
            return me.sum(1, comm)

        me.study().optimize(objective, 2, failure_timeout=0)

    assert job_or_cluster(script).states == ["COMPLETE"] * 2


def test_terminating_forked_workers_is_not_a_signal_to_the_job(job_or_cluster):
    def script(me):
        import multiprocessing

        def objective(trial, comm):
            for pause in (0, 0, 0, 0.05):
                worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
                worker.start()
                time.sleep(pause)
                worker.terminate()
                worker.join(10)
                me.note(worker.exitcode)
            time.sleep(0.15)
            return 0

        me.study().optimize(objective, 2)

    job = job_or_cluster(script)

    assert job.states == ["COMPLETE"] * 2
    assert job.notes == [[-signal.SIGTERM] * 8] * 3


@either_rank
@pytest.mark.extended
def test_missing_ranks_are_logged_once_for_each_place(launch, culprit):
    def script(me):
        def objective(trial, comm):
            if me.rank == culprit:
                time.sleep(1.2)
            trial.report(0, 0)
            return 0

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(roll_call, "LONG_WAIT", 0.1)
            patch.setattr(escalation, "ANSWER_SECONDS", 0.5)
            me.study().optimize(objective, 2, failure_timeout=0)
        return objective.__code__.co_firstlineno

    job = launch(script)

    assert job.states == ["COMPLETE"] * 2
    assert job.output.count("waited 0.1 s") == 1
    where = f"at test_failures.py:{job.value + 3} for:\n  rank {culprit}:  test_failures.py:"
    assert f"{where}{job.value + 2}\n" in job.output


def test_optimize_leaves_nothing_behind(launch):
    def script(me):
        def census():
            gc.collect()
            handlers = [signal.getsignal(each) for each in signal.valid_signals()]
            return threading.active_count(), psutil.Process().num_fds(), handlers

        study = me.study(storage=None)
        study.optimize(lambda trial, comm: 0, 1)
        before = census()
        for _ in range(5):
            study.optimize(lambda trial, comm: 1 / (me.rank - 1), 1, catch=ZeroDivisionError)
        return census() == before, signal.set_wakeup_fd(-1)

    assert launch(script).value == (True, -1)


def test_a_trials_model_is_freed_before_the_next_without_the_collector(launch):
    def script(me):
        class Model:
            pass

        models = []

        def objective(trial, comm):
            me.note([ref() for ref in models])
            model = Model()
            models[:] = [weakref.ref(model)]
            if trial.number == 1 and me.rank == 1:
                raise MemoryError
            if trial.number == 2:
                raise optuna.TrialPruned
            trial.suggest_float("x", 1, 0 if trial.number == 3 else 2)
            return 0

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(gc, "collect", lambda: None)
            gc.disable()
            try:
                me.study().optimize(objective, 5, catch=(MemoryError, ValueError))
            finally:
                gc.enable()

    job = launch(script)

    assert job.states == ["COMPLETE", "FAIL", "PRUNED", "FAIL", "COMPLETE"]
    assert job.notes == [[[], [None], [None], [None], [None]]] * 3


def test_off_the_main_thread_it_says_once_what_is_off(mpich):
    def script(me):
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(1) as thread:
            thread.submit(me.study(storage=None).optimize, lambda trial, comm: 0, 1).result()
            arguments = (me, 1, ValueError(), "collective")
            return thread.submit(second_trial, *arguments, catch=ValueError).result()

    job = mpich.to_the_end(script)

    assert [state for state, _ in job.value] == ["COMPLETE", "FAIL", "COMPLETE"]
    assert job.output.count("off the main thread") == 1


STEPS = ["suggest", "report", "should_prune", "attr", "sum", "mean"]
FAULTS = ["raise", "prune", "return", "other call", "pause"]


def draw(seed):
    """A script for all ranks, and the faults that some ranks have at some of its steps."""
    rng = random.Random(seed)
    steps = rng.choices(STEPS, k=rng.randint(1, 6))
    count = rng.choice([0, 1, 1, 2, 3])
    return steps, {
        (rng.randrange(3), rng.randrange(len(steps))): rng.choice(FAULTS) for _ in range(count)
    }


def calls_of(rank, steps, faults):
    """The collective calls that a rank makes, and last how its objective ends."""
    calls = []
    for index, step in enumerate(steps):
        fault = faults.get((rank, index))
        if fault in ("raise", "prune", "return"):
            return [*calls, fault]
        calls += ["other call"] * (fault == "other call")
        calls.append(f"suggest {index}" if step == "suggest" else step)
    return [*calls, "return"]


def expected_ends(seed, is_torch):
    """The states or error types that a trial may end with: those of the first call that differs."""
    scripts = [calls_of(rank, *draw(seed)) for rank in range(3)]
    calls = next(
        set(calls)
        for calls in zip(*scripts, strict=False)
        if len(set(calls)) > 1 or calls[0] in ("raise", "prune", "return")
    )
    if "raise" in calls or "prune" in calls:
        return {"ValueError" if "raise" in calls else "PRUNED"}
    if calls == {"return"}:
        return {"COMPLETE"}
    # Torch's collectives do not check in, so the timeout finds a rank that skips one.
    return {"TrialTimeoutError" if is_torch and "sum" in calls else "LockstepError"}


def test_random_scripts_with_random_faults(job_or_cluster):
    def script(me):
        def objective(trial, comm):
            steps, faults = draw(trial.number)
            for index, step in enumerate(steps):
                fault = faults.get((me.rank, index))
                if fault == "raise":
                    me.note(trial.number)
                    raise ValueError
                if fault == "prune":
                    raise optuna.TrialPruned
                if fault == "return":
                    return 0
                if fault == "other call":
                    trial.suggest_int("other", 0, 1)
                time.sleep(0.02 * (fault == "pause"))
                {
                    "suggest": lambda i: trial.suggest_float(f"x{i}", 0, 1),
                    "report": lambda i: trial.report(0, i),
                    "should_prune": lambda i: trial.should_prune(),
                    "attr": lambda i: trial.set_user_attr("a", i),
                    "sum": lambda i: me.sum(1, comm),
                    "mean": lambda i: optuna_mn.mean(1, comm),
                }[step](index)
            return 0

        study = me.study(pruner=optuna.pruners.NopPruner())
        # A rank that skips a torch collective takes seconds to find, which this cuts short.
        timeout = 1.0 if me.is_torch else None
        study.optimize(objective, trials, catch=Exception, trial_timeout=timeout)
        return [trial.state.name for trial in study.trials]

    trials = 120 if job_or_cluster.kind == "mpich" else 40
    job = job_or_cluster(script)

    assert job.value == job.states
    assert set(job.states) == {"COMPLETE", "PRUNED", "FAIL"}
    assert {job.states[number] for notes in job.notes for number in notes} == {"FAIL"}
    for number, state in enumerate(job.states):
        end = job.failure(number)["type"] if state == "FAIL" else state
        assert end in expected_ends(number, is_torch=job_or_cluster.kind == "torch"), draw(number)
