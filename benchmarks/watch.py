"""What a refresh of `optuna-mn status --watch` costs against its first view: watch.py STORAGE

Before each refresh, 8 running trials report, one of them ends, and another starts.
"""

import argparse
import io
import statistics
import sys
import time

import optuna
from rich.console import Console

from optuna_mn._cli import study_selection
from optuna_mn._cli.status import view
from optuna_mn._cli.status.overview import Overview
from optuna_mn._storage import opening

RUNNING, REFRESHES = 8, 21


def draw(overview):
    console = Console(file=io.StringIO(), width=80, height=40)
    facts = overview.read(time.time())
    console.print(view.fitted(facts, console))
    return facts


def main(storage):
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.load_study(
        study_name="big",
        storage=opening.open_existing(storage),
        sampler=optuna.samplers.RandomSampler(0),
    )
    running = [study.ask() for _ in range(RUNNING)]
    began, refreshes = time.perf_counter(), []
    with study_selection.opened(argparse.Namespace(storage=storage, study_name="big")) as chosen:
        done = draw(overview := Overview(chosen))["done"]
        first = time.perf_counter() - began
        for step in range(REFRESHES):
            for trial in running:
                trial.report(trial.suggest_float("x", 0, 1), step)
            study.tell(running.pop(0), -step)
            running.append(study.ask())
            began = time.perf_counter()
            facts = draw(overview)
            refreshes.append(time.perf_counter() - began)
            assert (facts["done"], len(facts["running"])) == (done + step + 1, RUNNING)
    median, longest = statistics.median(refreshes), max(refreshes)
    print(
        f"Among {done:,} trials: the first view {first:.2f} s, a refresh {1000 * median:.0f} ms, "
        f"{median / first:.4f} x; the slowest {longest / first:.4f} x"
    )


main(sys.argv[1])
