"""Threads, signal handlers, frozen ranks and nested calls, none of which may hang a job."""

import contextlib
import ctypes
import gc
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import optuna
import pytest

import optuna_mn

either_rank = pytest.mark.parametrize("culprit", [0, 2])


def test_calls_from_two_threads_at_once_cost_the_trial(launch):
    def script(me):
        def report_for_ever(trial):
            with contextlib.suppress(BaseException):
                for step in range(10**9):
                    trial.report(0, step)

        def objective(trial, comm):
            if trial.number % 2:
                return me.sum(1, comm)
            thread = threading.Thread(target=report_for_ever, args=(trial,))
            thread.start()
            try:
                while True:
                    optuna_mn.mean(1, comm) if me.is_torch else comm.allreduce(1)
            finally:
                threads.append(thread)

        threads, study = [], me.study(storage=None)
        study.optimize(objective, 12, catch=optuna_mn.LockstepError, failure_timeout=5)
        for thread in threads:
            thread.join(10)
        failures = [trial.user_attrs["optuna_mn:failure"] for trial in study.trials[::2]]
        return (
            [trial.value for trial in study.trials],
            {(failure["type"], "thread" in failure["message"]) for failure in failures},
            any(thread.is_alive() for thread in threads),
        )

    assert launch(script).value == ([None, 3] * 6, {("LockstepError", True)}, False)


def test_calls_from_one_thread_at_a_time_work_whichever_it_is(job_or_cluster):
    def script(me):
        def objective(trial, comm):
            with ThreadPoolExecutor(1) as thread:
                x = thread.submit(trial.suggest_int, "x", 2, 2).result()
                trial.report(x, 0)
                return thread.submit(me.sum, x, comm).result()

        study = me.study()
        study.optimize(objective, 2)
        return [trial.value for trial in study.trials]

    assert job_or_cluster(script).value == [6, 6]


def test_a_call_on_a_trial_that_has_ended_is_refused(launch):
    def script(me):
        kept = []
        me.study().optimize(lambda trial, comm: kept.append(trial) or 0, 1)
        kept[0].report(0, 0)

    assert "after the objective of trial 0 had ended" in launch(script).error.message


@contextlib.contextmanager
def raising_timer(delay, interval=0):
    def handler(signum, frame):
        raise TimeoutError("the user's timer")

    previous = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, delay, interval)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@either_rank
@pytest.mark.parametrize("wait", ["report", "mean", "the end"])
def test_a_handler_that_raises_while_its_rank_waits_costs_one_trial(launch, culprit, wait):
    def script(me):
        def objective(trial, comm):
            if trial.number == 0 and me.rank == culprit:
                timer.enter_context(raising_timer(0.1))
            elif trial.number == 0:
                # No handler runs while gloo waits, so there the others must arrive by themselves.
                time.sleep(0.6 if me.is_torch else 600)
            if wait != "the end":
                trial.report(0, 0) if wait == "report" else optuna_mn.mean(1, comm)
            return 0

        with contextlib.ExitStack() as timer:
            me.study().optimize(objective, 3, catch=TimeoutError, failure_timeout=0.2)

    job = launch(script)

    assert job.value is None
    assert sorted(job.states) == ["COMPLETE", "COMPLETE", "FAIL"]
    failure = job.failure(job.states.index("FAIL"))
    assert (failure["type"], failure["rank"]) == ("TimeoutError", culprit)


@pytest.mark.parametrize(("n_trials", "caught"), [(2, True), (1, True), (1, False)])
def test_a_handler_that_raises_between_trials(mpich, n_trials, caught):
    def script(me):
        def callback(study, trial):
            if trial.number == 0:
                os.kill(pids[1], signal.SIGALRM)
                time.sleep(0.3)

        study, pids = me.study(), me.comm.allgather(os.getpid())
        with raising_timer(600):
            handler = signal.getsignal(signal.SIGALRM)
            catch = (TimeoutError,) * caught
            study.optimize(lambda trial, comm: 0, n_trials, catch=catch, callbacks=[callback])
            return signal.getsignal(signal.SIGALRM) is handler

    job = mpich(script)

    assert job.states == ["COMPLETE", "FAIL"][:n_trials]
    assert job.value is True if caught else job.error.type == "TimeoutError"


