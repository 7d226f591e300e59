"""30 torch jobs in a row, each with a failed trial. All must exit 0 and leave no process behind."""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from harness import processes

SCRIPT = """
import torch, optuna_mn, optuna_mn.torch

def objective(trial, comm):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    for step in range(3):
        loss = model(torch.ones(4)).sum()
        if (trial.number, step, comm.rank()) == (1, 1, 1):
            raise MemoryError
        loss.backward()
    return optuna_mn.mean(loss, comm)

study = optuna_mn.create_study(comm=optuna_mn.torch.world())
study.optimize(objective, 3, catch=MemoryError)
"""

with tempfile.TemporaryDirectory() as folder:
    Path(folder, "job.py").write_text(SCRIPT)
    for launcher in ["torchrun", "mpich"] * 15:
        code, output = processes.run(processes.command(launcher, 2, "job.py"), folder)
        assert code == 0 and "terminate called" not in output, output
print("30 torch jobs exited 0, with no abort and no orphan.")
