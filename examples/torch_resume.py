"""A DDP search that picks up at the epoch where it was stopped. Run it again to resume.

torchrun --standalone --nproc-per-node 2 examples/torch_resume.py
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import optuna_mn
import optuna_mn.torch

digits = load_digits()
x, y = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
train, validation = TensorDataset(x[:1500], y[:1500]), TensorDataset(x[1500:], y[1500:])
device = "cuda" if torch.cuda.is_available() else "cpu"


def objective(trial, comm):
    width = trial.suggest_int("width", 16, 128, log=True)
    model = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), trial.suggest_float("lr", 1e-4, 0.1, log=True))

    latest, first_epoch = trial.checkpoint_dir / "latest", 0
    if latest.exists():
        saved = torch.load(latest, map_location="cpu")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        first_epoch = saved["epoch"]
        print(f"Rank {trial.rank} resumes at epoch {first_epoch}", flush=True)

    ddp, sampler = nn.parallel.DistributedDataParallel(model), DistributedSampler(train)
    for epoch in range(first_epoch, 25):
        sampler.set_epoch(epoch)
        for images, labels in DataLoader(train, 32, sampler=sampler):
            optimizer.zero_grad()
            nn.functional.cross_entropy(ddp(images.to(device)), labels.to(device)).backward()
            optimizer.step()
        if trial.rank == 0:
            # Write, then rename: a kill in mid-write must not spoil the last checkpoint.
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state | {"epoch": epoch + 1}, latest.with_suffix(".new"))
            latest.with_suffix(".new").replace(latest)

    meter = optuna_mn.AverageMeter()
    for images, labels in DataLoader(optuna_mn.shard(validation, comm), 128):
        hits = model(images.to(device)).argmax(1).cpu() == labels
        meter.update(hits.double().mean(), n=len(hits))
    return meter.global_avg(comm)


study = optuna_mn.create_study(
    study_name="torch-resume",
    storage="sqlite:///resume.db",
    direction="maximize",
    load_if_exists=True,
    comm=optuna_mn.torch.world(),
    checkpoint_dir="checkpoints",
    heartbeat_interval=5,
)
study.optimize(objective, total_trials=5)
if study.rank == 0:
    print(f"Best accuracy {study.best_value:.4f} with {study.best_params}")
