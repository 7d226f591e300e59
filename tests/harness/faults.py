"""A search in which one rank raises, while the others are at a chosen place."""

import time

import optuna_mn


def spin():
    while True:
        sum(range(1000))


MEETINGS = {
    "trial call": lambda me, trial, comm: trial.report(0, 0),
    "collective": lambda me, trial, comm: me.sum(1, comm),
    "mean": lambda me, trial, comm: optuna_mn.mean(1, comm),
    "gather": lambda me, trial, comm: optuna_mn.gather([1], comm),
    "the end": lambda me, trial, comm: None,
    "sleeping": lambda me, trial, comm: time.sleep(600),
    "spinning": lambda me, trial, comm: spin(),
}


def second_trial(me, culprit, error, others, **options):
    """Three trials. In the second, one rank raises while the others do `others`."""

    def objective(trial, comm):
        if trial.number == 1:
            if me.rank == culprit:
                raise error
            try:
                MEETINGS[others](me, trial, comm)
            except ValueError:
                me.note("swallowed")
        return me.sum(1, comm)

    study = me.study()
    study.optimize(objective, 3, failure_timeout=0.3, **options)
    return [(trial.state.name, trial.value) for trial in study.trials]
