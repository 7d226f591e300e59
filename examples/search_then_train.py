"""Search on one rank a trial, keep the best three checkpoints, then train the best on all ranks.

python examples/search_then_train.py
"""

import functools

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import optuna_mn

digits = load_digits()
x, y = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
train, validation = TensorDataset(x[:1500], y[:1500]), TensorDataset(x[1500:], y[1500:])
device = "cuda" if torch.cuda.is_available() else "cpu"


def network(trial):
    width = trial.suggest_int("width", 32, 128, log=True)
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10)).to(device)


def accuracy(model, images, labels):
    return (model(images.to(device)).argmax(1).cpu() == labels).double().mean().item()


def objective(trial, comm, epochs=3):
    model = network(trial)
    optimizer = torch.optim.Adam(
        model.parameters(), trial.suggest_float("lr", 1e-3, 0.03, log=True)
    )
    ddp, sampler = nn.parallel.DistributedDataParallel(model), DistributedSampler(train)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        # The ranks share one batch of 64, so that their number does not change the training.
        for images, labels in DataLoader(train, 64 // trial.world_size, sampler=sampler):
            optimizer.zero_grad()
            nn.functional.cross_entropy(ddp(images.to(device)), labels.to(device)).backward()
            optimizer.step()
    if trial.rank == 0:
        torch.save(model.state_dict(), trial.checkpoint_dir / "model.pt")
    return accuracy(model, *validation[:])


study = optuna_mn.create_study(
    study_name="digits",
    storage="sqlite:///digits.db",
    direction="maximize",
    load_if_exists=True,
    comm=optuna_mn.Cluster("torch", ranks=2),
    ranks_per_trial=1,
    checkpoint_dir="checkpoints",
    keep_checkpoints=3,
)
study.optimize(objective, total_trials=8)
final = study.rerun(functools.partial(objective, epochs=10), ranks=2, checkpoint_dir="final")

best = study.best_trial
print(f"Trial {best.number} reached {best.value:.4f}, saved in {study.checkpoint_dir_of(best)}")
model = network(best)
model.load_state_dict(torch.load("final/model.pt"))
print(f"Best accuracy {final:.4f} after 10 epochs, {accuracy(model, *validation[:]):.4f} loaded")
