"""One search on a task's learning curves, under a real study and on a simulated clock."""

import dataclasses
import datetime
import functools
import heapq
import importlib
import itertools
import sys

import numpy as np
import optuna

import optuna_mn

# A search is cut off after this many full trainings, by its number of slots.
CUT_OFF = {8: 12, 32: 5}


@dataclasses.dataclass(frozen=True)
class Setting:
    slots: int
    start_cost: float = 0.0
    """The time that starting a trial takes, in full trainings."""
    noisy_reports: int | None = None
    """If given, an average curve is stretched to this many reports, and each gets noise."""


@functools.cache
def load_tasks(folder):
    sys.path.insert(0, str(folder))
    return importlib.import_module("tasks").load()


class WithOptuna:
    def __init__(self, sampler, pruner, task, seed):
        self.task = task
        # Hyperband puts trials into its brackets by the study's name.
        self.study = optuna.create_study(
            study_name=f"seed {seed}", sampler=sampler(seed=seed), pruner=pruner()
        )

    def start(self):
        trial = self.study.ask()
        return trial, self.task.suggest(trial)

    def is_pruned(self, trial, step, value):
        trial.report(value, step)
        if is_pruned := trial.should_prune():
            self.study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        return is_pruned

    def complete(self, trial, step, value):
        trial.report(value, step)
        self.study.tell(trial, value)


class WithSyneTune:
    """Its conformal quantile regression (CQR), with its asynchronous successive halving."""

    def __init__(self, task, seed):
        from syne_tune.optimizer.baselines import ASHACQR

        self.task, self.numbers = task, itertools.count()
        # Parts of it draw from NumPy's global generator.
        np.random.seed(seed)
        space = {parameter["name"]: self.domain(parameter) for parameter in task.space}
        longest = max(map(len, task.curves)) if hasattr(task, "curves") else task.length
        self.scheduler = ASHACQR(space, "loss", "epoch", longest, random_seed=seed, grace_period=2)

    @staticmethod
    def domain(parameter):
        from syne_tune import config_space

        if parameter["choices"]:
            return config_space.choice([str(index) for index in range(parameter["choices"])])
        name = "log" * parameter["log"] + ("randint" if parameter["integer"] else "uniform")
        return getattr(config_space, name)(parameter["low"], parameter["high"])

    def start(self):
        from syne_tune.backend.trial_status import Trial

        config = self.scheduler.suggest().config
        trial = Trial(next(self.numbers), config, datetime.datetime.now())
        self.scheduler.on_trial_add(trial)
        values = np.array([float(config[parameter["name"]]) for parameter in self.task.space])
        return trial, self.task.mask(self.task.to_unit(values))

    def is_pruned(self, trial, step, value):
        return self.scheduler.on_trial_result(trial, {"loss": value, "epoch": step + 1}) == "STOP"

    def complete(self, trial, step, value):
        self.scheduler.on_trial_complete(trial, {"loss": value, "epoch": step + 1})


def with_optuna(sampler, pruner):
    return functools.partial(WithOptuna, sampler, pruner)


RANDOM, TPE = optuna.samplers.RandomSampler, optuna.samplers.TPESampler
CONTENDERS = {
    "Random": with_optuna(RANDOM, optuna.pruners.NopPruner),
    "Random, HalvingPruner": with_optuna(RANDOM, optuna_mn.HalvingPruner),
    "TPE": with_optuna(TPE, optuna.pruners.NopPruner),
    "TPE, Hyperband": with_optuna(TPE, optuna.pruners.HyperbandPruner),
    "TPE, HalvingPruner": with_optuna(TPE, optuna_mn.HalvingPruner),
    "Syne Tune": WithSyneTune,
    "Ours": with_optuna(optuna_mn.CurveSampler, optuna_mn.HalvingPruner),
}


def with_noise(task, curve, reports, rng):
    """The noise is as large as the step from the task's easy target to its medium one."""
    count = round(reports * len(curve) / task.length)
    stretched = np.interp(np.linspace(0, len(curve) - 1, count), range(len(curve)), curve)
    return stretched + rng.normal(0, task.targets[0] - task.targets[1], count)


def times_to_targets(contender, task, setting, seed):
    """The full trainings until a trial that has run to its end is as good as each target."""
    search, rng = contender(task, seed), np.random.default_rng(seed)
    times = [CUT_OFF[setting.slots]] * len(task.targets)
    events, order = [], itertools.count()

    def start(now):
        trial, point = search.start()
        curve = task.curve(point)
        true_value = curve[-1]
        if setting.noisy_reports:
            curve = with_noise(task, curve, setting.noisy_reports, rng)
        pace = rng.uniform(0.9, 1.1) / (setting.noisy_reports or task.length)
        run = (trial, curve.tolist(), true_value, pace)
        heapq.heappush(events, (now + setting.start_cost + pace, next(order), 0, run))

    for _ in range(setting.slots):
        start(0)
    while events[0][0] < max(times):
        now, _, step, run = heapq.heappop(events)
        trial, curve, true_value, pace = run
        if step == len(curve) - 1:
            search.complete(trial, step, curve[step])
            for index, target in enumerate(task.targets):
                if true_value <= target:
                    times[index] = min(times[index], now)
            start(now)
        elif search.is_pruned(trial, step, curve[step]):
            start(now)
        else:
            heapq.heappush(events, (now + pace, next(order), step + 1, run))
    return times
