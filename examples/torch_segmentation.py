"""Tune a DDP segmentation network on mean Dice, exactly, with uneven validation shards.

python examples/torch_segmentation.py
"""

import optuna
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import optuna_mn


def discs(count, seed):
    """Noisy images of one disc each, with their masks. Some are empty."""
    generator = torch.Generator().manual_seed(seed)
    x, y, radius = torch.rand(3, count, 1, 1, 1, generator=generator) * 24
    grid = torch.arange(24.0)
    masks = ((grid - x) ** 2 + (grid[:, None] - y) ** 2).sqrt() < radius / 3 - 0.5
    return TensorDataset(masks + 0.5 * torch.randn(masks.shape, generator=generator), masks)


train, validation = discs(192, seed=0), discs(37, seed=1)


def network(width):
    layers = [nn.Conv2d(1, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(width, 1, 3, padding=1))


def dice(predicted, truth):
    """For each image, twice the overlap over the sum of both masks; 0 for an empty truth."""
    overlap, total = (predicted & truth).sum((1, 2, 3)), (predicted.int() + truth).sum((1, 2, 3))
    return 2 * overlap.double() / total.clamp(min=1)


@torch.no_grad()
def evaluate(model, comm, device):
    # `model` is the bare module: DDP's forward is a collective, which uneven shards would hang.
    # Each rank has its own batch-norm statistics, so first give all of them rank 0's.
    for buffer in model.buffers():
        dist.broadcast(buffer, 0)
    model.eval()
    meter = optuna_mn.AverageMeter()
    for images, masks in DataLoader(optuna_mn.shard(validation, comm), 8):
        scores = dice(model(images.to(device)).cpu() > 0, masks)
        meter.update(scores.mean(), n=len(scores))
    return meter.global_avg(comm)


def objective(trial, comm):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = network(trial.suggest_int("width", 2, 16)).to(device)
    ddp = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(ddp.parameters(), trial.suggest_float("lr", 1e-3, 0.1, log=True))
    sampler = DistributedSampler(train)
    for epoch in range(6):
        sampler.set_epoch(epoch)
        ddp.train()
        for images, masks in DataLoader(train, 16, sampler=sampler):
            optimizer.zero_grad()
            logits, masks = ddp(images.to(device)), masks.float().to(device)
            nn.functional.binary_cross_entropy_with_logits(logits, masks).backward()
            optimizer.step()
        score = evaluate(model, comm, device)
        trial.report(score, epoch)
        if trial.should_prune():
            raise optuna.TrialPruned
    return score


if __name__ == "__main__":
    study = optuna_mn.create_study(
        study_name="segmentation",
        storage="sqlite:///segmentation.db",
        sampler=optuna_mn.CurveSampler(seed=0),
        direction="maximize",
        load_if_exists=True,
        comm=optuna_mn.Cluster("torch", ranks=2),
    )
    study.optimize(objective, n_trials=10, catch=torch.OutOfMemoryError)
    print(f"Best Dice {study.best_value:.4f} with {study.best_params}")
