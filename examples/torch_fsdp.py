"""Tune a model that FSDP2 shards over the trial's ranks, two trials at a time.

python examples/torch_fsdp.py
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import optuna_mn

digits = load_digits()
x, y = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
train = TensorDataset(x[:1500], y[:1500])


def objective(trial, comm):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    width = trial.suggest_int("width", 32, 256, log=True)
    # FSDP does not broadcast the first weights, so every rank must draw the same.
    torch.manual_seed(trial.seed)
    model = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))
    mesh = init_device_mesh(device, (trial.world_size,))
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.Adam(
        model.parameters(), trial.suggest_float("lr", 3e-3, 3e-2, log=True)
    )

    sampler = DistributedSampler(train)
    for epoch in range(4):
        sampler.set_epoch(epoch)
        for images, labels in DataLoader(train, 64, sampler=sampler):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images.to(device)), labels.to(device)).backward()
            optimizer.step()

    # A sharded model's forward is a collective, so each rank makes one, whatever its share.
    mine = list(optuna_mn.shard(range(1500, len(x)), comm))
    with torch.no_grad():
        hits = model(x[mine].to(device)).argmax(1).cpu() == y[mine]
    return optuna_mn.mean(hits.double().mean(), comm, weight=len(mine))


study = optuna_mn.create_study(
    storage="sqlite:///fsdp.db",
    direction="maximize",
    comm=optuna_mn.Cluster("torch", ranks=4),
    ranks_per_trial=2,
)
study.optimize(objective, n_trials=4, catch=torch.OutOfMemoryError)
print(f"Best accuracy {study.best_value:.4f} with {study.best_params}")
