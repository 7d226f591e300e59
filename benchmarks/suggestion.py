"""How long `CurveSampler` takes for all of a trial's parameters, and whether a driver keeps up."""

import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import numpy as np
import optuna
from harness.simulation import SimulatedCluster

import optuna_mn
from optuna_mn._trial_spec import TrialCall

REPORTS = 20
KINDS = [
    optuna.distributions.FloatDistribution(1e-5, 1, log=True),
    optuna.distributions.FloatDistribution(0, 1),
    optuna.distributions.IntDistribution(1, 10),
    optuna.distributions.CategoricalDistribution([0, 1, 2, 3]),
]


def space_of(parameters):
    return {f"x{index}": KINDS[index % len(KINDS)] for index in range(parameters)}


def curve(params):
    loss = sum((value - 0.5) ** 2 for value in params.values())
    return {step: loss * (1 + 1 / (1 + step)) for step in range(REPORTS)}


def study_of(count, space):
    """A tenth of its trials have failed, a tenth are complete, and the others were pruned."""
    rng, states = np.random.default_rng(0), optuna.trial.TrialState
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    for _ in range(count):
        trial = study.ask(space)
        state = rng.choice([states.FAIL, states.COMPLETE, states.PRUNED], p=[0.1, 0.1, 0.8])
        length = REPORTS if state == states.COMPLETE else rng.choice([2, 2, 4, 8])
        for step, value in list(curve(trial.params).items())[:length]:
            trial.report(value, step)
        study.tell(trial, value if state == states.COMPLETE else None, states(state))
    return study


def milliseconds(study, sampler, space, trials):
    """The mean over some trials, after a first one in which the sampler reads the study."""
    study.sampler, times = sampler, []
    for _ in range(1 + trials):
        trial, began = study.ask(), time.perf_counter()
        for name, distribution in space.items():
            trial._suggest(name, distribution)
        times.append(time.perf_counter() - began)
        for step, value in curve(trial.params).items():
            trial.report(value, step)
        study.tell(trial, value)
    return 1e3 * statistics.fmean(times[1:]), times[0]


class OnTheDriversClock(SimulatedCluster):
    """All that the driver computes, and not only its sampler, holds the simulated workers up."""

    returned_at = None

    def poll(self, seconds):
        if self.returned_at is not None:
            self.hold_up(time.perf_counter() - self.returned_at)
        arrived = super().poll(seconds)
        self.returned_at = time.perf_counter()
        return arrived


def busy_share(sampler, slots=256, trials=2_560, parameters=20):
    """The share of the slots' time in training, until the last trial has started."""
    cluster, rng, trained = OnTheDriversClock({"host": slots}), np.random.default_rng(0), []
    cluster.study.sampler = sampler

    def objective(trial):
        params = {}
        for name in space_of(parameters):
            params[name] = yield TrialCall("suggest_float", (name, 0, 1))
        seconds = rng.uniform(54, 66) / REPORTS
        for step, value in curve(params).items():
            trained.append((cluster.time, cluster.time + seconds, trial.number))
            yield seconds
            yield TrialCall("report", (value, step))
            yield TrialCall("should_prune")
        return value

    assert cluster.optimize(objective, trials) is None
    end = min(start for start, _, number in trained if number == trials - 1)
    return sum(max(0, min(stop, end) - start) for start, stop, _ in trained) / (slots * end)


optuna.logging.set_verbosity(optuna.logging.ERROR)
print("| Trials | Parameters | Ours, ms | TPE, ms | TPE ÷ ours | Our first, s |")
print("|--:|--:|--:|--:|--:|--:|")
for count, parameters in [(100, 5), (2_000, 20), (20_000, 20), (2_000, 200)]:
    space = space_of(parameters)
    study = study_of(count, space)
    ours, first = milliseconds(study, optuna_mn.CurveSampler(0), space, 100)
    theirs, _ = milliseconds(study, optuna.samplers.TPESampler(seed=0), space, 5)
    cells = f"{ours:.1f} | {theirs:.1f} | {theirs / ours:.1f} | {first:.2f}"
    print(f"| {count:,} | {parameters} | {cells} |", flush=True)
ours, floor = busy_share(optuna_mn.CurveSampler(0)), busy_share(optuna.samplers.RandomSampler(0))
print(f"256 slots with trials of a minute are {ours:.1%} busy, and {floor:.1%} at random.")
