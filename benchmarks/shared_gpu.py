"""The training steps per second of one GPU, with 1, 2, 4 and 8 small trials on it at once."""

import os
import sys
import tempfile
import time
from pathlib import Path

import optuna
import torch

import optuna_mn

DEVICE, SECONDS = "cuda", 10


def throughput(count, folder):
    def objective(trial, comm):
        layers = [part for _ in range(4) for part in (torch.nn.Linear(256, 256), torch.nn.ReLU())]
        model = torch.nn.Sequential(*layers).to(DEVICE)
        optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(128, 256)

        def step():
            optimizer.zero_grad()
            loss = model(batch.to(DEVICE)).square().mean()
            loss.backward()
            optimizer.step()
            return loss.item()

        for _ in range(20):
            step()
        # The clocks start together, once every trial has warmed up.
        (folder / f"ready-{trial.number}").touch()
        while len(list(folder.glob("ready-*"))) < count:
            time.sleep(0.01)
        steps, began = 0, time.monotonic()
        while time.monotonic() < began + SECONDS:
            step()
            steps += 1
        return steps / (time.monotonic() - began)

    cluster = optuna_mn.Cluster("torch", trials_per_gpu=count, log_dir=folder)
    study = optuna_mn.create_study(comm=cluster)
    study.optimize(objective, count, trial_timeout=300)
    return sum(trial.value for trial in study.trials)


if not torch.cuda.is_available():
    print("Sharing a GPU was not measured, since there is none here.")
    sys.exit()
optuna.logging.set_verbosity(optuna.logging.WARNING)
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
rates = {}
for count in (1, 2, 4, 8):
    with tempfile.TemporaryDirectory() as name:
        rate = rates[count] = throughput(count, Path(name))
    print(f"{count} on the GPU: {rate:.0f} steps/s in all, {rate / rates[1]:.2f} x", flush=True)
