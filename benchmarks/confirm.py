"""15 runs of `confirm` on 8 slots, beside two trainings in a row: confirm.py [SECONDS].

A training sleeps, as a host does while its GPU works, so eight fit on a small machine.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time

import optuna

import optuna_mn

SECONDS = float(sys.argv[1]) if sys.argv[1:] else 30.0
EPOCHS, SLOTS, TOP, SEEDS = 10, 8, 3, 5
PROGRAM = 'for n in $(seq 10); do sleep "$(cat pause)"; echo "loss=$1$2"; done'


def train(report):
    for epoch in range(EPOCHS):
        time.sleep(SECONDS / EPOCHS)
        report(1 / (1 + epoch), epoch)


def objective(trial, comm):
    x = trial.suggest_float("x", 0, 1)
    if trial.study.study_name.endswith("-confirm"):
        train(trial.report)
    return x + trial.seed % 100 / 1e4


def timed(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def from_python(framework):
    cluster = optuna_mn.Cluster(framework, ranks=SLOTS)
    study = optuna_mn.create_study(
        study_name=framework, storage="study.journal", comm=cluster, ranks_per_trial=1
    )
    study.optimize(objective, TOP)
    seconds = timed(lambda: study.confirm(objective, TOP, seeds=SEEDS))
    assert sum(len(row.values) for row in study.confirm(objective, TOP).rows) == TOP * SEEDS
    return seconds


def from_the_command_line():
    def run(pause, *more):
        with open("pause", "w") as file:
            file.write(str(pause))
        line = [sys.executable, "-m", "optuna_mn", "run", "--minimize=loss", f"--ranks={SLOTS}"]
        line += [f"--trials={TOP}", *more, "--", "sh", "-c", PROGRAM, "sh", "{x~int(1,99)}"]
        subprocess.run([*line, "{seed}"], capture_output=True, check=True)

    run(0)
    return timed(lambda: run(SECONDS / EPOCHS, f"--confirm={SEEDS}", f"--finalists={TOP}"))


optuna.logging.set_verbosity(optuna.logging.WARNING)
with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as undo:
    undo.callback(os.chdir, os.getcwd())
    os.chdir(folder)
    two = timed(lambda: [train(lambda value, step: None) for _ in range(2)])
    print(f"| {TOP * SEEDS} runs on {SLOTS} slots | Seconds | Times two trainings |")
    print(f"|---|--:|--:|\n| Two trainings in a row, with no search | {two:.1f} | 1.00 |")
    for name, measure in {
        '`Cluster("torch")`': lambda: from_python("torch"),
        '`Cluster("mpi")`': lambda: from_python("mpi"),
        "`optuna-mn run --confirm`": from_the_command_line,
    }.items():
        seconds = measure()
        print(f"| {name} | {seconds:.1f} | **{seconds / two:.2f}** |", flush=True)
