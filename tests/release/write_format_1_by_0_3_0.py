"""Wrote the folder `format_1_by_0_3_0`. Run it only with commit 1ce4634, in an empty folder."""

import contextlib
import os
import pickle
import shlex
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import optuna

import optuna_mn

assert (optuna_mn.__version__, socket.gethostname()) == ("0.3.0", "node1")
CLI = [sys.executable, "-m", "optuna_mn"]

# A grid in a journal, with a trial of `--first`. Its trial 2 fails, and the user stops trial 3.
Path("train.sh").write_text("""\
echo "$1" > "$2/weights"
if [ "$3" = 2 ]; then exit 1; fi
if [ "$3" = 3 ]; then touch waiting; sleep 600; fi
for epoch in 1 2 3; do echo "loss=$1"; done
""")
Path("line.txt").write_text(
    "run --ranks 1 --minimize loss --sampler grid --seed 0 --pruner auto --first x=3 "
    "--storage study.journal -- sh train.sh '{x~int(1,5)}' '{checkpoint_dir}' '{trial}'\n"
)
with subprocess.Popen([*CLI, *shlex.split(Path("line.txt").read_text())]):
    while not os.path.exists("waiting"):
        time.sleep(0.1)
    subprocess.run([*CLI, "stop", "3"], check=True)
os.remove("waiting")
for folder in ("optuna-mn-logs", ".optuna-mn", "study.journal.heartbeats"):
    shutil.rmtree(folder, ignore_errors=True)


# In a job, trial 1 is pruned, and trial 2 is interrupted after it was judged.
def objective(trial, comm):
    trial.suggest_float("x", 0, 1)
    for step in range(6):
        trial.report([1, 2, 0][trial.number], step)
        if trial.should_prune():
            raise optuna.TrialPruned
        if (trial.number, step) == (2, 3):
            raise KeyboardInterrupt
    return 1


study = optuna_mn.create_study(
    study_name="judged", storage="sqlite:///study.db", pruner=optuna_mn.HalvingPruner(3)
)
with contextlib.suppress(KeyboardInterrupt):
    study.optimize(objective, 3)
Path("study.pickle").write_bytes(pickle.dumps(study))
Path("delegate.pickle").write_bytes(pickle.dumps(study.delegate))
shutil.rmtree(".optuna-mn", ignore_errors=True)
