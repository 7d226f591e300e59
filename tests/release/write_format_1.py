"""Wrote the folder `format_1`. Run it only with release 0.1.0, in an empty folder."""

import contextlib
import os
import pickle
import signal
import sqlite3
import time
from pathlib import Path

import optuna

import optuna_mn
from optuna_mn._storage import worker

locks = []


def objective(trial, comm):
    x = trial.suggest_float("x", 0, 1)
    (trial.checkpoint_dir / "weights").write_text(repr(x))
    trial.report(x, 0)
    if trial.number == 1:
        raise ValueError("caught")
    if trial.number == 2:
        time.sleep(1)
        locks.append(sqlite3.connect("study.db"))
        locks[0].execute("BEGIN EXCLUSIVE")
    if trial.number == 3:
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(10)
    return x


worker.OUTAGE_LIMIT = 2
study = optuna_mn.create_study(
    study_name="format 1",
    storage="sqlite:///study.db?timeout=0.1",
    sampler=optuna.samplers.RandomSampler(0),
    checkpoint_dir="checkpoints",
    heartbeat_interval=600,
)
study.set_user_attr("release", optuna_mn.__version__)
with contextlib.suppress(worker.Outage):
    study.optimize(objective, 3, catch=ValueError)
locks[0].close()
with contextlib.suppress(SystemExit):
    study.optimize(objective, 1)
Path("study.pickle").write_bytes(pickle.dumps(study))
Path("delegate.pickle").write_bytes(pickle.dumps(study.delegate))
