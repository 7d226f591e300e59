"""What `optuna-mn export` costs beside `optuna-mn status`: export.py [ROUNDS [TRIALS ...]]

The trials have 6 parameters, up to 20 reports and 2 ranks, and most are pruned. Some fail, and some
are retries.
"""

import datetime
import math
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from optuna_mn._attributes import CODE_ATTR, FAILURE_ATTR, HISTORY_ATTR, PLACEMENT_ATTR

FILES = ("trials.csv", "best.json", "best.yaml", "report.html")
GROUPS, SECONDS_PER_STEP, BEGAN = 8, 30, 1_700_000_000
SPACE = {
    "optimizer.lr": FloatDistribution(1e-5, 1e-1, log=True),
    "optimizer.weight_decay": FloatDistribution(1e-6, 1e-1, log=True),
    "optimizer.name": CategoricalDistribution(["adamw", "sgd", "lion"]),
    "optimizer.momentum": FloatDistribution(0.5, 0.99),
    "model.layers": IntDistribution(2, 12),
    "model.dropout": FloatDistribution(0, 0.5),
}


def made_up_trials(count):
    rng, free_at, lost = np.random.default_rng(0), [BEGAN + 20.0] * GROUPS, None
    for number in range(count):
        params = lost.params if lost else drawn(rng)
        floor = 0.2 + 0.2 * (math.log10(params["optimizer.lr"]) + 3) ** 2
        floor += 0.02 * (12 - params["model.layers"]) + 0.05 * rng.random()
        steps = 20 if floor < 0.35 else 8 if floor < 0.5 else 4 if floor < 0.8 else 2
        state, failure = TrialState.COMPLETE if steps == 20 else TrialState.PRUNED, None
        if params["model.layers"] > 10 and params["optimizer.lr"] > 0.01:
            failure = {"type": "FloatingPointError", "message": "The loss has overflowed."}
        elif rng.random() < 0.03:
            failure = {"type": "SystemExit", "message": "Stopped by SIGTERM.", "interrupted": True}
        curve = floor + 2 / np.arange(1, steps + 1) + rng.normal(0, 0.01, steps)
        group = int(np.argmin(free_at))
        start = free_at[group] + 2
        free_at[group] = start + steps * SECONDS_PER_STEP * rng.uniform(0.9, 1.1)
        hosts = {f"node{group // 2}": [2 * (group % 2), 2 * (group % 2) + 1]}
        stretch = {"start": start, "end": None, "hosts": hosts, "period": [BEGAN, 2 * GROUPS]}
        attrs = {PLACEMENT_ATTR: [stretch | {"gpus": 2 * GROUPS}], CODE_ATTR: ["0123456789ab"]}
        trial = optuna.create_trial(
            state=TrialState.FAIL if failure else state,
            value=None if failure else float(curve[-1]),
            params=params,
            distributions={name: SPACE[name] for name in params},
            intermediate_values=dict(enumerate(curve.tolist())),
            user_attrs={FAILURE_ATTR: failure} if failure else {"accuracy": 1 / (1 + floor)},
            system_attrs=attrs | ({HISTORY_ATTR: [number - 1]} if lost else {}),
        )
        trial.datetime_start = datetime.datetime.fromtimestamp(start)
        trial.datetime_complete = datetime.datetime.fromtimestamp(free_at[group])
        lost = trial if failure and "interrupted" in failure else None
        yield trial


def drawn(rng):
    params = {
        "optimizer.lr": 10 ** rng.uniform(-5, -1),
        "optimizer.weight_decay": 10 ** rng.uniform(-6, -1),
        "optimizer.name": str(rng.choice(SPACE["optimizer.name"].choices)),
        "model.layers": int(rng.integers(2, 13)),
        "model.dropout": rng.uniform(0, 0.5),
    }
    has_momentum = params["optimizer.name"] == "sgd"
    return params | ({"optimizer.momentum": rng.uniform(0.5, 0.99)} if has_momentum else {})


def fill(folder, kind, count):
    if kind == "Journal":
        name = str(folder / "study.journal")
        storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(name))
    else:
        name = f"sqlite:///{folder}/study.db"
        storage = optuna.storages.RDBStorage(name)
    optuna.create_study(storage=storage, study_name="big").add_trials(made_up_trials(count))
    return name


def seconds(folder, *arguments):
    """On the clock, and of the CPU."""
    cpu, began = cpu_seconds(), time.perf_counter()
    line = [sys.executable, "-m", "optuna_mn", *arguments]
    subprocess.run(line, cwd=folder, capture_output=True, check=True)
    return time.perf_counter() - began, cpu_seconds() - cpu


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def compare(folder, kind, count, rounds):
    storage = f"--storage={fill(folder, kind, count)}"
    lines = [["status"], *(["export", name] for name in FILES)]
    times = [[seconds(folder, *line, storage) for line in lines] for _ in range(rounds)]
    status, *exports = (
        [statistics.median(each) for each in zip(*of_a_line, strict=True)]
        for of_a_line in zip(*times, strict=True)
    )
    cells = [f"{wall / status[0]:.2f} ({cpu / status[1]:.2f})" for wall, cpu in exports]
    size = (folder / FILES[-1]).stat().st_size / 1e6
    print(f"| {kind}, {count:,} | {status[0]:.2f} s | {' | '.join(cells)} | {size:.1f} MB |")


def main(rounds=3, *counts):
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    print("The time of `export` over that of `status`, with the ratio of CPU times in brackets.\n")
    print(f"| Trials | `status` | {' | '.join(FILES)} | The page |\n|---|{'--:|' * 6}")
    for count in counts or (50, 20_000):
        for kind in ("Journal", "SQLite"):
            with tempfile.TemporaryDirectory() as folder:
                compare(Path(folder), kind, count, rounds)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
