"""Studies with made-up records of their jobs, and of where their trials ran."""

import contextlib
import time

import optuna

from harness.searching import searching
from optuna_mn._attributes import PLACEMENT_ATTR
from optuna_mn._failure import Failure
from optuna_mn._jobs.running_job import RunningJob
from optuna_mn._options import Limits
from optuna_mn._outcome import Completed, Failed
from optuna_mn._search.lifecycle import Lifecycle
from optuna_mn._search.usage import placements


class Job:
    """A job in the test's own process, whose trials run only as far as the test takes them."""

    def __init__(self, store, search, slots, limits):
        period = placements.Period(time.time(), slots)
        self.store, self.requests = store, []
        self.running = RunningJob(store, period, limits, self.requests.append)
        self.lifecycle = Lifecycle(search, period, 0, bool)

    def start(self, ranks=1, host="n1", logs=None):
        running = self.lifecycle.start()
        self.lifecycle.place(running, tuple((host, n) for n in range(ranks)), logs=logs)
        return running

    def finish(self, running, end):
        """`end` is the trial's value, or its error."""
        is_error = isinstance(end, BaseException)
        outcome = Failed(Failure.of(end, 0, catch=(Exception,))) if is_error else Completed(end)
        assert self.lifecycle.finish(running, outcome)


@contextlib.contextmanager
def present(study, slots=1, **limits):
    with searching(study, limits.get("total_trials")) as (store, search):
        job = Job(store, search, slots, Limits(**limits))
        with job.running:
            yield job


def recorded_study(name="plain", storage=None, failure="why"):
    """Two slots for 10 s, of which trials took 15 slot-seconds, and a trial with no record."""
    study = optuna.create_study(study_name=name, storage=storage)
    began = time.time() - 10

    def stretch(start, end, devices):
        when = {"start": began + start, "end": end and began + end}
        return when | {"hosts": {"n1": devices}, "period": [began, 2]}

    for state, stretches in [
        ("COMPLETE", [stretch(0, 4, [0]), stretch(6, 10, [0, 1])]),
        ("FAIL", [stretch(1, 4, [1])]),
        ("PRUNED", None),
    ]:
        attrs = {"optuna_mn:failure": {"type": "KeyError", "message": failure}}
        trial = optuna.create_trial(
            state=optuna.trial.TrialState[state],
            value=0.25 if state == "COMPLETE" else None,
            params={"x": failure},
            distributions={"x": optuna.distributions.CategoricalDistribution([failure])},
            user_attrs=attrs if state == "FAIL" else {},
            system_attrs={PLACEMENT_ATTR: stretches} if stretches else {},
        )
        study.add_trial(trial)
    return study