def test_a_handler_that_raises_at_any_moment_never_ends_the_job(mpich):
    def script(me):
        def objective(trial, comm):
            for step in range(5):
                trial.report(comm.allreduce(1), step)
            return 0

        def arm(trial, comm):
            if me.rank == 1:
                # The last trial stops the timer, which could otherwise go off after `optimize`.
                signal.setitimer(signal.ITIMER_REAL, 1e-5 * ((1 + trial.number) % 100))
            return objective(trial, comm)

        study = me.study(storage=None, sampler=optuna.samplers.RandomSampler())
        optuna.logging.disable_default_handler()
        try:
            with raising_timer(600):
                study.optimize(arm, 100, catch=TimeoutError)
        finally:
            optuna.logging.enable_default_handler()
        ends = [t.user_attrs.get("optuna_mn:failure", {}).get("type") for t in study.trials]
        return len(ends), set(ends) - {None}

    assert mpich(script, 2).value == (100, {"TimeoutError"})


def test_the_users_sigurg_handler_is_called_for_the_users_signals_only(launch):
    def script(me):
        def objective(trial, comm):
            signal.raise_signal(signal.SIGURG)
            trial.report(0, 0)
            time.sleep(600)

        previous = signal.signal(signal.SIGURG, lambda *args: me.note("urgent"))
        try:
            me.study().optimize(objective, 1, trial_timeout=0.5, catch=Exception)
        finally:
            signal.signal(signal.SIGURG, previous)

    job = launch(script)

    assert job.failure(0)["type"] == "TrialTimeoutError"
    assert job.notes == [["urgent"]] * 3


@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.extended
def test_a_group_that_holds_the_gil_is_ended_by_another(mpich, culprit):
    def script(me):
        def objective(trial, comm):
            if me.rank == culprit:
                me.note((trial.number, time.time()))
                ctypes.PyDLL(None).sleep(1000)
            time.sleep(0.1)
            return 0

        me.hurry_the_watchdog()
        me.study(ranks_per_trial=1).optimize(objective, 4, trial_timeout=1, failure_timeout=0)

    job = mpich.to_the_end(script, 2)

    [(number, frozen_at)] = job.notes[culprit]
    assert time.time() - frozen_at < 1 + 10
    assert job.exit_code != 0
    assert f"Ending the job: rank {culprit} (host " in job.output
    assert "RUNNING" not in job.states
    assert (job.failure(number)["type"], job.failure(number)["rank"]) == (
        "TrialTimeoutError",
        culprit,
    )


def test_a_studys_first_objective_does_not_start_in_the_middle_of_a_write(mpich):
    def script(me):
        def objective(trial, comm):
            os.kill(os.getpid(), signal.SIGKILL)

        me.study().optimize(objective, 1)

    [trial] = mpich.to_the_end(script, 1).trials

    assert {"optuna_mn:code", "optuna_mn:placement"} <= trial.system_attrs.keys()


@pytest.mark.parametrize("launch", ["mpich", "torch-mpiexec"], indirect=True)
def test_a_first_rank_that_is_stopped_in_a_callback_ends_the_job(launch):
    def script(me):
        me.hurry_the_watchdog()
        callbacks = [lambda study, trial: os.kill(os.getpid(), signal.SIGSTOP)]
        me.study().optimize(
            lambda trial, comm: 0, 2, callbacks=callbacks, trial_timeout=1, failure_timeout=0
        )

    job = launch.to_the_end(script, 2)

    assert job.exit_code != 0
    assert job.states == ["COMPLETE"]
    assert job.output.index("Waiting: rank 0 (") < job.output.index("Ending the job: rank 0 (")


@pytest.mark.extended
def test_a_callback_that_is_merely_slow_is_not_failed(mpich):
    def script(me):
        me.hurry_the_watchdog()
        callbacks = [lambda study, trial: time.sleep(4.5 * (trial.number == 0))]
        me.study().optimize(
            lambda trial, comm: 0, 2, callbacks=callbacks, trial_timeout=1, failure_timeout=0
        )

    job = mpich.to_the_end(script, 2)

    assert job.value is None
    assert job.states == ["COMPLETE"] * 2


@pytest.mark.extended
def test_a_rebuild_that_blocks_ends_the_job(torchrun):
    def script(me):
        import torch.distributed as dist

        def objective(trial, comm):
            dist.destroy_process_group = lambda *args: me.block()
            me.note(time.time())
            return 1 / me.rank

        me.study().optimize(objective, 2, catch=ZeroDivisionError, failure_timeout=0.5)

    job = torchrun.to_the_end(script, 2)

    assert time.time() - job.notes[0][0] < 0.5 + 10
    assert job.exit_code != 0
    assert job.states == ["FAIL"]
    assert job.failure(0)["type"] == "ZeroDivisionError"
    assert "rebuilding the objective's `comm`" in job.output


