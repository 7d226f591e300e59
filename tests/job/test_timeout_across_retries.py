"""`trial_timeout` counts the earlier attempts from which a retry has resumed."""

import time

import optuna
import pytest
from harness.searching import searching

import optuna_mn
from optuna_mn._failure import Failure
from optuna_mn._outcome import Failed
from optuna_mn._storage.retries import Retry


@pytest.mark.parametrize(
    ("attempts", "earlier"),
    [
        ([[0, 1], [2, 3], [3], [4]], [0, 20, 40, 50]),
        ([[0, 1, 2], [0], [1]], [0, 0, 10]),
        ([[5], [], [6]], [0, 0, 10]),
        ([[], [0]], [0, 0]),
    ],
)
def test_what_each_attempt_takes_over(attempts, earlier):
    """Each step takes ten seconds."""
    study, seen = optuna.create_study(), []

    for steps in attempts:
        with searching(study, retry=Retry(3)) as (_, search):
            running = search.start()
            for count, step in enumerate(steps, 1):
                running.trial.report(0, step)
                running.notes.on_report(step, 10 * count)
            seen.append(running.earlier_seconds)
            search.finish(running, Failed(Failure.of(KeyboardInterrupt(), 0)))

    assert seen == earlier


def test_a_retry_times_out_for_the_time_before_it(either_mode):
    def script(me):
        def objective(trial, comm):
            if trial.number == 0:
                time.sleep(1)
                trial.report(0, 0)
                raise KeyboardInterrupt
            trial.report(0, 1)
            time.sleep(600)

        study = me.study()
        with pytest.raises(KeyboardInterrupt):
            study.optimize(objective, 1)
        # As if the first attempt had lasted for most of an hour.
        storage, retry = optuna.storages.RDBStorage(me.url), study.trials[1]
        assert retry.system_attrs["optuna_mn:seconds"] >= 1
        if me.rank == 0:
            storage.set_trial_system_attr(retry._trial_id, "optuna_mn:seconds", 3599.5)
        storage.engine.dispose()
        study.optimize(objective, 1, trial_timeout=3600, catch=optuna_mn.TrialTimeoutError)

    job = either_mode(script, 2)

    assert (job.value, job.states) == (None, ["FAIL", "FAIL"])
    assert "trial_timeout=3600 s, with 3600 s before it was" in job.failure(1)["message"]
