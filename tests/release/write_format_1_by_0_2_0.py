"""Wrote the folder `format_1_by_0_2_0`. Run it only with release 0.2.0, in an empty folder."""

import contextlib
import os
import pickle
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import optuna

import optuna_mn
from optuna_mn._cluster import growth

# A study of `optuna-mn run`. Its third trial stops the search, and leaves a waiting retry.
Path("train.sh").write_text("""\
if [ -e "$2/weights" ]; then echo resumed > "$2/resumed"; fi
echo "$1" > "$2/weights"
echo "epoch 1 loss=$1"
if [ "$3" = 2 ]; then touch waiting; sleep 600; fi
""")
Path("line.txt").write_text(
    "run --ranks 1 --trials 4 --minimize loss --step epoch --seed 0 -- sh train.sh "
    "'{x~uniform(0,1)}' '{checkpoint_dir}' '{trial}' '{ranks}' '{x}' '{lr~loguniform(1e-5,0.1)}' "
    "'--sizes={layers~int(1,4)},{width~logint(8,512)}' '{optimizer~choice(sgd,adam)}'\n"
)
words = shlex.split(Path("line.txt").read_text())
with subprocess.Popen([sys.executable, "-m", "optuna_mn", *words]) as search:
    while not os.path.exists("waiting"):
        time.sleep(0.1)
    search.terminate()
os.remove("waiting")


# On a `Cluster`, trial 0 grows, trial 1 dies, its retry completes, and trial 3 is interrupted.
def objective(trial, comm):
    x = trial.suggest_float("x", 0, 1)
    (trial.checkpoint_dir / "weights").write_text(repr(x))
    if trial.number == 0 and comm.size == 1:
        trial.report(x, 0)
        time.sleep(1)
        trial.should_prune()
    if trial.number == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    if trial.number == 3:
        os.kill(driver, signal.SIGTERM)
        time.sleep(600)
    return x


driver, growth.pays_off = os.getpid(), lambda *args: True
study = optuna_mn.create_study(
    study_name="placed",
    storage="sqlite:///cluster.db",
    sampler=optuna.samplers.RandomSampler(0),
    comm=optuna_mn.Cluster("mpi", ranks=2),
    ranks_per_trial=1,
    grow_to=2,
    checkpoint_dir="checkpoints",
)
for _ in range(4):
    with contextlib.suppress(SystemExit):
        study.optimize(objective, 1)
Path("study.pickle").write_bytes(pickle.dumps(study))
Path("delegate.pickle").write_bytes(pickle.dumps(study.delegate))
shutil.rmtree("optuna-mn-logs")


# In a job, a journal gets a complete trial, a failed one and a pruned one.
def in_a_job(trial, comm):
    x = trial.suggest_float("x", 0, 1)
    (trial.checkpoint_dir / "weights").write_text(repr(x))
    trial.report(x, 0)
    if trial.number:
        raise [ValueError("caught"), optuna.TrialPruned()][trial.number - 1]
    return x


optuna_mn.create_study(
    study_name="journal",
    storage=optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("study.log")),
    sampler=optuna.samplers.RandomSampler(0),
    checkpoint_dir="checkpoints",
).optimize(in_a_job, 3, catch=ValueError)
