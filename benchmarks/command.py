"""What a trial of a command costs beyond its bare launcher: command.py [ROUNDS].

A trial's time is that of a whole call of `optimize` with one trial on SQLite, so it includes
starting and ending the workers.
"""

import statistics
import subprocess
import sys
import time
from pathlib import Path

import optuna

import optuna_mn

EXAMPLES = Path(__file__).resolve().parents[1] / "examples" / "command"
TORCHRUN = ["torchrun", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
CASES = {
    "mpi": (["mpiexec", "-n", "2"], ["./relax", "1.9"], "residual"),
    "torch": (
        [*TORCHRUN, "--local-addr=127.0.0.1", "--nproc-per-node=2", "--no-python"],
        [sys.executable, str(EXAMPLES / "train.py")],
        "val_loss",
    ),
}


def seconds(function, *args, **kwargs):
    began = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - began


def compare(framework, launcher, argv, metric, rounds):
    study = optuna_mn.create_study(
        storage="sqlite:///command.db",
        pruner=optuna.pruners.NopPruner(),
        comm=optuna_mn.Cluster(framework, ranks=2),
    )
    command = optuna_mn.Command(lambda trial: argv, metric=metric)
    bare, ours = [], []
    for _ in range(rounds):
        bare.append(seconds(subprocess.run, [*launcher, *argv], capture_output=True, check=True))
        ours.append(seconds(study.optimize, command, 1))
    assert [trial.state.name for trial in study.trials] == ["COMPLETE"] * rounds
    bare, ours = statistics.median(bare), statistics.median(ours)
    name = f"`{Path(argv[framework == 'torch']).name}` under `{launcher[0]}`"
    print(f"| {name} | {bare:.2f} | {ours:.2f} | {ours - bare:+.2f} | {ours / bare:.2f} |")


optuna.logging.set_verbosity(optuna.logging.WARNING)
subprocess.run(["mpicc", "-O2", EXAMPLES / "relax.c", "-o", "relax"], check=True)
print("| Seconds, on 2 ranks | Bare | As a trial | Difference | Ratio |\n|---|--:|--:|--:|--:|")
for framework, case in CASES.items():
    compare(framework, *case, rounds=int(sys.argv[1]) if sys.argv[1:] else 5)
