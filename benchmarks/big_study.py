"""What a trial costs in a big study, and what it costs to follow other groups' long trials.

big_study.py fill URL COUNT             makes a study of complete trials
big_study.py empty URL                  ms per trial of one suggestion
big_study.py reports URL [interface]    ms per trial of 10 suggestions and 20 reports
big_study.py sleep URL                  rank 0's share of a core, with one group for each rank
"""

import itertools
import statistics
import sys
import time

import optuna
import sqlalchemy
from mpi4py import MPI

import optuna_mn

TRIALS = 200
REPORTS = 5_000

FILL = [
    """INSERT INTO trials (number, study_id, state, datetime_start, datetime_complete)
    WITH RECURSIVE numbers (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n < :last)
    SELECT n, 1, 'COMPLETE', '2024-01-01 00:00:00.000000', '2024-01-01 00:00:01.000000'
    FROM numbers""",
    """INSERT INTO trial_values (trial_id, objective, value, value_type)
    SELECT trial_id, 0, number, 'FINITE' FROM trials""",
    """INSERT INTO trial_params (trial_id, param_name, param_value, distribution_json)
    SELECT trial_id, 'x', 0.5, :distribution FROM trials""",
]


class ThroughOptuna(optuna.storages.RDBStorage):
    """optuna-mn uses no SQL of its own on a subclass, whose overrides must be called."""


def fill(url, prior):
    if url.endswith(".log"):
        journal = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(url))
        study = optuna.create_study(storage=journal, study_name="big")
        x = optuna.distributions.FloatDistribution(0, 1)
        trial = optuna.create_trial(value=1, params={"x": 0.5}, distributions={"x": x})
        return study.add_trials([trial] * prior)
    storage = optuna.storages.RDBStorage(url)
    optuna.create_study(storage=storage, study_name="big")
    x = optuna.distributions.distribution_to_json(optuna.distributions.FloatDistribution(0, 1))
    with storage.engine.begin() as connection:
        for statement in FILL:
            connection.execute(sqlalchemy.text(statement), {"last": prior - 1, "distribution": x})


def milliseconds_per_trial(url, objective, trials):
    """The median time from one trial's start to the next one's."""
    starts = []

    def timed(trial, comm):
        starts.append(time.perf_counter())
        return objective(trial)

    storage = url
    if "interface" in sys.argv and MPI.COMM_WORLD.rank == 0:
        storage = ThroughOptuna(url, heartbeat_interval=30)
    study = optuna_mn.create_study(
        storage=storage,
        study_name="big",
        load_if_exists=True,
        sampler=optuna.samplers.RandomSampler(0),
    )
    study.optimize(timed, total_trials=len(study.get_trials(deepcopy=False)) + trials)
    return study, 1000 * statistics.median(b - a for a, b in itertools.pairwise(starts))


def empty(trial):
    return trial.suggest_float("x", 0, 1)


def reporting(trial):
    values = [trial.suggest_float(f"x{index}", 0, 1) for index in range(10)]
    for step in range(20):
        trial.report(values[0], step)
    return values[0]


def share_of_a_core(url):
    """Every group has made its reports. Rank 0 sleeps, and the others go on with ten a second."""
    shares = []

    def objective(trial, comm):
        for step in range(REPORTS):
            trial.report(0.0, step)
        if study.rank == 0:
            time.sleep(6)
            cpu, wall = time.process_time(), time.perf_counter()
            time.sleep(8)
            shares.append((time.process_time() - cpu) / (time.perf_counter() - wall))
        else:
            for step in range(REPORTS, REPORTS + 160):
                trial.report(0.0, step)
                time.sleep(0.1)
        return 0.0

    study = optuna_mn.create_study(storage=url, ranks_per_trial=1)
    study.optimize(objective, study.comm.size)
    return study, shares[0] if shares else None


def main(part, url, *rest):
    if part == "fill":
        return fill(url, int(rest[0]))
    if part == "sleep":
        study, result = share_of_a_core(url)
    else:
        case = (empty, TRIALS) if part == "empty" else (reporting, 30)
        study, result = milliseconds_per_trial(url, *case)
    if study.rank == 0:
        print("result", result)


main(*sys.argv[1:])