def terminate_and_sleep(*args):
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(600)


@pytest.mark.parametrize(
    ("slow", "expected"),
    [
        ("before_trial", ["FAIL", "WAITING"]),
        ("sample_independent", ["FAIL", "WAITING"]),
        ("after_trial", ["COMPLETE"]),
        ("callback", ["COMPLETE"]),
    ],
)
def test_sigterm_interrupts_a_slow_sampler_or_callback(launch, slow, expected):
    def script(me):
        sampler = optuna.samplers.RandomSampler()
        setattr(sampler, slow, terminate_and_sleep)
        me.study(sampler=sampler).optimize(
            lambda trial, comm: trial.suggest_int("x", 1, 2),
            3,
            callbacks=[terminate_and_sleep] * (slow == "callback"),
        )

    job = launch(script)

    assert job.error[:2] == ("SystemExit", "143")
    assert job.states == expected
    assert "C code" not in job.output


@pytest.mark.parametrize(("during", "culprit"), [("gc", 0), ("gc", 2), ("after_trial", 0)])
def test_sigterm_after_all_ranks_have_returned_keeps_the_value(launch, during, culprit):
    def script(me):
        def terminate(*args):
            if me.rank == culprit:
                os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.3)
            me.note("finished")

        study = me.study()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                *((gc, "collect") if during == "gc" else (study.sampler, during)), terminate
            )
            study.optimize(lambda trial, comm: 0.5, 3, gc_after_trial=True)

    job = launch(script)

    assert job.error[:2] == ("SystemExit", "143")
    assert [(trial.state.name, trial.value) for trial in job.trials] == [("COMPLETE", 0.5)]
    assert job.notes[culprit] == ["finished"]


@pytest.mark.parametrize(
    ("mpich_or_torch", "owner"),
    [("mpich", "Messenger"), ("mpich", "Watchdog"), ("torch", "Watchdog")],
    indirect=["mpich_or_torch"],
)
def test_a_signal_to_one_rank_as_optimize_closes_ends_all(mpich_or_torch, owner):
    def script(me):
        from optuna_mn._launched import run

        closing = getattr(run, owner)
        close = closing.close
        if me.rank == 1:
            closing.close = lambda self: signal.raise_signal(signal.SIGTERM) or close(self)
        me.study().optimize(lambda trial, comm: 0, 1)
        me.sum(1, me.comm)

    job = mpich_or_torch.to_the_end(script, 2)

    assert job.exit_code != 0
    assert job.returned == {}
    assert job.states == ["COMPLETE"]
    if owner == "Messenger":
        assert job.error[:2] == ("SystemExit", "143")
    else:
        assert "was stopped as `optimize` returned" in job.output


@pytest.mark.parametrize("inside", ["aggregate", "_call_with_mpi"])
def test_a_trial_call_that_rank_0_makes_alone_is_an_error_on_every_rank(mpich, inside):
    def script(me):
        from harness.chainer_training import communicator, shared_study

        from optuna_mn.chainer import MultiNodeAggregationEvaluator

        def objective(trial, comm):
            evaluator = MultiNodeAggregationEvaluator(comm, [], None, eval_func=len)
            evaluator.aggregate = lambda results: trial.report(0, 0)
            if inside == "aggregate":
                return evaluator(None)
            return trial._call_with_mpi(lambda: trial.report(0, 0))

        optuna_mn.ChainerMNStudy(shared_study(me), communicator()).optimize(objective, 1)

    job = mpich(script)

    assert job.error.type == "LockstepError"
    assert "called `report` at test_hangs.py:" in job.error.message
    assert f"inside `{inside}`" in job.error.message
    assert job.states == ["FAIL"]


def test_a_collective_in_a_callback_is_an_error_on_every_rank(launch):
    def script(me):
        callbacks = [lambda study, trial: optuna_mn.mean(1, me.comm)]
        me.study().optimize(lambda trial, comm: 0, 2, callbacks=callbacks)

    job = launch(script)

    assert "between two trials" in job.error.message
    assert job.states == ["COMPLETE"]
