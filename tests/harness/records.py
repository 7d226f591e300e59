"""Studies with made-up records of where their trials ran."""

import time

import optuna

from optuna_mn._search import placements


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
            system_attrs={placements.PLACEMENT_ATTR: stretches} if stretches else {},
        )
        study.add_trial(trial)
    return study
